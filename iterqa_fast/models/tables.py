"""Looks up rows of a trained table, with a gradient that has the same bits on every run.

On a GPU, torch sums the gradient of a small `nn.Embedding` with float atomics, whose order varies.
We take a matrix product instead, which also spares the dozen launches that sort the ids.
"""

from typing import Any

import torch
from torch import Tensor, nn

_SMALL = 2048  # rows; torch takes atomics below four for each multiprocessor


class _SummedByProduct(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(weight: Tensor, ids: Tensor, padding: int | None) -> Tensor:
        return nn.functional.embedding(ids, weight)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        weight, ids, ctx.padding = inputs
        ctx.rows = weight.shape[0]
        ctx.save_for_backward(ids)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        ids, d_rows = ctx.saved_tensors[0].reshape(-1, 1), grads[0].flatten(0, -2)
        one_hot = d_rows.new_zeros(ids.shape[0], ctx.rows).scatter_(1, ids, 1)
        d_weight = d_rows.new_empty(ctx.rows, d_rows.shape[1])
        d_weight.addmm_(one_hot.T, d_rows, beta=0)  # in place, which autocast leaves alone
        if ctx.padding is not None:
            d_weight[ctx.padding].zero_()
        return d_weight, None, None


def sums_with_atomics(table: nn.Embedding) -> bool:
    return not table.weight.is_cpu and table.num_embeddings <= _SMALL


def look_up(table: nn.Embedding, ids: Tensor) -> Tensor:
    """`table(ids)`, for int64 ids."""
    if torch.is_grad_enabled() and table.weight.requires_grad and sums_with_atomics(table):
        return _SummedByProduct.apply(table.weight, ids, table.padding_idx)
    return table(ids)
