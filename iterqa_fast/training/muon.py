"""Muon (Jordan et al., 2024): momentum whose singular values are all brought near 1.

`torch.optim.Muon` multiplies in bfloat16, which is very slow on a CPU without units for it, one
matrix at a time. It also makes its state during the first step, which a CUDA graph cannot undo.
"""

import math
from collections import defaultdict
from collections.abc import Hashable

import torch
from torch import Tensor, nn

_MOMENTUM = 0.95
_FIRST, _THIRD, _FIFTH = 3.4445, -4.7750, 2.0315  # Newton-Schulz: the factors of x, x³ and x⁵
_ITERATIONS = 5
_ADAM_STEP = 0.2  # the usual root mean square of Adam's step, so that both can take one rate
_TILE = 128  # rows of a product that one block of a GPU computes


def matrix_names(model: nn.Module) -> set[str]:
    """The parameters that Muon is made for: the matrices, but for tables of embeddings."""
    tables = {f"{name}.weight" for name, m in model.named_modules() if isinstance(m, nn.Embedding)}
    matrices = {name for name, p in model.named_parameters() if p.dim() == 2 and min(p.shape) > 2}
    return matrices - tables


def pads(weight: Tensor) -> bool:
    """A CPU pays for the arithmetic on padding, and a GPU for the launches of another batch."""
    return not weight.is_cpu


class _Batch:
    """Matrices of one shape as a tensor [K, rows, columns], which takes a step as a whole."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, like = weights, weights[0]
        self._scales = like.new_tensor([[[_ADAM_STEP * max(w.shape) ** 0.5]] for w in weights])
        self._first_term = _FIRST * torch.eye(max(min(w.shape) for w in weights)).to(like)

    def descend(self, directions: list[Tensor], rate: Tensor) -> None:
        steps = self._orthogonalised(self.joined(directions)).mul_(rate * self._scales)
        torch._foreach_sub_(self.weights, self.parted(steps))

    def _orthogonalised(self, x: Tensor) -> Tensor:
        """Matrices with the singular vectors of x, and singular values near 1."""
        x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp(min=1e-12)
        is_wide = x.shape[1] <= x.shape[2]
        for _ in range(_ITERATIONS):
            gram = x @ x.mT if is_wide else x.mT @ x
            factor = self._first_term.add(gram, alpha=_THIRD).baddbmm_(gram, gram, alpha=_FIFTH)
            x = factor @ x if is_wide else x @ factor
        return x

    def joined(self, matrices: list[Tensor]) -> Tensor:
        return torch.stack(matrices)

    def parted(self, batch: Tensor) -> list[Tensor]:
        return list(batch.unbind())


class _PaddedBatch(_Batch):
    """Matrices of any shapes. Tall ones are transposed, and all are padded with zeros, which
    change no singular value or vector."""

    def __init__(self, weights: list[Tensor]) -> None:
        super().__init__(weights)
        rows, columns = (max(side(w.shape) for w in weights) for side in (min, max))
        self._padded = weights[0].new_zeros(len(weights), rows, columns)
        slots = torch.arange(self._padded.numel(), device=weights[0].device).view_as(self._padded)
        places = [
            (slot if height <= width else slot.T)[:height, :width].flatten()
            for slot, (height, width) in zip(slots, (w.shape for w in weights))
        ]
        self._places = torch.cat(places)  # of every element, within `_padded`

    def joined(self, matrices: list[Tensor]) -> Tensor:
        self._padded.view(-1).index_copy_(0, self._places, torch.cat([*map(torch.ravel, matrices)]))
        return self._padded

    def parted(self, batch: Tensor) -> list[Tensor]:
        parts = batch.take(self._places).split([w.numel() for w in self.weights])
        return [part.view_as(w) for part, w in zip(parts, self.weights)]


class Muon:
    """Updates `weights` and their `means` in place, all matrices of a like shape together."""

    def __init__(self, weights: list[Tensor], means: list[Tensor], weight_decay: float) -> None:
        self.weights, self.means, self.weight_decay = weights, means, weight_decay
        alike: dict[Hashable, list[int]] = defaultdict(list)
        for index, w in enumerate(weights):
            alike[math.ceil(min(w.shape) / _TILE) if pads(w) else w.shape].append(index)
        self._batches = []
        for group in alike.values():
            kind = _Batch if len({weights[k].shape for k in group}) == 1 else _PaddedBatch
            self._batches.append((group, kind([weights[k] for k in group])))

    def step(self, gradients: list[Tensor], rate: Tensor, skip: Tensor | None) -> None:
        """This overwrites `gradients`. If `skip` is true, nothing else changes."""
        if skip is not None:
            gradients = [torch.where(skip, *both) for both in zip(self.means, gradients)]
            rate = rate.masked_fill(skip, 0.0)
        torch._foreach_lerp_(self.means, gradients, 1 - _MOMENTUM)
        torch._foreach_lerp_(gradients, self.means, _MOMENTUM)  # Nesterov's look ahead
        torch._foreach_mul_(self.weights, 1 - rate * self.weight_decay)
        for group, batch in self._batches:
            batch.descend([gradients[index] for index in group], rate)
