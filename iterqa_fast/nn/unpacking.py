"""Gives `pad_packed_sequence` a backward pass of one gather, for the packs that our layers return.

torch copies one slice for each distinct length, and the backward pass of every copy fills and adds
whole tensors. A model that calls it cannot be edited, but a tensor subclass among its arguments may
answer the call. The subclass is put on `batch_sizes`: it has no gradient, takes no part in the
model's arithmetic, and stays with a pack that is rebuilt round new data.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn.utils.rnn import pad_packed_sequence

from ..ops._dispatch import compat
from ..ops._dispatch.checks import moved
from ..reference.masking import length_mask
from .packing import is_order
from .postponed import Postponed, frame_of


class BatchSizes(Tensor):
    """A PackedSequence's `batch_sizes`. Anything made from it, a copy or a pickle too, is plain."""

    @classmethod
    @compat.not_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with compat.subclasses_ignored():  # or torch 2.11's compiler sends `as_subclass` back here
            args, kwargs = compat.tree_map_only(
                cls, lambda x: x.as_subclass(Tensor), (args, kwargs or {})
            )
        if func is compat.pad_packed_sequence:
            func = _pad
        return func(*args, **kwargs)


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor | Postponed, Tensor]:
    """`torch._pad_packed_sequence`, down to the strides of its result."""
    if len(data) != batch_sizes.sum():  # torch decides what to make of it
        return compat.pad_packed_sequence(
            data, batch_sizes, batch_first, padding_value, total_length
        )
    steps, batch = max(total_length, len(batch_sizes)), int(batch_sizes[0])
    real = length_mask(batch_sizes, batch)  # [steps, batch]
    t, b = real.nonzero().unbind(1)

    def scattered(places: Tensor, *outer: int) -> Tensor:
        rows = data.new_full((steps * batch, *data.shape[1:]), padding_value)
        rows.index_copy_(0, moved(places, data.device), data)
        return compat.reshaped_for_good(rows, (*outer, *data.shape[1:]))

    def in_sorted_order() -> Tensor:
        padded = scattered(t * batch + b, steps, batch)
        return padded.transpose(0, 1) if batch_first else padded

    def unsorted(dim: int, index: Tensor) -> Tensor | None:
        if dim != (0 if batch_first else 1) or not is_order(index, batch):
            return None
        own = index.argsort()[b]
        if batch_first:
            return scattered(own * steps + t, batch, steps)
        return scattered(t * batch + own, steps, batch)

    frame = frame_of(pad_packed_sequence)
    if frame and frame.f_locals["sequence"].unsorted_indices is not None:
        return Postponed(in_sorted_order, Tensor.index_select, unsorted), real.sum(0)
    return in_sorted_order(), real.sum(0)
