"""Masks are True where a token is real. Padding may hold NaN, so it is replaced, not scaled."""

import torch
from torch import Tensor


def length_mask(lengths: Tensor, steps: int) -> Tensor:
    """[B] -> [B, steps]."""
    return torch.arange(steps, device=lengths.device) < lengths[:, None]


def zero_padding(x: Tensor, mask: Tensor) -> Tensor:
    """x [..., D] with zeros where mask [...] is False."""
    return torch.where(mask[..., None], x, 0)


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    """Softmax over the real entries; all zeros where there are none."""
    filler = torch.where(mask.any(dim, keepdim=True), -torch.inf, 0.0).to(scores.dtype)
    weights = torch.where(mask, scores, filler).softmax(dim)
    return torch.where(mask, weights, 0)
