"""The one gate before a kernel: it checks what every pointer really points at.

A kernel trusts its arguments, so nothing reaches one, in either pass, that is not a plain tensor
of the expected shape, dtype and device, over memory that holds all its elements.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from iterqa_kernels.contract import Layout

TensorType = tuple[tuple[int, ...], torch.dtype] | None
"""A tensor's shape and dtype, or None if it is absent."""

_NO_MEMORY = "it takes dense tensors with memory of their own"


@functools.cache
def _intercepts_operators(kind: Any) -> bool:
    """Whether a tensor class gives operators a meaning of its own."""
    handler, *inert = (
        getattr(each.__torch_function__, "__func__", each.__torch_function__)
        for each in (kind, Tensor, nn.Parameter)
    )
    return kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ or handler not in inert


def obstacle(tensors: Iterable[Tensor | None]) -> str | None:
    """What keeps a kernel from reading these tensors, though PyTorch can; or None.

    Raises if a tensor's memory has been taken away, since then nothing can read it.
    """
    for tensor in tensors:
        if tensor is None:
            continue
        if _intercepts_operators(type(tensor)):
            return f"it takes plain tensors, not {type(tensor).__name__}"
        try:
            memory, address = tensor.untyped_storage(), tensor.data_ptr()
        except RuntimeError:  # batched, sparse and the like
            return _NO_MEMORY
        span = tensor.nbytes if tensor.is_contiguous() else _span(tensor)
        offset = tensor.storage_offset() * tensor.itemsize
        if span and offset + span > memory.nbytes():
            raise RuntimeError(
                f"a tensor of shape {list(tensor.shape)} has only {memory.nbytes()} bytes of "
                "storage; it was freed or resized while it was still in use"
            )
        if span and address in (0, offset):  # meta and functional tensors lie at address zero
            return _NO_MEMORY
    return None


def _span(tensor: Tensor) -> int:
    """The bytes from the first element to the end of the last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    return (last + 1) * tensor.itemsize if tensor.numel() else 0


def admit(
    names: Sequence[str],
    tensors: Sequence[Tensor | None],
    types: Sequence[TensorType],
    device: torch.device,
) -> None:
    """Raise unless a kernel may read each tensor, through `as_rows`, as having its type."""
    if reason := obstacle(tensors):
        raise TypeError(f"a kernel cannot read one of {', '.join(names)}: {reason}")
    for name, x, wanted in zip(names, tensors, types, strict=True):
        if x is None and wanted is None:
            continue
        if x is None or (x.shape, x.dtype) != wanted or x.device != device:
            expected = wanted and f"{wanted[1]} of shape {list(wanted[0])} on {device}"
            got = None if x is None else f"{x.dtype} of shape {list(x.shape)} on {x.device}"
            raise RuntimeError(f"{name} must be {expected}; got {got}")


def admit_layout(layout: Layout, rows: Tensor, allowed: str = "") -> None:
    """Raise unless the layout is one of these rows.

    `allowed` is "step_offsets" or "mask" if the op reads that field. The CPU kernels check
    the values. On a GPU they come from this package alone, but for lengths, which are clamped.
    """
    batch, steps, batch_stride, step_stride, lengths, starts, offsets, mask, tokens = layout
    count = math.prod(rows.shape[:-1])
    if starts is None and offsets is None:
        strides = (batch_stride, step_stride)
        fits = count == batch * steps and strides in ((steps, 1), (1, batch))
    else:
        fits = (batch_stride, step_stride, tokens) == (1, 1, -1)
    if not fits or batch < 0 or steps < 0 or tokens > count:
        raise RuntimeError(f"{count} rows do not hold {batch} sequences of {steps} tokens")
    types = (
        None if lengths is None else ((batch,), torch.int64),
        None if starts is None else ((batch + 1,), torch.int64),
        ((steps,), torch.int64) if offsets is not None and allowed == "step_offsets" else None,
        ((count,), torch.bool) if mask is not None and allowed == "mask" else None,
    )
    admit(Layout._fields[4:8], (lengths, starts, offsets, mask), types, rows.device)


def admit_texts(spec: Any, inputs: Any, allowed: str = "") -> None:
    """The same for the two layouts of an op over passages and their questions."""
    if spec.p_layout.batch != spec.q_layout.batch:
        raise RuntimeError(f"got {spec.p_layout.batch} passages, {spec.q_layout.batch} questions")
    admit_layout(spec.p_layout, inputs.p, allowed)
    admit_layout(spec.q_layout, inputs.q, allowed)


def as_rows(values: Iterable[Any]) -> list[Any]:
    """Each tensor among them as kernels take it: a vector or a matrix, with dense rows."""
    converted = []
    for x in values:
        if x is not None and isinstance(x, Tensor):
            x = x.flatten(0, -2) if x.dim() > 2 else x
            if x.stride()[-1] != 1 or x.is_neg():
                x = x.clone(memory_format=torch.contiguous_format)
        converted.append(x)
    return converted


def as_allocated(x: Tensor | None) -> Tensor | None:
    """A saved buffer, dense and aligned again if a hook has brought it back otherwise."""
    if x is None or (x.is_contiguous() and x.data_ptr() % 16 == 0):
        return x
    return x.clone(memory_format=torch.contiguous_format)
