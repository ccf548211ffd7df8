"""One recurrent layer on torch's own kernels, for the calls that ours do not serve."""

import contextlib
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout

from ..reference.masking import length_mask
from ..reference.recurrence import State, Weights
from ._dispatch import compat
from ._dispatch.checks import readable
from .cells import Cell
from .layout import Padder

_SATURATED = 1e4  # a gate that gets this much is exactly 1, in every dtype


def as_torch_takes_it(state: Sequence[Tensor]) -> Any:
    """A GRU's state is a tensor, and an LSTM's a pair."""
    return state[0] if len(state) == 1 else tuple(state)


def recurrence(
    cell: Cell, x: Tensor, layout: Layout, weights: Sequence[Weights], initial: State, ends: bool
) -> tuple[Tensor, State]:
    """Rows in any layout -> y and a state, which is final with `ends`. They share one dtype."""
    if (offsets := layout.step_offsets) is not None:
        batch_sizes = offsets.diff(append=offsets.new_tensor([len(x)])).cpu()
        return _layer(cell, x, weights, initial, batch_sizes)
    padder = Padder(layout, x)
    x = padder.pad(x)
    if layout.batch == 0 or layout.steps == 0:  # torch refuses these; all weights get gradients
        nothing = x.sum() + sum(w.sum() for direction in weights for w in direction)
        y, final = nothing.expand(*x.shape[:2], len(weights) * initial[0].shape[2]), initial
    elif layout.lengths is None:
        y, final = _layer(cell, x, weights, initial)
    else:
        y, final = _with_lengths(cell, x, padder.lengths, weights, initial, ends)
    return padder.unpad(y), final


def _layer(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Weights],
    initial: State,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, State]:
    """On x [B, T, I], or on packed rows. Autocast would give cuDNN float16, even for bfloat16."""
    if torch.compiler.is_exporting() and compat.in_onnx_export() and len(weights[0]) % 2 == 0:
        return _onnx_node(cell, x, weights, initial)
    hx = as_torch_takes_it([part.contiguous() for part in initial])  # or cuDNN refuses it
    flat = [w for direction in weights for w in direction]
    flat = flat if x.is_cpu else _as_cudnn_lays_them_out(flat)
    trains = torch.is_grad_enabled() or torch.jit.is_tracing()  # a trace may yet be trained
    options = (flat, len(weights[0]) >= 4, 1, 0.0, trains, len(weights) == 2)
    kind = x.device.type
    narrows = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
    with torch.autocast(kind, enabled=False) if narrows else contextlib.nullcontext():
        if batch_sizes is None:
            y, *final = cell.stock(x, hx, *options, True)
        else:
            y, *final = cell.stock(x, batch_sizes, hx, *options)
    return y, tuple(final)


def _as_cudnn_lays_them_out(weights: list[Tensor]) -> list[Tensor]:
    """In one buffer, matrices before biases. Any others it copies one by one, and warns."""
    order = sorted(range(len(weights)), key=lambda k: -weights[k].dim())
    absent_biases = weights[0].new_zeros(len(weights) * len(weights[0]))  # which it reads as well
    flat = [*[weights[k].flatten() for k in order], absent_biases]
    parts = torch.cat(flat).split([w.numel() for w in flat])
    return [parts[order.index(k)].view_as(w) for k, w in enumerate(weights)]


def _onnx_node(cell: Cell, x: Tensor, weights: Sequence[Weights], initial: State) -> Any:
    """ONNX's own operator. Given torch's, the exporter fixes the length of the output."""
    stacks = (torch.stack(both).unflatten(1, (cell.blocks, -1)) for both in zip(*weights))
    w, r, *biases = (torch.cat([each[:, k] for k in cell.onnx_order], 1) for each in stacks)
    directions, batch, hidden = initial[0].shape
    direction = "forward" if directions == 1 else "bidirectional"
    options: Any = {"hidden_size": hidden, "direction": direction}
    y, *final = torch.onnx.ops.symbolic_multi_out(
        cell.name.upper(),
        [x.transpose(0, 1), w, r, torch.cat(biases, 1) if biases else None, None, *initial],
        options | ({"linear_before_reset": 1} if cell.name == "gru" else {}),
        dtypes=[x.dtype] * (1 + len(initial)),
        shapes=[(x.shape[1], directions, batch, hidden), *[part.shape for part in initial]],
    )
    return torch.cat([y[:, k] for k in range(directions)], 2).transpose(0, 1), tuple(final)


def _with_lengths(
    cell: Cell, x: Tensor, lengths: Tensor, weights: Sequence[Weights], initial: State, ends: bool
) -> tuple[Tensor, State]:
    """Each direction on its own, the second on x [B, T, I] reversed within each length.

    Packing would wait for the host, and on a CPU its backward pass is quadratic in T.
    """
    ys, finals = [], []
    for k, direction in enumerate(weights):
        tokens = _reversed_within(x, lengths) if k else x
        state = tuple([part[k : k + 1] for part in initial])
        if ends:
            run = _in_stretches if readable(lengths) and lengths.any() else _through_padding
            y, final = run(cell, tokens, lengths, direction, state)
        else:
            y, final = _layer(cell, tokens, [direction], state)
        ys.append(_reversed_within(y, lengths) if k else y)
        finals.append(final)
    return torch.cat(ys, 2), tuple([torch.cat(parts) for parts in zip(*finals)])


def _in_stretches(cell: Cell, x: Tensor, lengths: Tensor, weights: Weights, state: State) -> Any:
    """One dense call from each length to the next, on the sequences that are still running."""
    ends, ys = lengths[lengths > 0].unique().tolist(), []
    for end, stretch in zip(ends, x.split([b - a for a, b in pairwise([0, *ends, x.shape[1]])], 1)):
        running = (lengths >= end).nonzero()[:, 0]
        before = tuple(part.index_select(1, running) for part in state)
        y, after = _layer(cell, stretch.index_select(0, running), [weights], before)
        state = tuple(part.index_copy(1, running, new) for part, new in zip(state, after))
        ys.append(y.new_zeros(len(x), *y.shape[1:]).index_copy_(0, running, y))
    return torch.cat([*ys, y.new_zeros(len(x), x.shape[1] - ends[-1], y.shape[2])], 1), state


def _through_padding(cell: Cell, x: Tensor, lengths: Tensor, weights: Weights, state: State) -> Any:
    """One dense call, which reads no length on the host. The final h is among its outputs.

    An LSTM's c is carried through the padding by one more input, which is 1 there, and whose
    weights shut the input gate and open the forget gate.
    """
    if len(state) == 2:
        x = torch.cat([x, (~length_mask(lengths, x.shape[1]))[..., None].to(x.dtype)], 2)
        shut = torch.full_like(weights[0][: state[1].shape[2], :1], -_SATURATED)
        column = torch.cat([shut, -shut, 0 * shut, 0 * shut])
        weights = [torch.cat([weights[0], column], 1), *weights[1:]]
    y, final = _layer(cell, x, [weights], state)
    last = y.gather(1, (lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, y.shape[2]))
    return y, (torch.where(lengths[:, None] > 0, last[:, 0], state[0]), *final[1:])


def _reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """A permutation, written as a scatter so that its backward pass is a plain gather."""
    t = torch.arange(x.shape[1], device=x.device)
    places = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
    return torch.zeros_like(x).scatter(1, places[..., None].expand_as(x), x)
