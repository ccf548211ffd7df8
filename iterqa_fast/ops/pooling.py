"""Scores each row against one query for its sequence, and pools the rows by those scores.

It has no kernels of its own. Attention's compute it, with the query as a question of one token:
the row maxima are then the scores, and the question's context is the pooled rows.
"""

from typing import Any

from torch import Tensor

from .attention import attention_rows
from .layout import Layout, grid


def pool_rows(x: Tensor, layout: Layout, query: Tensor, pools: bool = True) -> tuple[Tensor, Any]:
    """x [R, D], query [B, D] -> the scores [R], and the rows weighted by their softmax [B, D]."""
    any_values = query[:, :1].detach()  # for the rows' own context, which nobody reads
    _, pooled, scores = attention_rows(
        x, query, layout, grid(layout.batch, 1), q_values=any_values, both=pools, row_max=True
    )
    return scores, pooled


def score_rows(x: Tensor, layout: Layout, query: Tensor) -> Tensor:
    """The scores alone: each row's dot product with its query, zero at padding."""
    return pool_rows(x, layout, query, pools=False)[0]
