"""Any cell, called once for each position."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], Tensors]
"""(one position's inputs [B, ...], the state) -> the next state."""


def _select(real: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(real.view(*real.shape, *[1] * (x.dim() - real.dim())), x, otherwise)


def without_padding(xs: Tensors, real: Tensor) -> Tensors:
    """Copies, which are zero where real [B] or [B, T] is False."""
    return [_select(real, x, x.new_zeros(())) for x in xs]


def with_a_token_as_padding(rows: Tensor, real: Tensor) -> Tensor:
    """Rows [R, ...], with the first real one wherever real [R] is False.

    A cell may divide by a row of zeros, and a gradient of zero does not cancel the NaN.
    """
    first = real.int().argmax(0, keepdim=True)
    return _select(real, rows, *without_padding([rows.detach()[first]], real[first]))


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
    for t in reversed(positions) if reverse else positions:
        after = first or step(without_padding([x[t] for x in columns], real[:, t]), given)
        given = [_select(real[:, t], new.to(old.dtype), old) for new, old in zip(after, state)]
        state, first = copied(given), ()
        outputs[t] = state[0]
    return without_padding([torch.stack([outputs[t] for t in positions], 1)], real)[0], state
