"""The recurrence, for every cell. See csrc/cuda/recurrence.cuh, and wide.cuh for wide layers.

forward    prepare, the input product, the time loop
backward   the time loop, the product for dx, the one for the weights, spread

Each pass allocates all its scratch first, so that one packed struct serves both its entry points.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .. import projections
from ..contract import RecurrenceCall, RecurrenceInputs, RecurrenceSaved
from . import rows, runtime


class RecurrenceScratch(NamedTuple):
    ends: Tensor | None
    compact: Tensor | None
    d_gates: Tensor | None = None
    operands: Tensor | None = None
    gradients: Tensor | None = None


def packed_size(directions: int, hidden: int) -> int:
    """Room for w_hh in both passes' orders: whole warps of threads, and a bucket's weights each."""
    return 2 * directions * 4 * (hidden + 7) * (hidden + 40)


def workspace_size(batch: int, directions: int, hidden: int) -> int:
    """Room for what a wide layer keeps between steps, in whole tiles of 16 sequences.

    Each has its place in the order, and for each direction its memory and two copies of h or dz.
    """
    units, vector = hidden + 7, 4 * hidden + 63
    return (batch + 15) * (4 + directions * (units + 2 * vector)) + directions * 4 * units


def refusal(device: torch.device, dtype: torch.dtype, hidden: int, cell: int) -> str | None:
    ask = runtime.active.refusal
    return ask("recurrence", device, hidden, cell) and ask("wide", device, hidden, cell)


def is_wide(device: torch.device, hidden: int, cell: int) -> bool:
    """Whether a layer runs with a launch for each step, since w_hh outgrows a multiprocessor."""
    ask = runtime.active.refusal
    return bool(ask("recurrence", device, hidden, cell)) and not ask("wide", device, hidden, cell)


def _kernels(call: RecurrenceCall) -> tuple[str, list[Tensor]]:
    """The prefix of the entry points for a layer, and what they take after the scratch."""
    x, hidden = call.inputs.x, call.inputs.w_hh.shape[1]
    if not is_wide(x.device, hidden, call.spec.cell):
        return "recurrence", []
    size = workspace_size(call.spec.layout.batch, call.inputs.directions, hidden)
    return "wide", [x.new_empty(size, dtype=torch.float32)]


def _for_inference(inputs: RecurrenceInputs, count: int) -> RecurrenceSaved:
    """Scratch in place of the saved buffers, for `count` inner rows."""
    x, directions = inputs.x, inputs.directions
    gate_rows, hidden = inputs.w_hh.shape
    return RecurrenceSaved(
        x.new_empty(count, directions * gate_rows),
        None,  # type: ignore[arg-type]
        x.new_empty(directions * gate_rows, x.shape[1]),
        x.new_empty(packed_size(directions, hidden), dtype=torch.float32),
    )


def _input_slots(gates: Tensor, stacked: Tensor) -> Tensor:
    """The columns of gates [R, K * 4H] that stacked w_ih [K * G * H, I] fills."""
    return gates[:, : stacked.shape[0]]


def forward(call: RecurrenceCall) -> None:
    x = call.inputs.x
    count, is_compact, ends = rows.inner(x, call.spec.layout)
    saved = _for_inference(call.inputs, count) if call.saved.gates is None else call.saved
    gates, _, stacked, _ = saved
    assert stacked is not None
    compact = x.new_empty(count, x.shape[1]) if is_compact else None
    scratch = RecurrenceScratch(ends, compact)
    kernels, workspace = _kernels(call)
    launch = runtime.active.bind(x.device, *call._replace(saved=saved), scratch, *workspace)
    launch(f"{kernels}_prepare")
    projections.project(x if compact is None else compact, stacked, _input_slots(gates, stacked))
    launch(f"{kernels}_forward")


def _without_weights(inputs: RecurrenceInputs) -> tuple[Tensor | None, ...]:
    """Backward reads the saved weights, and packing takes time. Each w_hh stays, for its size."""
    x, h0, c0, _, w_hh, _, _, _, w_hh_reverse, _, _ = inputs
    return x, h0, c0, None, w_hh, None, None, None, w_hh_reverse, None, None


def backward(call: RecurrenceCall) -> None:
    inputs, d_x = call.inputs, call.d_inputs.x
    x = inputs.x
    gates, cells, stacked, _ = call.saved
    assert stacked is not None
    count, is_compact, ends = rows.inner(x, call.spec.layout)
    slots = gates.shape[1]
    d_gates = x.new_empty(count, slots)
    compact = operands = gradients = None
    if d_x is not None and is_compact:
        d_x = compact = x.new_empty(count, x.shape[1])
    if projections.needs_weight_gradients(call.d_inputs):
        operands = projections.new_operands(x, cells.shape[1], count)
        gradients = x.new_empty(slots, operands.shape[1])
    scratch = RecurrenceScratch(ends, compact, d_gates, operands, gradients)
    kernels, workspace = _kernels(call)
    arguments = (call.spec, _without_weights(inputs), *call[2:], scratch, *workspace)
    launch = runtime.active.bind(x.device, *arguments)
    launch(f"{kernels}_backward")
    if d_x is not None:
        projections.product(_input_slots(d_gates, stacked), stacked, d_x)
    if operands is not None:
        projections.weight_gradients(d_gates, operands, gradients)
    launch("recurrence_spread")
