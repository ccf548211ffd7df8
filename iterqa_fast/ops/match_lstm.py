"""Match-LSTM in both directions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels.contract import Layout, MatchLstmCall, MatchLstmInputs, MatchLstmSpec

from ..reference import match_lstm as reference
from ._dispatch import backends, context, gate, probes
from ._dispatch.checks import Integers, cast, check_tensor, compute_dtype, kernel_operands
from ._dispatch.op import Op, Signature
from .layout import Padder, padded

# Every kernel takes questions this long, so a compiled graph need not know their exact length.
_SHORT_QUESTION = 128


def _signature(backend: str, spec: MatchLstmSpec, inputs: MatchLstmInputs, save: bool) -> Signature:
    (rows, width), q_rows, dtype = inputs.p.shape, inputs.q.shape[0], inputs.p.dtype
    hidden = inputs.w_h.shape[1]
    tokens, gates = rows if spec.p_layout.tokens < 0 else spec.p_layout.tokens, 10 * hidden
    shapes = ((gates, width), (gates, width), (gates, hidden), (gates,), (2, hidden))
    weights = [(shape, w.dtype) for shape, w in zip(shapes, inputs[2:])]
    saved: list[gate.TensorType] = [
        ((tokens, gates), dtype),
        ((tokens, 2 * hidden), torch.float32),
        ((rows, 2 * spec.q_layout.steps), torch.float32),
        ((q_rows, gates), dtype),
    ]
    if backend == "triton":  # it saves what its programs do, in float32
        each = backends.kernel(backend, "match_lstm").saved_width(hidden, spec.q_layout.steps)
        programs, v = ((rows, 2 * each), torch.float32), ((q_rows, gates), torch.float32)
        saved = [programs, None, saved[2], v]
    return Signature(
        [((rows, width), dtype), ((q_rows, width), dtype), *weights],
        [((rows, 2 * hidden), dtype)],
        saved if save else [None] * 4,
    )


def _reference(
    spec: MatchLstmSpec, inputs: MatchLstmInputs, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """y, and the padded weights."""
    p_side, q_side = Padder(spec.p_layout, inputs.p), Padder(spec.q_layout, inputs.q)
    p, q, *weights = cast(dtype, p_side.pad(inputs.p), q_side.pad(inputs.q), *inputs[2:])
    y, alpha = reference.match_lstm(p, q, p_side.lengths, q_side.lengths, weights)
    return p_side.unpad(y.to(dtype)), alpha.detach().to(dtype)


def _probe(batch: probes.Batch) -> probes.Problem:
    def function(p: Tensor, q: Tensor, *weights: Tensor) -> list[Tensor]:
        return [match_lstm(p, q, batch.p_lengths, batch.q_lengths, weights)]

    (size, m, n), width, hidden = batch.sizes, probes.WIDTH, probes.HIDDEN
    texts, rows = batch.random(0.5, (size, m, width), (size, n, width)), 10 * hidden
    weights = batch.random(0.1, (rows, width), (rows, width), (rows, hidden), (rows,), (2, hidden))
    return probes.Problem(function, texts + weights, (hidden, _SHORT_QUESTION))


_op = Op("match_lstm", MatchLstmCall, _signature, gate.admit_texts, _probe, _reference)


def _check(p: Tensor, weights: Sequence[Tensor]) -> int:
    """Returns the hidden size."""
    if len(weights) != 5:
        raise ValueError(f"weights must be (w_p, w_q, w_h, bias, w_score); got {len(weights)}")
    w_p, w_q, w_h, bias, w_score = weights
    check_tensor("w_score", w_score, [2, "H"], p)
    hidden = w_score.shape[1]
    if hidden == 0:
        raise ValueError("the hidden size must be at least 1; got w_score with no columns")
    check_tensor("w_p", w_p, [10 * hidden, "I"], p)
    if p.shape[1] != w_p.shape[1]:
        raise ValueError(f"p must have input_size = {w_p.shape[1]} features; got {p.shape[1]}")
    check_tensor("w_q", w_q, w_p.shape, p)
    check_tensor("w_h", w_h, [10 * hidden, hidden], p)
    check_tensor("bias", bias, [10 * hidden], p)
    return hidden


def match_lstm_rows(
    p: Tensor,
    q: Tensor,
    p_layout: Layout,
    q_layout: Layout,
    weights: Sequence[Tensor],
    *,
    return_weights: bool = False,
) -> tuple[Tensor, Any]:
    """p [Rp, I], q [Rq, I] -> y [Rp, 2H] and, on request, the padded weights [B, M, 2, N]."""
    hidden = _check(p, weights)
    dtype = compute_dtype(p)
    question = _SHORT_QUESTION if q_layout.steps <= _SHORT_QUESTION else q_layout.steps
    tensors = (p, q, *weights, p_layout.lengths, q_layout.lengths)
    backend = backends.choose("match_lstm", p.device, dtype, hidden, question, tensors=tensors)
    spec = MatchLstmSpec(p_layout, q_layout)

    if backend == "reference":
        context.record("match_lstm", backend)
        y, alpha = _reference(spec, MatchLstmInputs(p, q, *weights), dtype)
        return y, alpha if return_weights else None

    operands = kernel_operands(backend, dtype, (p, q), weights)
    y, _, _, alpha, _ = _op(backend, spec, operands, save=return_weights)
    if not return_weights:
        return y.to(dtype), None
    alpha = Padder(p_layout, p).pad(alpha).unflatten(2, (2, q_layout.steps))
    return y.to(dtype), torch.where(Padder(q_layout, q).mask[:, None, None], alpha, 0).to(dtype)


def match_lstm(
    p: Tensor,
    q: Tensor,
    p_lengths: Integers,
    q_lengths: Integers,
    weights: Sequence[Tensor],
    *,
    return_weights: bool = False,
) -> Any:
    """A bidirectional LSTM over p that attends to q at every step, as `iq.nn.MatchLSTM` states.

    Args:
        p, q: [B, M, I] and [B, N, I].
        p_lengths, q_lengths: [B].
        weights: w_p and w_q [2 * 5H, I], w_h [2 * 5H, H], bias [2 * 5H] and w_score [2, H];
            the forward direction's rows come first, and gates are ordered i, f, g, o.
        return_weights: whether to return alpha [B, M, 2, N] too. It has no gradient.

    Returns:
        y [B, M, 2H], zero at padding; or y and alpha.
    """
    check_tensor("p", p, ["B", "M", "I"])
    batch, steps, inputs = p.shape
    check_tensor("q", q, [batch, "N", inputs], p)
    for name, lengths in (("p_lengths", p_lengths), ("q_lengths", q_lengths)):
        if lengths is None:
            raise TypeError(f"{name} must be {batch} integers; got None")
    layouts = padded("p_lengths", p_lengths, p), padded("q_lengths", q_lengths, q)
    y, alpha = match_lstm_rows(
        p.flatten(0, 1), q.flatten(0, 1), *layouts, weights, return_weights=return_weights
    )
    y = y.view(batch, steps, y.shape[1])
    return (y, alpha) if return_weights else y
