"""Plain operators for the functions that torch runs as one kernel, at least on a GPU.

A recording takes these on every device, so a cell gives the same program everywhere.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from ...reference import recurrence


def _projections(
    x: Tensor, h: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None
) -> tuple[Tensor, Tensor]:
    return functional.linear(x, w_ih, b_ih), functional.linear(h, w_hh, b_hh)


def _lstm_cell(input: Tensor, hx: Sequence[Tensor], *weights: Any, **named: Any) -> Any:
    h, c = hx
    return recurrence.lstm_cell(*_projections(input, h, *weights, **named), (h, c))


def _gru_cell(input: Tensor, hx: Tensor, *weights: Any, **named: Any) -> Tensor:
    return recurrence.gru_cell(*_projections(input, hx, *weights, **named), (hx,))[0]


def _rms_norm(
    input: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None
) -> Tensor:
    x = input.to(torch.promote_types(input.dtype, torch.float32))
    square = (x * x).mean(list(range(-len(normalized_shape), 0)), keepdim=True)
    x = x * (square + (torch.finfo(x.dtype).eps if eps is None else eps)).rsqrt()
    return (x if weight is None else x * weight).to(input.dtype)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if inplace or not (training and 0 < p < 1):
        return functional.dropout(input, p, training, inplace)
    return input * torch.empty_like(input).bernoulli_(1 - p).div_(1 - p)


def _attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *rest: Any, **named: Any
) -> Tensor:
    scale = named.get("scale")
    if any(rest) or any(map(named.get, ["dropout_p", "is_causal", "enable_gqa"])):
        return functional.scaled_dot_product_attention(query, key, value, attn_mask, *rest, **named)
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale)
    if attn_mask is not None:
        is_bool = attn_mask.dtype == torch.bool
        scores = torch.where(attn_mask, scores, -torch.inf) if is_bool else scores + attn_mask
    is_empty = scores.amax(-1, keepdim=True) == -torch.inf
    weights = scores.masked_fill(is_empty, 0).softmax(-1).masked_fill(is_empty, 0)
    return weights.to(value.dtype) @ value


SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    torch.rms_norm: _rms_norm,
    functional.rms_norm: _rms_norm,
    functional.dropout: _dropout,
    functional.scaled_dot_product_attention: _attention,
}
