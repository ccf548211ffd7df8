"""One recurrent layer on torch's own kernels, for the calls that ours do not serve."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout

from ..reference.recurrence import State, Weights
from .cells import Cell
from .layout import Padder

_SATURATED = 1e4  # a gate that gets this much is exactly 1, in every dtype


def as_torch_takes_it(state: Sequence[Tensor]) -> Any:
    """A GRU's state is a tensor, and an LSTM's a pair."""
    return state[0] if len(state) == 1 else tuple(state)


def recurrence(
    cell: Cell,
    x: Tensor,
    layout: Layout,
    weights: Sequence[Weights],
    initial: State,
    final_states: bool,
) -> tuple[Tensor, State]:
    """Rows in any layout -> y and, on request, the final state. All tensors share one dtype."""
    if (offsets := layout.step_offsets) is not None:
        batch_sizes = offsets.diff(append=offsets.new_tensor([len(x)])).cpu()
        y, final = _layer(cell, x, weights, initial, batch_sizes)
        return y, final if final_states else ()
    padder = Padder(layout, x)
    x = padder.pad(x)
    if layout.batch == 0 or layout.steps == 0:  # torch refuses these; all weights get gradients
        nothing = x.sum() + sum(w.sum() for direction in weights for w in direction)
        y, final = nothing.expand(*x.shape[:2], len(weights) * initial[0].shape[2]), initial
    elif layout.lengths is None:
        y, final = _layer(cell, x, weights, initial)
    else:
        y, final = _with_lengths(cell, x, padder, weights, initial, final_states)
    return padder.unpad(y), final if final_states else ()


def _layer(
    cell: Cell,
    x: Tensor,
    weights: Sequence[Weights],
    initial: State,
    batch_sizes: Tensor | None = None,
) -> tuple[Tensor, State]:
    """On x [B, T, I], or on packed rows. Autocast would give cuDNN float16, even for bfloat16."""
    flat, hx = [w for direction in weights for w in direction], as_torch_takes_it(initial)
    flat = flat if x.is_cpu else _as_cudnn_lays_them_out(flat)
    options = (flat, len(weights[0]) >= 4, 1, 0.0, torch.is_grad_enabled(), len(weights) == 2)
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
    flat = [weights[k].flatten() for k in order]
    parts = torch.cat(flat).split([w.numel() for w in flat])
    return [parts[order.index(k)].view_as(w) for k, w in enumerate(weights)]


def _with_lengths(
    cell: Cell,
    x: Tensor,
    padder: Padder,
    weights: Sequence[Weights],
    initial: State,
    final_states: bool,
) -> tuple[Tensor, State]:
    """One dense call for each direction, the second on x [B, T, I] reversed within each length.

    Unlike packing, it never waits for the host, and its backward pass is linear in T. The final h
    is among the outputs. An LSTM's c is carried through the padding by one more input, which is 1
    there, and whose weights shut the input gate and open the forget gate.
    """
    lengths, ys, finals = padder.lengths, [], []
    if final_states and len(initial) == 2:
        x = torch.cat([x, (~padder.mask)[..., None].to(x.dtype)], 2)
        shut = torch.full_like(weights[0][0][: initial[1].shape[2], :1], -_SATURATED)
        column = torch.cat([shut, -shut, 0 * shut, 0 * shut])
        weights = [[torch.cat([w_ih, column], 1), *others] for w_ih, *others in weights]
    for k, direction in enumerate(weights):
        state = tuple([part[k : k + 1].contiguous() for part in initial])
        y, final = _layer(cell, _reversed_within(x, lengths) if k else x, [direction], state)
        ys.append(_reversed_within(y, lengths) if k else y)
        if final_states:
            last = (lengths - 1).clamp(min=0)[:, None, None].expand(-1, 1, y.shape[2])
            h = torch.where(lengths[:, None] > 0, y.gather(1, last)[:, 0], state[0])
            finals.append((h, *final[1:]))
    return torch.cat(ys, 2), tuple([torch.cat(parts) for parts in zip(*finals)])


def _reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    """A permutation, written as a scatter so that its backward pass is a plain gather."""
    t = torch.arange(x.shape[1], device=x.device)
    places = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
    return torch.zeros_like(x).scatter(1, places[..., None].expand_as(x), x)
