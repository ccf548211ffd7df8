"""Any cell, called once for each position."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], Tensors]
"""(one position's inputs [B, ...], the state) -> the next state."""


def _select(real: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(real.view(*real.shape, *[1] * (x.dim() - real.dim())), x, otherwise)


def stand_ins(xs: Tensors, real: Tensor) -> Tensors:
    """What a cell gets at padding: the first real token [1, ...] of each x [B, T, ...], or zeros.

    A cell may divide by a row of zeros, and a gradient of zero does not cancel the NaN.
    """
    first = real[:, 0].int().argmax(0, keepdim=True) if len(real) else slice(0)
    return [_select(real[first, 0], x.detach()[first, 0], x.new_zeros(())) for x in xs]


def with_padding(xs: Tensors, real: Tensor, padding: Tensors) -> Tensors:
    """Copies, which hold their `padding` where real [B] or [B, T] is False."""
    return [_select(real, x, filler) for x, filler in zip(xs, padding)]


def copied(state: Tensors) -> Tensors:
    return [part.clone(memory_format=torch.contiguous_format) for part in state]


def scan(
    step: Step, xs: Tensors, state: Tensors, real: Tensor, reverse: bool, first: Tensors = ()
) -> tuple[Tensor, Tensors]:
    """xs [B, T, ...], a state of [B, ...], real [B, T] -> y [B, T, ...] and the final state.

    T is at least 1. `first` is the result of the first step, if that has been taken already.
    """
    positions, columns = range(real.shape[1]), [x.unbind(1) for x in xs]
    outputs, given = {}, copied(state)  # the cell may overwrite what it is given
    padding = stand_ins(xs, real)
    for t in reversed(positions) if reverse else positions:
        after = first or step(with_padding([x[t] for x in columns], real[:, t], padding), given)
        given = [_select(real[:, t], new.to(old.dtype), old) for new, old in zip(after, state)]
        state, first = copied(given), ()
        outputs[t] = state[0]
    y = torch.stack([outputs[t] for t in positions], 1)
    return _select(real, y, y.new_zeros(())), state
