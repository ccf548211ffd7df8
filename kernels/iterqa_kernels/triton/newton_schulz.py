"""Newton-Schulz on many small matrices of different shapes: three grouped products a round.

    G = Xᵀ X        F = a I + b G + c G²        X <- X F

X is [long, short], so a wide matrix is read and written transposed. The first round also divides
by the norm of X, which is the root of the trace of G. A matrix's G and F are no larger than it
is, so it has one offset in every buffer.

A program owns one tile of one matrix's product, and those past the last tile return at once.
cuBLAS needs a launch for each shape, or else padding, and no matrix this small fills a GPU. The
products are always in full float32.

Limits: those of the contract. Larger matrices are cuBLAS's.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..contract import LEAST_NORM, QUINTIC, QUINTIC_ROUNDS, SHORT_SIDE_LIMIT, NewtonSchulzCall
from .launch import cdiv, device_refusal, launch
from .tiles import narrow

_TILE = tl.constexpr(32)
_A, _B, _C = map(tl.constexpr, QUINTIC)
_LEAST_TRACE, _DIAGONAL = tl.constexpr(LEAST_NORM**2), tl.constexpr(SHORT_SIDE_LIMIT)


class Buffer(NamedTuple):
    """All the matrices, end to end."""

    data: Any
    is_callers: bool  # so that the wide ones lie transposed


class Shape(NamedTuple):
    start: Any
    long: Any
    short: Any
    is_wide: Any


@triton.jit
def _shape(shapes: tl.tensor) -> Shape:
    """That of this program's matrix."""
    entry = shapes + 3 * tl.program_id(1)
    height, width = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32)
    long, short = tl.maximum(height, width), tl.minimum(height, width)
    return Shape(tl.load(entry), long, short, height < width)


@triton.jit
def _tile(shape: Shape) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's first row, all its rows, and its columns."""
    across = (shape.short + _TILE - 1) // _TILE
    top, left = tl.program_id(0) // across * _TILE, tl.program_id(0) % across * _TILE
    return top, top + tl.arange(0, _TILE), left + tl.arange(0, _TILE)


@triton.jit
def _locate(
    m: Buffer, shape: Shape, height: tl.tensor, i: tl.tensor, j: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to rows i and columns j of a matrix [height, short], and which of them exist."""
    offsets = i[:, None] * shape.short + j[None, :]
    if m.is_callers:
        offsets = tl.where(shape.is_wide, i[:, None] + j[None, :] * height, offsets)
    return m.data + shape.start + offsets, (i < height)[:, None] & (j < shape.short)[None, :]


@triton.jit
def _load(m: Buffer, shape: Shape, height: tl.tensor, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    pointers, exists = _locate(m, shape, height, i, j)
    return tl.load(pointers, exists, 0.0).to(tl.float32)


@triton.jit
def _store(
    m: Buffer, shape: Shape, height: tl.tensor, i: tl.tensor, j: tl.tensor, values: tl.tensor
) -> None:
    pointers, exists = _locate(m, shape, height, i, j)
    tl.store(pointers, narrow(values, m.data.dtype.element_ty), exists)


@triton.jit
def gram_kernel(shapes: tl.tensor, x: Buffer, gram: Buffer) -> None:
    shape = _shape(shapes)
    top, i, j = _tile(shape)
    if top < shape.short:
        total, start = tl.zeros((_TILE, _TILE), tl.float32), 0 * top
        while start < shape.long:
            k = start + tl.arange(0, _TILE)
            left, right = _load(x, shape, shape.long, k, i), _load(x, shape, shape.long, k, j)
            total = tl.dot(tl.trans(left), right, total, input_precision="ieee")
            start += _TILE
        _store(gram, shape, shape.short, i, j, total)


@triton.jit
def factor_kernel(shapes: tl.tensor, gram: Buffer, factor: Buffer, FIRST: tl.constexpr) -> None:
    shape = _shape(shapes)
    top, i, j = _tile(shape)
    if top < shape.short:
        scale = tl.full((), 1.0, tl.float32)  # 1 / ‖X‖². It comes before G², which might underflow.
        if FIRST:
            d = tl.arange(0, _DIAGONAL)
            diagonal = tl.load(gram.data + shape.start + d * (shape.short + 1), d < shape.short, 0)
            scale /= tl.maximum(tl.sum(diagonal, 0), _LEAST_TRACE)
        square, start = tl.zeros((_TILE, _TILE), tl.float32), 0 * top
        while start < shape.short:
            k = start + tl.arange(0, _TILE)
            left = scale * _load(gram, shape, shape.short, i, k)
            right = scale * _load(gram, shape, shape.short, k, j)
            square = tl.dot(left, right, square, input_precision="ieee")
            start += _TILE
        total = _B * scale * _load(gram, shape, shape.short, i, j) + _C * square
        total += tl.where(i[:, None] == j[None, :], _A, 0.0)
        _store(factor, shape, shape.short, i, j, total * tl.sqrt(scale))


@triton.jit
def apply_kernel(shapes: tl.tensor, x: Buffer, factor: Buffer, y: Buffer) -> None:
    shape = _shape(shapes)
    top, i, j = _tile(shape)
    if top < shape.long:
        total, start = tl.zeros((_TILE, _TILE), tl.float32), 0 * top
        while start < shape.short:
            k = start + tl.arange(0, _TILE)
            left, right = _load(x, shape, shape.long, i, k), _load(factor, shape, shape.short, k, j)
            total = tl.dot(left, right, total, input_precision="ieee")
            start += _TILE
        _store(y, shape, shape.long, i, j, total)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return device_refusal(device)


def forward(call: NewtonSchulzCall) -> None:
    (shapes, elements, *sides), (given,) = call.spec, call.inputs
    down, across = (cdiv(side, _TILE.value) for side in sides)
    squares, wholes = (across * across, len(shapes)), (down * across, len(shapes))
    scratch = given.new_empty((4, elements), dtype=torch.float32)
    gram, factor, *turns = (Buffer(part, False) for part in scratch)
    x, result = Buffer(given, True), Buffer(call.outputs.matrices, True)
    for number in range(QUINTIC_ROUNDS):
        y = result if number == QUINTIC_ROUNDS - 1 else turns[number % 2]
        launch(gram_kernel, squares, given, shapes, x, gram)
        launch(factor_kernel, squares, given, shapes, gram, factor, number == 0)
        launch(apply_kernel, wholes, given, shapes, x, factor, y)
        x = y
