"""The steps of `pack_padded_sequence`, in one copy each way.

torch packs slice by slice, and differentiates the sorting of a batch as if a row might be taken
twice. These give the same values. They return None for any call that is not the usual one, which
is then torch's to serve or refuse.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

from ..ops._dispatch import compat
from ..reference.masking import length_mask
from .postponed import Postponed, frame_of

_LARGEST_BATCH = 4096  # beyond it, an index is not worth examining


class _DistinctSlices(torch.autograd.Function):
    """`index_select` for an index that names no slice twice."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, dim: int, index: Tensor) -> Tensor:
        ctx.shape, ctx.dim = x.shape, dim
        ctx.save_for_backward(index)
        return x.index_select(dim, index)

    @staticmethod
    @compat.not_compiled_alone
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        (index,), dim = ctx.saved_tensors, ctx.dim
        if len(index) == ctx.shape[dim]:
            return grads[0].index_select(dim, index.argsort()), None, None
        return grads[0].new_zeros(ctx.shape).index_copy_(dim, index, grads[0]), None, None


def _is_trained_batch(x: Any) -> bool:
    is_plain = type(x) is Tensor and x.is_cpu and x.layout is torch.strided and not x.is_nested
    return is_plain and x.dim() == 3 and x.requires_grad and x.numel() > 0


def _integers(values: Any, count: int) -> list[int] | None:
    is_plain = type(values) is Tensor and values.is_cpu and values.dtype == torch.int64
    return values.tolist() if is_plain and values.shape == (count,) else None


def is_order(index: Any, batch: int) -> bool:
    """Whether it names each example once."""
    return batch <= _LARGEST_BATCH and sorted(_integers(index, batch) or ()) == list(range(batch))


def permuted(x: Any, dim: Any, index: Any) -> Tensor | Postponed | None:
    """`x.index_select(dim, index)`, if that puts a batch in another order."""
    if not (_is_trained_batch(x) and dim in (0, 1) and is_order(index, x.shape[dim])):
        return None
    make: partial[Tensor] = partial(_DistinctSlices.apply, x, dim, index)
    if frame_of(pack_padded_sequence):
        return Postponed(make, compat.pack_padded_sequence, partial(packed, x, order=index))
    return make()


def packed(
    x: Any, lengths: Any, batch_first: Any, order: Tensor | None = None
) -> tuple[Tensor, Tensor] | None:
    """`torch._pack_padded_sequence` of x's examples in that order: the data and the batch sizes."""
    if not _is_trained_batch(x):
        return None
    # torch packs a transposed batch where it lies. But a checkpoint's two passes must agree, and
    # its second may see other strides.
    if order is None and not (x.is_contiguous() or compat.has_saved_tensor_hooks()):
        return None
    batch, steps = x.shape[:2] if batch_first else x.shape[1::-1]
    values = _integers(lengths, batch)
    if not values or values != sorted(values, reverse=True) or values[-1] < 1 or values[0] > steps:
        return None
    real = length_mask(lengths, values[0]).T
    t, b = real.nonzero().unbind(1)
    b = b if order is None else order[b]
    rows = b * steps + t if batch_first else t * batch + b
    return _DistinctSlices.apply(x.flatten(0, 1), 0, rows), real.sum(1)
