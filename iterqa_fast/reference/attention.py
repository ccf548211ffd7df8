"""Masked attention between a passage and a question, in both directions."""

import torch
from torch import Tensor

from .masking import masked_softmax, zero_padding


def weights(
    p: Tensor,
    q: Tensor,
    p_mask: Tensor,
    q_mask: Tensor,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """p [B, M, D], q [B, N, D], masks and biases [B, M] and [B, N].

    Returns the softmax over N and the softmax over M, each [B, M, N], and the row maxima [B, M].
    """
    scores = scale * (zero_padding(p, p_mask) @ zero_padding(q, q_mask).transpose(1, 2))
    if p_bias is not None:
        scores = scores + p_bias[:, :, None]
    if q_bias is not None:
        scores = scores + q_bias[:, None, :]
    real = p_mask[:, :, None] & q_mask[:, None, :]
    row_max = torch.where(real, scores, -torch.inf).max(2).values if q.shape[1] else scores.sum(2)
    row_max = torch.where(real.any(2), row_max, 0)
    return masked_softmax(scores, real, 2), masked_softmax(scores, real, 1), row_max


def attention(
    p: Tensor,
    q: Tensor,
    p_mask: Tensor,
    q_mask: Tensor,
    p_values: Tensor | None = None,
    q_values: Tensor | None = None,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """Returns c_p [B, M, Dq], c_q [B, N, Dp] and the row maxima. Values default to the keys."""
    over_q, over_p, row_max = weights(p, q, p_mask, q_mask, p_bias, q_bias, scale)
    c_p = over_q.to(q.dtype) @ zero_padding(q if q_values is None else q_values, q_mask)
    over_p = over_p.to(p.dtype).transpose(1, 2)  # torch's tracing ONNX exporter lacks mT
    c_q = over_p @ zero_padding(p if p_values is None else p_values, p_mask)
    return c_p, c_q, row_max
