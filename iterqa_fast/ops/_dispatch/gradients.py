"""A backward pass in plain PyTorch, for gradients that are to be differentiated or batched."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

Tensors = Sequence[Tensor | None]


def by_reference(
    forward: Callable[[list[Any]], Tensors],
    inputs: Sequence[Any],
    d_outputs: Tensors,
    needed: Sequence[bool],
) -> Tensors:
    """Runs `forward(inputs)` again, and returns the gradient of each input that is `needed`."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        # Aliases, or an input that derives from another would get that one's share too.
        aliases: list[Any] = [x if x is None else x.view_as(x) for x in inputs]
        outputs = forward(aliases)
    pairs = [(y, d) for y, d in zip(outputs, d_outputs) if d is not None and y is not None]
    pairs = [(y, d.to(y.dtype)) for y, d in pairs if y.requires_grad]
    if not pairs:
        return [None] * len(inputs)
    wanted = [x for x, need in zip(aliases, needed) if need]
    ys, seeds = zip(*pairs)
    found = iter(torch.autograd.grad(ys, wanted, seeds, create_graph=again, allow_unused=True))
    return [next(found) if need else None for need in needed]
