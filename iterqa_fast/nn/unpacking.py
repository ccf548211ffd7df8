"""Gives `pad_packed_sequence` a backward pass of one gather, for the packs that our layers return.

torch copies one slice for each distinct length, and the backward pass of every copy fills and adds
whole tensors. A model that calls it cannot be edited, but a tensor subclass among its arguments may
answer the call. The subclass is put on `batch_sizes`: it has no gradient, takes no part in the
model's arithmetic, and stays with a pack that is rebuilt round new data.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from ..ops._dispatch import compat
from ..ops._dispatch.checks import moved
from ..reference.masking import length_mask


class BatchSizes(Tensor):
    """A PackedSequence's `batch_sizes`. Anything made from it, a copy or a pickle too, is plain."""

    @classmethod
    @compat.not_compiled_alone
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        with compat.subclasses_ignored():  # or torch 2.11's compiler sends `as_subclass` back here
            args, kwargs = _plain(args), {name: _plain(x) for name, x in (kwargs or {}).items()}
        unpacks = getattr(func, "__name__", None) == "_pad_packed_sequence" and len(args) == 5
        if unpacks and len(args[0]) == args[1].sum():  # or else torch decides what to make of it
            return _pad(*args)
        return func(*args, **kwargs)


def _plain(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)([_plain(part) for part in value])
    return value.as_subclass(Tensor) if isinstance(value, BatchSizes) else value


def _pad(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding_value: float, total_length: int
) -> tuple[Tensor, Tensor]:
    """torch's result, down to its strides."""
    steps, batch = max(total_length, len(batch_sizes)), int(batch_sizes[0])
    real = length_mask(batch_sizes, batch)  # [steps, batch]
    padded = data.new_full((steps, batch, *data.shape[1:]), padding_value)
    padded[moved(real.nonzero(), data.device).unbind(1)] = data
    return padded.transpose(0, 1) if batch_first else padded, real.sum(0)
