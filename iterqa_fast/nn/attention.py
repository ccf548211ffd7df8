"""Co-attention and BiDAF's attention, both on the fused attention primitive."""

from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn

from ..ops._dispatch.checks import check_finite, check_positive, check_probability, check_tensor
from ..ops.attention import (
    attention,
    attention_rows,
    attention_weights,
    padded_layouts,
    weights_of_rows,
)
from ..ops.layout import Layout, grid
from ..reference.masking import zero_padding

Variant = Literal["original", "context-product", "coattention"]


class CoAttention(nn.Module):
    """With S = p qᵀ: c_p = softmax_N(S) q and c_q = softmax_M(S)ᵀ p. It has no parameters.

    Args:
        scale: multiplies the scores.
        second_level: as in the Dynamic Coattention Network, c_p becomes softmax_N(S) [q; c_q].
    """

    def __init__(self, *, scale: float = 1.0, second_level: bool = False) -> None:
        super().__init__()
        check_finite(scale=scale)
        self.scale, self.second_level = float(scale), second_level

    def forward(
        self,
        p: Tensor,
        q: Tensor,
        p_mask: Tensor | None = None,
        q_mask: Tensor | None = None,
        *,
        return_weights: bool = False,
    ) -> tuple[Tensor, ...]:
        """p [B, M, D], q [B, N, D] -> c_p [B, M, D] (2D with the second level), c_q [B, N, D].

        With `return_weights`, softmax_N(S) and softmax_M(S) follow, each [B, M, N].
        """
        texts = (p, q, p_mask, q_mask)
        c_p, c_q, _ = attention(*texts, scale=self.scale)
        if self.second_level:
            second = attention(*texts, q_values=c_q, scale=self.scale, both=False)[0]
            c_p = torch.cat([c_p, second], -1)
        if return_weights:
            return c_p, c_q, *attention_weights(*texts, scale=self.scale)
        return c_p, c_q

    def extra_repr(self) -> str:
        return f"scale={self.scale}, second_level={self.second_level}"


class BiDAFAttention(nn.Module):
    """Bidirectional attention flow. With S_ij = weight · [p_i; q_j; p_i ∘ q_j], A = softmax_N(S) q:

    | variant         | second direction                 | output               |
    |-----------------|----------------------------------|----------------------|
    | original        | b = softmax_M(max_j S)ᵀ p        | [p; A; p ∘ A; p ∘ b] |
    | context-product | the same                         | [p; A; p ∘ A; A ∘ b] |
    | coattention     | b = softmax_N(S) softmax_M(S)ᵀ p | [p; A; p ∘ A; p ∘ b] |

    Args:
        dim: D, the width of p and q.
        dropout: applies to p and q inside S alone.
        bias: adds a scalar to S. It cancels in every softmax, and is there for checkpoints.
    """

    def __init__(
        self, dim: int, *, variant: Variant = "original", dropout: float = 0.0, bias: bool = False
    ) -> None:
        super().__init__()
        check_positive(dim=dim)
        check_probability(dropout=dropout)
        if variant not in get_args(Variant):
            raise ValueError(f"variant must be one of {get_args(Variant)}; got {variant!r}")
        self.dim, self.variant, self.dropout = dim, variant, dropout
        self.weight = nn.Parameter(torch.empty(3 * dim))
        self.bias = nn.Parameter(torch.empty(1)) if bias else None
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = (3 * self.dim) ** -0.5
        nn.init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            nn.init.zeros_(self.bias)

    def forward(
        self,
        p: Tensor,
        q: Tensor,
        p_mask: Tensor | None = None,
        q_mask: Tensor | None = None,
        *,
        return_weights: bool = False,
    ) -> Any:
        """p [B, M, D], q [B, N, D] -> [B, M, 4D]; on request also softmax_N(S) [B, M, N]."""
        check_tensor("p", p, ["B", "M", self.dim])
        check_tensor("weight", self.weight, [3 * self.dim], p)
        layouts = padded_layouts(p, q, p_mask, q_mask)
        p_rows, q_rows = (
            x.flatten(0, 1) if at.mask is None else zero_padding(x.flatten(0, 1), at.mask)
            for x, at in zip((p, q), layouts)
        )
        g, weights = self.on_rows(p_rows, q_rows, *layouts, return_weights)
        g = g.view(*p.shape[:2], 4 * self.dim)
        return (g, weights) if return_weights else g

    def on_rows(
        self, p: Tensor, q: Tensor, p_layout: Layout, q_layout: Layout, return_weights: bool
    ) -> tuple[Tensor, Any]:
        """Rows with zeros as padding -> [Rp, 4D], and weights or None. Internal."""
        p_keys, q_keys = (nn.functional.dropout(x, self.dropout, self.training) for x in (p, q))
        w_p, w_q, w_pq = self.weight.chunk(3)
        # S_ij = p_i · (w_pq ∘ q_j + w_p) + w_q · q_j, so nothing is computed over the passage.
        q_bias = q_keys @ w_q if self.bias is None else q_keys @ w_q + self.bias
        keys = (p_keys, torch.addcmul(w_p, q_keys, w_pq), p_layout, q_layout)

        if self.variant == "coattention":
            a, c_q, _ = attention_rows(*keys, p_values=p, q_values=q, q_bias=q_bias)
            b = attention_rows(*keys, q_values=c_q, q_bias=q_bias, both=False)[0]
        else:
            a, _, best = attention_rows(*keys, q_values=q, q_bias=q_bias, both=False, row_max=True)
            b = _pooled_everywhere(p, best, p_layout, _one_token_each(q_layout, q.device))
        g = torch.cat([p, a, p * a, (a if self.variant == "context-product" else p) * b], -1)
        return g, weights_of_rows(*keys, q_bias=q_bias)[0] if return_weights else None

    def extra_repr(self) -> str:
        return f"{self.dim}, variant={self.variant!r}, dropout={self.dropout}"


def _one_token_each(questions: Layout, device: torch.device) -> Layout:
    """One row for each example, which is real unless its question is empty."""
    batch = questions.batch
    if questions.mask is not None:
        return grid(batch, 1, mask=questions.mask.view(batch, questions.steps).any(1))
    if questions.lengths is not None:
        return grid(batch, 1, questions.lengths.clamp(max=1))
    empty = None if questions.steps else torch.zeros(batch, dtype=torch.int64, device=device)
    return grid(batch, 1, empty)


def _pooled_everywhere(p: Tensor, scores: Tensor, layout: Layout, single: Layout) -> Tensor:
    """softmax_M(scores)ᵀ p, at every real row of its example.

    Attending to one token for each example pools in one direction and copies in the other.
    """
    keys = (p.new_zeros(p.shape[0], 1), p.new_zeros(layout.batch, 1), layout, single)
    pooled = attention_rows(*keys, p_values=p, p_bias=scores)[1]
    return attention_rows(*keys, q_values=pooled, both=False)[0]
