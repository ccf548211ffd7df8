"""One layer of a variable-length recurrence, in one or two directions, with any cell."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout, RecurrenceCall, RecurrenceInputs, RecurrenceSpec

from ..reference import recurrence as reference
from ..reference.recurrence import State, Weights
from . import stock
from ._dispatch import backends, context, gate, probes
from ._dispatch.checks import (
    Integers,
    cast,
    check_state_pair,
    check_tensor,
    compute_dtype,
    foldable,
    kernel_operands,
)
from ._dispatch.op import Op, Signature
from .cells import CELLS, GRU, LSTM, Cell
from .layout import Padder, padded

_WEIGHT_NAMES = ("w_ih", "w_hh", "b_ih", "b_hh")


def activation_types(spec: Any, inputs: Any, hidden: int, directions: int) -> tuple[Any, Any]:
    """Those of x, h0 and c0, and those of y, hn and cn. They hold for int8 weights too."""
    *outer, width = inputs.x.shape
    dtype = inputs.x.dtype
    h = ((directions, spec.layout.batch, hidden), dtype)
    state, no_state = (h, h if len(CELLS[spec.cell].state) == 2 else None), (None, None)
    return (
        [((*outer, width), dtype), *(no_state if inputs.h0 is None else state)],
        [((*outer, directions * hidden), dtype), *(state if spec.final_states else no_state)],
    )


def _signature(
    backend: str, spec: RecurrenceSpec, inputs: RecurrenceInputs, save: bool
) -> Signature:
    x, cell, layout = inputs.x, CELLS[spec.cell], spec.layout
    *outer, width = x.shape
    hidden, dtype = inputs.w_hh.shape[1], x.dtype
    rows, directions = cell.blocks * hidden, inputs.directions
    activations, outputs = activation_types(spec, inputs, hidden, directions)

    shapes = [(rows, width), (rows, hidden), *[None if inputs.b_ih is None else (rows,)] * 2]
    shapes += shapes if directions == 2 else [None] * 4
    weights = [
        shape and (shape, dtype if w is None else w.dtype) for shape, w in zip(shapes, inputs[3:])
    ]
    saved: list[Any] = [None] * 4
    if save:
        tokens = math.prod(outer) if layout.tokens < 0 else layout.tokens
        saved[0] = (tokens, directions * 4 * hidden), dtype
        saved[1] = (tokens, directions * hidden), torch.float32
        if packed_size := getattr(backends.kernel(backend, cell.name), "packed_size", None):
            saved[2] = (directions * rows, width), dtype
            saved[3] = (packed_size(directions, hidden),), torch.float32
    return Signature([*activations, *weights], outputs, saved)


def _admit(spec: RecurrenceSpec, inputs: RecurrenceInputs) -> None:
    gate.admit_layout(spec.layout, inputs.x, "step_offsets")
    if inputs.w_hh.shape[1] == 0:
        raise ValueError("the hidden size must be at least 1; got w_hh with no columns")


def _reference(spec: RecurrenceSpec, inputs: RecurrenceInputs) -> Sequence[Tensor]:
    weights = [[w for w in part if w is not None] for part in (inputs[3:7], inputs[7:])]
    state = tuple(part for part in inputs[1:3] if part is not None)
    call = (CELLS[spec.cell], inputs.x, spec.layout, [part for part in weights if part], state)
    y, final = _plain("reference", *call, inputs.x.dtype, True)
    return y, *final


def probe_weights(cell: Cell, batch: probes.Batch) -> list[Tensor]:
    """Those of two directions, end to end."""
    rows = cell.blocks * batch.hidden
    return batch.random(0.1, *2 * [(rows, probes.INPUTS), (rows, batch.hidden), (rows,), (rows,)])


def _probe(cell: Cell, batch: probes.Batch) -> probes.Problem:
    # A check also gives the lengths from the host, which the kernels treat apart.
    given = [batch.p_lengths, batch.p_lengths.cpu()] if batch.is_checked else [batch.p_lengths]

    def function(x: Tensor, *weights: Tensor) -> list[Tensor]:
        layouts = [padded("lengths", lengths, x) for lengths in given]
        results = [recurrence(cell, x, at, [weights[:4], weights[4:]]) for at in layouts]
        return [part for y, final in results for part in (y, *final)]

    inputs = batch.random(0.5, (*batch.sizes[:2], probes.INPUTS)) + probe_weights(cell, batch)
    return probes.Problem(function, inputs, (batch.hidden, cell.code))


_OPS = {
    code: Op(cell.name, RecurrenceCall, _signature, _admit, partial(_probe, cell), _reference)
    for code, cell in CELLS.items()
}


def _plain(
    backend: str,
    cell: Cell,
    x: Tensor,
    layout: Layout,
    weights: Sequence[Weights],
    state: State | None,
    dtype: torch.dtype,
    final_states: bool,
) -> tuple[Tensor, State]:
    """A layer on the "reference" or on torch's "stock" kernels."""
    if not state:
        rows, width = weights[0][1].shape  # h is narrower than c in a stock layer with `proj_size`
        widths = (width, rows // cell.blocks)[: len(cell.state)]
        state = tuple([x.new_zeros(len(weights), layout.batch, n) for n in widths])
    x, *initial = cast(dtype, x, *state)
    weights = [cast(dtype, *direction) for direction in weights]
    if backend == "stock":
        return stock.recurrence(cell, x, layout, weights, tuple(initial), final_states)
    padder = Padder(layout, x)
    call = (cell.step, padder.pad(x), padder.lengths, weights, tuple(initial))
    y, final = reference.recurrence(*call)
    return padder.unpad(y), final


def _check(
    cell: Cell, x: Tensor, batch: int, weights: Sequence[Weights], state: State | None
) -> None:
    check_tensor("w_ih", weights[0][0], (f"{cell.blocks}H", "I"))
    check_tensor("w_hh", weights[0][1], (f"{cell.blocks}H", "H"))
    inputs, hidden = weights[0][0].shape[1], weights[0][1].shape[1]
    if hidden == 0:
        raise ValueError("the hidden size must be at least 1; got w_hh with no columns")
    if x.shape[-1] != inputs:
        raise ValueError(f"the input must have input_size = {inputs} features; got {x.shape[-1]}")
    rows = cell.blocks * hidden
    shapes = ((rows, inputs), (rows, hidden), (rows,), (rows,))
    for direction in weights:
        for name, tensor, shape in zip(_WEIGHT_NAMES, direction, shapes):
            check_tensor(name, tensor, shape, x)
    for name, part in zip(cell.state, state or ()):
        check_tensor(name, part, (len(weights), batch, hidden), x)


def _on_padded(
    cell: Cell, x: Tensor, weights: Sequence[Weights], lengths: Integers | None, state: Any
) -> tuple[Tensor, Any]:
    check_tensor("x", x, ("B", "T", "I"))
    if len(weights) not in (1, 2) or any(len(w) != len(weights[0]) for w in weights):
        raise ValueError("weights must hold one or two directions, each with as many tensors")
    if len(weights[0]) not in (2, 4):
        raise ValueError("a direction's weights must be (w_ih, w_hh) or (w_ih, w_hh, b_ih, b_hh)")
    y, final = recurrence(cell, foldable(x), padded("lengths", lengths, x), weights, state)
    return y, stock.as_torch_takes_it(final)


def choose(
    cell: Cell,
    x: Tensor,
    layout: Layout,
    weights: Sequence[Weights],
    state: State | None,
    dtype: torch.dtype,
) -> str:
    """The back end for a layer, or for a stack of them if `weights` has all their directions."""
    tensors = [x, layout.lengths, *(state or ()), *[w for direction in weights for w in direction]]
    hidden = weights[0][1].shape[1]
    return backends.choose(cell.name, x.device, dtype, hidden, cell.code, tensors=tensors)


def run(
    backend: str,
    cell: Cell,
    x: Tensor,
    layout: Layout,
    weights: Sequence[Weights],
    state: State | None,
    dtype: torch.dtype,
    final_states: bool = True,
) -> tuple[Tensor, State]:
    """One layer on the chosen back end, with results in `dtype`."""
    if backend in ("reference", "stock"):
        context.record(cell.name, backend)
        y, state = _plain(backend, cell, x, layout, weights, state, dtype, final_states)
        return y, state if final_states else ()
    flat = [*filled(weights[0], 4), *filled(weights[1] if len(weights) == 2 else (), 4)]
    operands = kernel_operands(backend, dtype, (x, *filled(state or (), 2)), flat)
    widened = dtype == torch.bfloat16 and operands[0].dtype != dtype
    spec = RecurrenceSpec(layout, cell.code, final_states, widened)
    count = 1 + len(cell.state) * final_states
    y, *final = cast(dtype, *_OPS[cell.code](backend, spec, operands)[:count])
    return y, tuple(final)


def recurrence(
    cell: Cell,
    x: Tensor,
    layout: Layout,
    weights: Sequence[Weights],
    state: State | None = None,
    *,
    final_states: bool = True,
) -> tuple[Tensor, State]:
    """One layer in any layout: x [..., I] -> y [..., K * H] and, on request, a state [K, B, H]."""
    _check(cell, x, layout.batch, weights, state)
    call = (cell, x, layout, weights, state, compute_dtype(x))
    return run(choose(*call), *call, final_states)


def filled(tensors: Sequence[Tensor], count: int) -> Sequence[Any]:
    return tensors if len(tensors) == count else (*tensors, *[None] * (count - len(tensors)))


def lstm(
    x: Tensor,
    weights: Sequence[Weights],
    lengths: Integers | None = None,
    state: tuple[Tensor, Tensor] | None = None,
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """One LSTM layer over padded, batch-first sequences.

    Args:
        x: [B, T, I].
        weights: for each of K = 1 or 2 directions, (w_ih, w_hh) or (w_ih, w_hh, b_ih, b_hh),
            as in `nn.LSTM.all_weights`. The second direction starts at each last real token.
        lengths: [B], from 0 to T. By default every sequence has T tokens.
        state: h0 and c0, each [K, B, H]. Zeros by default.

    Returns:
        y [B, T, K * H], zero at padding, and the final (h, c), each [K, B, H].
    """
    if state is not None:
        check_state_pair("state", state)
    return _on_padded(LSTM, x, weights, lengths, state)


def gru(
    x: Tensor,
    weights: Sequence[Weights],
    lengths: Integers | None = None,
    state: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """As `lstm`, with the weights of `nn.GRU.all_weights`, and h [K, B, H] alone as the state."""
    return _on_padded(GRU, x, weights, lengths, None if state is None else (state,))
