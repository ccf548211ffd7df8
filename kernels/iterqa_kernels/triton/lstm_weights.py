"""The recurrent weights: their order in registers, their product with a state, their gradients.

With the hidden size padded to U, a program has 4U threads. Thread (u, gate) holds row u of that
gate's matrix, or in backward of its transpose, so a product needs no exchange between threads.

Triton places a tensor among threads by the way it was loaded: four consecutive floats to a thread.
So `pack_kernel` writes each direction's weights in float32, padded with zeros, as

    [U / 4 + 1, U, 4, 4]        element [group, u, gate, j] = W_gate[u, 4 * group + j]

The last group starts with the summed biases [U, 4]. Which group a register holds is known when
compiling, so masks over the groups cost nothing, and the groups past H take no registers.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .launch import Const
from .tiles import Matrix, load, narrow, store


class Direction(NamedTuple):
    """One direction's parameters or their gradients. Fields are None where they play no part."""

    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any


class Packed(NamedTuple):
    data: Any  # [K, U / 4 + 1, 16 U]
    hidden: Const
    units: Const  # U
    streamed: Const  # the first columns, read again at every step; the rest stay in registers


@triton.jit
def _group_start(w: Packed, direction: tl.tensor, group: tl.tensor) -> tl.tensor:
    return w.data + (direction * (w.units // 4 + 1) + group) * (16 * w.units)


@triton.jit
def _pack(source: Direction, w: Packed, TRANSPOSED: tl.constexpr) -> None:
    group = tl.program_id(0)
    target = _group_start(w, tl.program_id(1), group)
    if group < w.units // 4:
        place = tl.arange(0, 16 * w.units)
        u = place // 16
        k = 4 * group + place % 4
        rows = (place // 4 % 4 * w.hidden + (k if TRANSPOSED else u)).to(tl.int64)
        elements = source.w_hh.data + rows * source.w_hh.stride + (u if TRANSPOSED else k)
        weights = tl.load(elements, (u < w.hidden) & (k < w.hidden), 0.0)
        tl.store(target + place, weights.to(tl.float32))
    else:
        thread = tl.arange(0, 4 * w.units)
        index = thread % 4 * w.hidden + thread // 4
        bias = tl.full(thread.shape, 0.0, tl.float32)
        if source.b_ih is not None:
            bias += tl.load(source.b_ih + index, thread // 4 < w.hidden, 0.0).to(tl.float32)
        if source.b_hh is not None:
            bias += tl.load(source.b_hh + index, thread // 4 < w.hidden, 0.0).to(tl.float32)
        tl.store(target + thread, bias)


@triton.jit
def pack_kernel(onward: Direction, reverse: Direction, w: Packed, TRANSPOSED: tl.constexpr) -> None:
    """Grid: (U / 4 + 1, K)."""
    if tl.program_id(1) == 0:
        _pack(onward, w, TRANSPOSED)
    else:
        _pack(reverse, w, TRANSPOSED)


@triton.jit
def load_columns(
    w: Packed, direction: tl.tensor, START: tl.constexpr, STOP: tl.constexpr
) -> tl.tensor:
    """Each thread's columns [START, STOP), and zeros for the others: [U / 4, U, 4, 4]."""
    column = 4 * tl.arange(0, w.units // 4)[:, None]
    places = column * (4 * w.units) + tl.arange(0, 16 * w.units)[None, :]
    pointers = tl.multiple_of(_group_start(w, direction, 0) + places, [4, 16])
    flat = tl.load(pointers, (column >= START) & (column < STOP), 0.0)
    return tl.reshape(flat, (w.units // 4, w.units, 4, 4))


@triton.jit
def load_bias(w: Packed, direction: tl.tensor) -> tl.tensor:
    """[U, 4]."""
    biases = _group_start(w, direction, w.units // 4)
    return tl.reshape(tl.load(biases + tl.arange(0, 4 * w.units)), (w.units, 4))


@triton.jit
def multiply(held: tl.tensor, w: Packed, direction: tl.tensor, v: tl.tensor) -> tl.tensor:
    """[u, gate] -> Σ_k W_gate[u, k] v[k, gate], given the resident columns."""
    column = 4 * tl.arange(0, w.units // 4)[:, None, None, None]
    v = tl.permute(tl.reshape(v, (w.units // 4, 4, 4)), (0, 2, 1))[:, None, :, :]
    terms = held * v
    if w.streamed > 0:
        streamed = load_columns(w, direction, 0, w.streamed)
        terms = tl.where(column < w.streamed, streamed * v, terms)
    # A running sum becomes a chain of multiply-adds, where `tl.sum` may build a tree of products.
    is_last = column == (w.hidden - 1) // 4 * 4
    return tl.sum(tl.sum(tl.where(is_last, tl.cumsum(terms, 0), 0.0), 0), 2)


@triton.jit
def _copy_columns(
    source: Matrix,
    rows: tl.tensor,
    first: tl.constexpr,
    target: Matrix,
    r: tl.tensor,
    wanted: tl.tensor,
) -> None:
    """target[r, :] = source[rows, first : first + target's width]."""
    for start in range(0, target.width, 256):
        columns = start + tl.arange(0, 256)
        store(
            target, r, wanted, columns, load(source, rows, wanted, columns + first).to(tl.float32)
        )


@triton.jit
def _unpack(
    joint: Matrix,
    target: Direction,
    direction: tl.constexpr,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    r = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    wanted = r < 4 * HIDDEN
    rows = r + direction * 4 * HIDDEN
    if target.w_ih is not None:
        _copy_columns(joint, rows, 0, target.w_ih, r, wanted)
    if target.w_hh is not None:
        _copy_columns(joint, rows, INPUTS + direction * HIDDEN, target.w_hh, r, wanted)
    d_bias = tl.load(joint.data + rows * joint.stride + (joint.width - 1), wanted).to(tl.float32)
    if target.b_ih is not None:
        tl.store(target.b_ih + r, narrow(d_bias, target.b_ih.dtype.element_ty), wanted)
    if target.b_hh is not None:
        tl.store(target.b_hh + r, narrow(d_bias, target.b_hh.dtype.element_ty), wanted)


@triton.jit
def unpack_kernel(
    joint: Matrix,
    onward: Direction,
    reverse: Direction,
    INPUTS: tl.constexpr,
    HIDDEN: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Deal out `joint` = dw_ih | each direction's dw_hh | d_bias. Grid: (4H / BLOCK, K)."""
    if tl.program_id(1) == 0:
        _unpack(joint, onward, 0, INPUTS, HIDDEN, BLOCK)
    else:
        _unpack(joint, reverse, 1, INPUTS, HIDDEN, BLOCK)
