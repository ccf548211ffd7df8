"""Scores each row against one query for its sequence, and pools the rows by those scores.

It has no kernels of its own. Attention's compute it, with the query as a question of one token:
the row maxima are then the scores, and the question's context is the pooled rows.
"""

from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout

from ..reference import pooling as reference
from ._dispatch import backends
from ._dispatch.checks import cast, compute_dtype
from .attention import attention_rows
from .layout import Padder, grid


def _pooling(x: Tensor, layout: Layout, query: Tensor, *, pools: bool) -> tuple[Tensor, Any]:
    dtype = compute_dtype(x)
    if backends.choose("attention", x.device, dtype, x.shape[1], tensors=(x, query)) == "reference":
        padder = Padder(layout, x)
        padded, query = cast(dtype, padder.pad(x), query)
        scores, pooled = reference.pooling(padded, padder.mask, query)
        return padder.unpad(scores)[:, 0].to(torch.promote_types(dtype, torch.float32)), pooled
    any_values = query[:, :1].detach()  # for the rows' own context, which nobody reads
    _, pooled, scores = attention_rows(
        x, query, layout, grid(layout.batch, 1), q_values=any_values, both=pools, row_max=True
    )
    return scores, pooled


def score_rows(x: Tensor, layout: Layout, query: Tensor) -> Tensor:
    """x [R, D], query [B, D] -> each row's dot product with its query [R], zero at padding."""
    return _pooling(x, layout, query, pools=False)[0]


def pool_rows(x: Tensor, layout: Layout, query: Tensor) -> tuple[Tensor, Tensor]:
    """The same scores, and each sequence's rows weighted by their softmax [B, D]."""
    return _pooling(x, layout, query, pools=True)
