"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

`torch.optim.Muon` multiplies in bfloat16, which is very slow on a CPU without units for it, one
matrix at a time. It also makes its state during the first step, which a CUDA graph cannot undo.
"""

import torch
from torch import Tensor, nn

from iterqa_fast.ops.newton_schulz import NewtonSchulz

_MOMENTUM = 0.95
_ADAM_STEP = 0.2  # the usual root mean square of Adam's step, so that both can take one rate


def matrix_names(model: nn.Module) -> set[str]:
    """The parameters that Muon is made for: the matrices, but for tables of embeddings."""
    tables = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    matrices = {name for name, p in model.named_parameters() if p.dim() == 2 and min(p.shape) > 2}
    return matrices - tables


class Muon:
    """Updates `weights` and their `means` in place, all of them together."""

    def __init__(self, weights: list[Tensor], means: list[Tensor], weight_decay: float) -> None:
        self.weights, self.means, self.weight_decay = weights, means, weight_decay
        self._orthogonalised = NewtonSchulz(weights)
        self._scales = [_ADAM_STEP * max(w.shape) ** 0.5 for w in weights]

    def step(self, gradients: list[Tensor], rate: Tensor, skip: Tensor | None) -> None:
        """This overwrites `gradients`. If `skip` is true, nothing else changes."""
        if skip is not None:
            gradients = [torch.where(skip, *both) for both in zip(self.means, gradients)]
            rate = rate.masked_fill(skip, 0.0)
        torch._foreach_lerp_(self.means, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, self.means, _MOMENTUM)  # Nesterov's look ahead
        steps = self._orthogonalised(gradients)
        torch._foreach_mul_(steps, self._scales)
        torch._foreach_add_(steps, self.weights, alpha=self.weight_decay)
        torch._foreach_mul_(steps, rate)
        torch._foreach_sub_(self.weights, steps)
