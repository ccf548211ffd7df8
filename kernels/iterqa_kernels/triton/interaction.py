"""Each row beside its context and their product, in one pass over memory each way.

    y = [x; c; x ∘ c]        dx = dy₁ + dy₃ ∘ c        dc = dy₂ + dy₃ ∘ x

A program owns one tile of x. The context comes in two blocks of rows, which are never joined.

Limits: none on the sizes.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import InteractionCall, InteractionInputs
from .launch import device_refusal, launch
from .pointwise import grid, tile
from .tiles import Matrix, load, matrix, store


class Operands(NamedTuple):
    """The inputs, or their gradients."""

    x: Matrix
    upper: Matrix
    lower: Matrix


class Thirds(NamedTuple):
    """The columns of y, or of its gradient."""

    x: Matrix
    context: Matrix
    product: Matrix


@triton.jit
def _read(
    given: Operands, split: tl.tensor, rows: tl.tensor, exists: tl.tensor, columns: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """A tile of x and of the context, in float32. Row `split` is the first of the lower block."""
    context = load(given.upper, rows, rows < split, columns).to(tl.float32)
    if given.lower is not None:
        context += load(given.lower, rows - split, exists & (rows >= split), columns).to(tl.float32)
    return load(given.x, rows, exists, columns).to(tl.float32), context


@triton.jit
def interact_kernel(given: Operands, y: Thirds, split: tl.tensor, count: tl.tensor) -> None:
    rows, columns = tile()
    exists = rows < count
    x, context = _read(given, split, rows, exists, columns)
    store(y.x, rows, exists, columns, x)
    store(y.context, rows, exists, columns, context)
    store(y.product, rows, exists, columns, x * context)


@triton.jit
def gradient_kernel(
    given: Operands, d_y: Thirds, wanted: Operands, split: tl.tensor, count: tl.tensor
) -> None:
    rows, columns = tile()
    exists = rows < count
    x, context = _read(given, split, rows, exists, columns)
    d_product = load(d_y.product, rows, exists, columns).to(tl.float32)
    d_x = load(d_y.x, rows, exists, columns).to(tl.float32) + d_product * context
    d_context = load(d_y.context, rows, exists, columns).to(tl.float32) + d_product * x
    if wanted.x is not None:
        store(wanted.x, rows, exists, columns, d_x)
    if wanted.upper is not None:
        store(wanted.upper, rows, rows < split, columns, d_context)
    if wanted.lower is not None:
        store(wanted.lower, rows - split, exists & (rows >= split), columns, d_context)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return device_refusal(device)


def _operands(tensors: InteractionInputs) -> Operands:
    return Operands(*map(matrix, tensors))


def _thirds(y: Tensor) -> Thirds:
    width = y.shape[1] // 3
    return Thirds(*(matrix(y, k * width, (k + 1) * width) for k in range(3)))


def forward(call: InteractionCall) -> None:
    x, upper, _ = call.inputs
    buffers = _operands(call.inputs), _thirds(call.outputs.y)
    launch(interact_kernel, grid(x), x, *buffers, len(upper), len(x))


def backward(call: InteractionCall) -> None:
    (x, upper, _), (d_y,) = call.inputs, call.d_outputs
    d_y = x.new_zeros(len(x), 3 * x.shape[1]) if d_y is None else d_y
    buffers = _operands(call.inputs), _thirds(d_y), _operands(call.d_inputs)
    launch(gradient_kernel, grid(x), x, *buffers, len(upper), len(x))
