"""One attention primitive, and co-attention and its one-direction form on top of it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import AttentionCall, AttentionInputs, AttentionSpec, Layout

from ..reference import attention as reference
from ._dispatch import backends, context, gate, probes
from ._dispatch.checks import (
    as_mask,
    cast,
    check_finite,
    check_tensor,
    compute_dtype,
    foldable,
    kernel_operands,
)
from ._dispatch.op import Op, Signature
from .layout import Padder, grid


def _signature(backend: str, spec: AttentionSpec, inputs: AttentionInputs, save: bool) -> Signature:
    p, q, p_values, q_values, p_bias, q_bias = inputs
    (*p_outer, width), q_outer, dtype = p.shape, q.shape[:-1], p.dtype
    p_rows, q_rows, joined = math.prod(p_outer), math.prod(q_outer), width if spec.join else 0
    p_width = width if p_values is None else p_values.shape[-1]
    q_width = width if q_values is None else q_values.shape[-1]
    return Signature(
        inputs=(
            ((*p_outer, width), dtype),
            ((*q_outer, width), dtype),
            None if p_values is None else ((*p_outer, p_width), dtype),
            None if q_values is None else ((*q_outer, q_width), dtype),
            None if p_bias is None else ((p_rows,), torch.float32),
            None if q_bias is None else ((q_rows,), torch.float32),
        ),
        outputs=(
            ((*p_outer, joined + q_width), dtype),
            ((*q_outer, joined + p_width), dtype) if spec.both else None,
            ((p_rows,), torch.float32) if spec.row_max else None,
        ),
        saved=(
            ((p_rows, 2), torch.float32) if save else None,
            ((q_rows, 2), torch.float32) if save and spec.both else None,
            ((p_rows,), torch.int32) if save and spec.row_max else None,
        ),
    )


def _padded(
    spec: AttentionSpec, inputs: AttentionInputs, dtype: torch.dtype
) -> tuple[Padder, Padder, list[Any]]:
    """The two sides' padders, and the inputs as the reference takes them."""
    sides = Padder(spec.p_layout, inputs.p), Padder(spec.q_layout, inputs.q)
    matrices = [x if x is None else side.pad(x) for side, x in zip(2 * sides, inputs[:4])]
    biases = [
        x if x is None else side.pad(x[:, None])[..., 0] for side, x in zip(sides, inputs[4:])
    ]
    return *sides, [*cast(dtype, *matrices), *biases]


def _reference(
    spec: AttentionSpec, inputs: AttentionInputs, dtype: torch.dtype = torch.float32
) -> tuple[Any, ...]:
    p_side, q_side, (p, q, *rest) = _padded(spec, inputs, dtype)
    p_values, q_values, p_bias, q_bias = rest
    c_p, c_q, row_max = reference.attention(
        p, q, p_side.mask, q_side.mask, p_values, q_values, p_bias, q_bias, spec.scale
    )
    if spec.join:
        c_p, c_q = torch.cat([p, c_p], -1), torch.cat([q, c_q], -1)
    row_max = row_max.to(torch.promote_types(dtype, torch.float32))
    return (
        p_side.unpad(c_p),
        q_side.unpad(c_q) if spec.both else None,
        p_side.unpad(row_max[..., None]).flatten() if spec.row_max else None,
    )


def _probe(batch: probes.Batch) -> probes.Problem:
    size, m, n = batch.sizes
    texts = batch.random(0.5, (size, m, probes.WIDTH), (size, n, probes.WIDTH))
    function = partial(coattention, p_mask=batch.p_mask, q_mask=batch.q_mask)
    return probes.Problem(function, texts, (probes.WIDTH,))


_admit = partial(gate.admit_texts, allowed="mask")
_op = Op(
    "attention", AttentionCall, _signature, _admit, _probe, _reference, backward_reads_outputs=True
)


def attention_rows(
    p: Tensor,
    q: Tensor,
    p_layout: Layout,
    q_layout: Layout,
    *,
    p_values: Tensor | None = None,
    q_values: Tensor | None = None,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
    both: bool = True,
    row_max: bool = False,
    join: bool = False,
) -> tuple[Tensor, Any, Any]:
    """`attention` on unchecked rows in any layout. `join` returns [p; c_p] and [q; c_q].

    A side's matrices are [R, ...], or for a grid [B, T, ...]. Biases and maxima are always [R].
    """
    spec = AttentionSpec(p_layout, q_layout, float(scale), bool(both), bool(row_max), join)
    inputs = AttentionInputs(p, q, p_values if both else None, q_values, p_bias, q_bias)
    matrices, dtype = inputs[:4], compute_dtype(p)
    width = max([x.shape[-1] for x in matrices if x is not None])
    tensors = (*inputs, p_layout.mask, q_layout.mask)
    backend = backends.choose("attention", p.device, dtype, width, tensors=tensors)
    if backend == "reference":
        context.record("attention", backend)
        return _reference(spec, inputs, dtype)
    operands = kernel_operands(backend, dtype, matrices, cast(torch.float32, p_bias, q_bias))
    c_p, c_q, maxima = _op(backend, spec, operands)[:3]
    c_p, c_q = cast(dtype, c_p, c_q)
    return c_p, c_q, maxima


