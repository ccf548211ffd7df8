"""One layer of a recurrence with int8 products, for inference. `iq.quantize` is the way to it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from iterqa_kernels import int8_strips
from iterqa_kernels.contract import (
    Int8RecurrenceCall,
    Int8RecurrenceInputs,
    Int8RecurrenceSpec,
    Layout,
)

from ..reference import int8_recurrence as reference
from ..reference.recurrence import State, Weights
from ._dispatch import backends, compat, context, gate, probes
from ._dispatch.checks import cast, kernel_operands
from ._dispatch.op import Op, Signature
from .cells import CELLS, LSTM, Cell
from .layout import Padder, grid
from .recurrence import activation_types, filled, probe_weights

_OP = "int8_recurrence"
_BEST_FORM = 2  # tests lower it, to reach the plainer forms on a processor that has AMX or VNNI


class Int8Layer(NamedTuple):
    """A layer's packed weights, with the sizes that they were made for."""

    cell: Cell
    hidden: int
    directions: int
    from_x: Tensor
    from_h: Tensor


def _input_shift(cell: Cell, hidden: int) -> int:
    """How far the kernel's rows of w_ih are rotated: it wants a GRU's n before r and z."""
    return (4 - cell.blocks) * hidden


@torch.no_grad()
def pack_layer(cell: Cell, weights: Sequence[Weights]) -> Int8Layer:
    """Rounds and packs one layer's directions."""

    def strips(weight: Tensor, bias: Tensor | None, shift: int) -> Tensor:
        whole, scale = reference.round_weights(weight)
        parts = (whole, scale, torch.zeros_like(scale) if bias is None else bias.float())
        return int8_strips.pack(int8_strips.Rounded(*(x.roll(shift, 0) for x in parts)))

    hidden = weights[0][1].shape[1]
    from_x, from_h = (
        torch.cat([strips(w[k], w[k + 2] if len(w) == 4 else None, shift) for w in weights])
        for k, shift in enumerate((_input_shift(cell, hidden), 0))
    )
    return Int8Layer(cell, hidden, len(weights), from_x, from_h)


def _unpacked(layer: Int8Layer, width: int, dtype: torch.dtype) -> list[Weights]:
    def of(strips: Tensor, inputs: int, shift: int) -> tuple[Tensor, Tensor]:
        parts = int8_strips.unpack(strips, layer.cell.blocks * layer.hidden, inputs)
        whole, scale, bias = (x.to(dtype).roll(-shift, 0) for x in parts)
        return whole * scale[:, None], bias

    weights: list[Weights] = []
    for from_x, from_h in zip(*(w.chunk(layer.directions) for w in (layer.from_x, layer.from_h))):
        w_ih, b_ih = of(from_x, width, _input_shift(layer.cell, layer.hidden))
        w_hh, b_hh = of(from_h, layer.hidden, 0)
        weights.append((w_ih, w_hh, b_ih, b_hh))
    return weights


def _signature(
    backend: str, spec: Int8RecurrenceSpec, inputs: Int8RecurrenceInputs, save: bool
) -> Signature:
    hidden, directions, width = spec.hidden, spec.directions, inputs.x.shape[-1]
    activations, outputs = activation_types(spec, inputs, hidden, directions)
    shapes = [int8_strips.shape(CELLS[spec.cell].blocks * hidden, n) for n in (width, hidden)]
    weights = [((directions * strips, size), torch.int8) for strips, size in shapes]
    return Signature([*activations, *weights], outputs)


def _admit(spec: Int8RecurrenceSpec, inputs: Int8RecurrenceInputs) -> None:
    gate.admit_layout(spec.layout, inputs.x, "step_offsets")
    if spec.hidden < 1 or spec.directions not in (1, 2):
        raise ValueError(f"got {spec.hidden} hidden units in {spec.directions} directions")


def _probe(batch: probes.Batch) -> probes.Problem:
    (size, steps, _), weights = batch.sizes, probe_weights(LSTM, batch)
    layer = pack_layer(LSTM, [weights[:4], weights[4:]])
    # A check takes one step: after that, a last bit can round a state to another byte.
    at = grid(size, steps, batch.p_lengths.clamp(max=1 if batch.is_checked else steps))
    inputs = batch.random(0.5, (size, steps, probes.INPUTS), *2 * [(2, size, probes.HIDDEN)])
    function = torch.no_grad()(lambda x, *state: _run(layer, x, at, state, False))
    return probes.Problem(function, inputs)


_op = Op(_OP, Int8RecurrenceCall, _signature, _admit, _probe)


def _by_reference(
    layer: Int8Layer, x: Tensor, layout: Layout, state: State | None
) -> tuple[Tensor, State]:
    padder, dtype = Padder(layout, x), torch.promote_types(x.dtype, torch.float32)
    zeros = x.new_zeros(layer.directions, layout.batch, layer.hidden)
    rows, *initial = cast(dtype, padder.pad(x), *(state or [zeros] * len(layer.cell.state)))
    weights = _unpacked(layer, x.shape[-1], dtype)
    with torch.autocast(x.device.type, enabled=False):
        call = (layer.cell.step, rows, padder.lengths, weights, tuple(initial))
        y, final = reference.int8_recurrence(*call)
    return padder.unpad(y), final


def _run(
    layer: Int8Layer, x: Tensor, layout: Layout, state: State | None, final_states: bool
) -> tuple[Tensor, ...]:
    """y, then the parts of the final state if that is wanted."""
    cell, hidden, directions, *weights = layer
    activations = (x, *filled(state or (), 2))
    tensors = (*activations, layout.lengths, *weights)
    backend = backends.choose(_OP, x.device, x.dtype, tensors=tensors)
    if backend == "reference":
        context.record(_OP, backend)
        y, final = _by_reference(layer, x, layout, state)
        outputs = (y, *final)
    else:
        spec = Int8RecurrenceSpec(layout, cell.code, hidden, directions, final_states, _BEST_FORM)
        outputs = _op(backend, spec, [*kernel_operands(backend, x.dtype, activations), *weights])
    return tuple(cast(x.dtype, *outputs[: 1 + len(cell.state) * final_states]))


class _WithoutBackward(torch.autograd.Function):
    """Keeps the results in the graph. Cut out of it, they would leave a model half trained."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *sources: Tensor) -> tuple[Tensor, ...]:
        return tuple(y.detach() for y in _run(*call))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(
            "a quantised layer has no backward pass. Train the model before iq.quantize; to train "
            "only the layers after this one, call it under torch.no_grad()"
        )


@compat.not_compiled_alone
def _in_graph(layer: Int8Layer, x: Tensor, layout: Layout, state: State | None, final: bool) -> Any:
    if compat.is_transformed():
        raise RuntimeError("a quantised layer has no derivatives; map it under torch.no_grad()")
    sources = (x, *(state or ()), torch.empty(0, requires_grad=True))
    return _WithoutBackward.apply((layer, x, layout, state, final), *sources)


def int8_recurrence(
    layer: Int8Layer,
    x: Tensor,
    layout: Layout,
    state: State | None = None,
    *,
    final_states: bool = True,
) -> tuple[Tensor, State]:
    """As `recurrence`. The results have the dtype of x, under autocast too."""
    run = _in_graph if torch.is_grad_enabled() else _run
    if torch.is_grad_enabled() and torch.compiler.is_compiling():
        run = torch.compiler.disable(run)  # it would trace the backward pass, and meet its error
    y, *final = run(layer, x, layout, state, final_states)
    return y, tuple(final)
