"""Start and end logits [B, M] as the span kernels take them. M is a length: never compiled in."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from .tiles import INF


class Logits(NamedTuple):
    data: Any
    stride: int
    steps: int
    mask: Any
    mask_stride: int


def masked_logits(tensor: Tensor, mask: Tensor | None) -> Logits:
    mask_stride = 0 if mask is None else mask.stride(0)
    return Logits(tensor, tensor.stride(0), tensor.shape[1], mask, mask_stride)


@triton.jit
def is_real(logits: Logits, b: tl.tensor, t: tl.tensor) -> tl.tensor:
    real = (t >= 0) & (t < logits.steps)
    if logits.mask is not None:
        real = real & (tl.load(logits.mask + b * logits.mask_stride + t, real, 0) != 0)
    return real


@triton.jit
def read(logits: Logits, b: tl.tensor, t: tl.tensor) -> tl.tensor:
    """logits[b, t] in float32, and -inf at any t that is not real. b is 64-bit."""
    real = is_real(logits, b, t)
    values = tl.load(logits.data + b * logits.stride + t, real, 0.0)
    return tl.where(real, values.to(tl.float32), -INF)