def weights_of_rows(
    p: Tensor,
    q: Tensor,
    p_layout: Layout,
    q_layout: Layout,
    *,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """`attention_weights` on unchecked rows in any layout. The weights come back padded."""
    spec = AttentionSpec(p_layout, q_layout, scale, True, False, False)
    inputs = AttentionInputs(p, q, None, None, p_bias, q_bias)
    p_side, q_side, (p, q, _, _, p_bias, q_bias) = _padded(spec, inputs, compute_dtype(p))
    return reference.weights(p, q, p_side.mask, q_side.mask, p_bias, q_bias, scale)[:2]


def padded_layouts(
    p: Tensor, q: Tensor, p_mask: Tensor | None, q_mask: Tensor | None
) -> tuple[Layout, Layout]:
    """Check p [B, M, D], q [B, N, D] and their masks, and lay out their flattened rows."""
    check_tensor("p", p, ("B", "M", "D"))
    check_tensor("q", q, (p.shape[0], "N", p.shape[2]), p)
    p_mask, q_mask = as_mask("p_mask", p_mask, p), as_mask("q_mask", q_mask, q)
    return grid(*p.shape[:2], mask=p_mask), grid(*q.shape[:2], mask=q_mask)


def _scale(scale: float) -> float:
    if isinstance(scale, Tensor) and torch.jit.is_tracing():  # as `q.shape[2] ** -0.5` then is
        scale = float(scale)
    check_finite(scale=scale)
    return scale


def _bias(name: str, bias: Tensor | None, keys: Tensor) -> Tensor | None:
    if bias is None:
        return None
    is_float32 = getattr(bias, "dtype", None) == torch.float32
    like = keys.new_empty(0, dtype=torch.float32) if is_float32 else keys
    check_tensor(name, bias, keys.shape[:2], like)
    return bias.flatten()


def attention(
    p: Tensor,
    q: Tensor,
    p_mask: Tensor | None = None,
    q_mask: Tensor | None = None,
    *,
    p_values: Tensor | None = None,
    q_values: Tensor | None = None,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
    both: bool = True,
    row_max: bool = False,
) -> tuple[Tensor, Any, Any]:
    """Masked attention over the scores S = scale * p qᵀ + p_bias + q_biasᵀ.

    Args:
        p, q: the keys, [B, M, D] and [B, N, D].
        p_mask, q_mask: [B, M] and [B, N], non-zero where a token is real.
        p_values, q_values: [B, M, Dp] and [B, N, Dq]. The keys by default.
        p_bias, q_bias: [B, M] and [B, N], finite.
        both: whether to compute c_q.
        row_max: whether to compute each row's largest score.

    Returns:
        c_p = softmax_N(S) q_values [B, M, Dq]; c_q = softmax_M(S)ᵀ p_values [B, N, Dp] or None;
        the row maxima [B, M], in at least float32, or None. All are zero at padding.
    """
    scale = _scale(scale)
    p_layout, q_layout = padded_layouts(p, q, p_mask, q_mask)
    for name, values, keys in (("p", p_values, p), ("q", q_values, q)):
        if values is not None:
            check_tensor(f"{name}_values", values, (*keys.shape[:2], f"D{name}"), keys)
    c_p, c_q, maxima = attention_rows(
        foldable(p),
        foldable(q),
        p_layout,
        q_layout,
        p_values=None if p_values is None else foldable(p_values),
        q_values=None if q_values is None else foldable(q_values),
        p_bias=_bias("p_bias", p_bias, p),
        q_bias=_bias("q_bias", q_bias, q),
        scale=scale,
        both=both,
        row_max=row_max,
    )
    return c_p, c_q, maxima.view(p.shape[:2]) if row_max else None


def attention_weights(
    p: Tensor,
    q: Tensor,
    p_mask: Tensor | None = None,
    q_mask: Tensor | None = None,
    *,
    p_bias: Tensor | None = None,
    q_bias: Tensor | None = None,
    scale: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """The weights that `attention` never stores: softmax_N(S) and softmax_M(S), each [B, M, N].

    They are computed in plain PyTorch, and are differentiable.
    """
    scale = _scale(scale)
    p_layout, q_layout = padded_layouts(p, q, p_mask, q_mask)
    p_bias, q_bias = _bias("p_bias", p_bias, p), _bias("q_bias", q_bias, q)
    return weights_of_rows(p, q, p_layout, q_layout, p_bias=p_bias, q_bias=q_bias, scale=scale)


def coattention(
    p: Tensor, q: Tensor, p_mask: Tensor | None = None, q_mask: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """With S = p qᵀ: c_p = softmax_N(S) q [B, M, D] and c_q = softmax_M(S)ᵀ p [B, N, D]."""
    return attention(p, q, p_mask, q_mask)[:2]


def attend(
    p: Tensor, q: Tensor, p_mask: Tensor | None = None, q_mask: Tensor | None = None
) -> Tensor:
    """c_p = softmax_N(p qᵀ) q alone, [B, M, D]."""
    return attention(p, q, p_mask, q_mask, both=False)[0]
