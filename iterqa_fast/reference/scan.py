"""Any cell, called once for each position."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Tensors = Sequence[Tensor]
Step = Callable[[Tensors, Tensors], Tensors]
"""(one position's inputs [B, ...], the state) -> the next state."""


def _select(real: Tensor, x: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(real.view(*real.shape, *[1] * (x.dim() - real.dim())), x, otherwise)


def step_arguments(xs: Tensors, state: Tensors, real: Tensor) -> tuple[Tensors, Tensors]:
    """Copies, which a cell may overwrite. The inputs are zero where real [B] is False."""
    inputs = [_select(real, x, x.new_zeros(())) for x in xs]
    return inputs, [part.clone(memory_format=torch.contiguous_format) for part in state]


def scan(
    step: Step, xs: Tensors, state: Tensors, real: Tensor, reverse: bool, first: Tensors = ()
) -> tuple[Tensor, Tensors]:
    """xs [B, T, ...], a state of [B, ...], real [B, T] -> y [B, T, ...] and the final state.

    T is at least 1. `first` is the result of the first step, if that has been taken already.
    """
    positions, columns = range(real.shape[1]), [x.unbind(1) for x in xs]
    outputs = {}
    for t in reversed(positions) if reverse else positions:
        after = first or step(*step_arguments([x[t] for x in columns], state, real[:, t]))
        state = [_select(real[:, t], new.to(old.dtype), old) for new, old in zip(after, state)]
        outputs[t], first = state[0], ()
    y = torch.stack([outputs[t] for t in positions], 1)
    return _select(real, y, y.new_zeros(())), state
