"""The loss on an answer span, and the search for the best ones."""

from functools import partial

import torch
from torch import Tensor

from iterqa_kernels.contract import (
    IGNORED,
    BestSpansCall,
    BestSpansSpec,
    SpanLogits,
    SpanLossCall,
    SpanLossSpec,
)

from ..reference import spans as reference
from ._dispatch import backends, context, gate, probes
from ._dispatch.checks import (
    Integers,
    as_array,
    as_integers,
    as_mask,
    cast,
    check_positive,
    check_tensor,
    kernel_operands,
    moved,
    readable,
)
from ._dispatch.op import Op, Signature


def _loss_signature(backend: str, spec: SpanLossSpec, logits: SpanLogits, save: bool) -> Signature:
    batch, steps = logits.start.shape
    inputs = [((batch, steps), logits.start.dtype)] * 2
    return Signature(inputs, [((1,), torch.float32)], [((batch, 6), torch.float32)])


def _search_signature(
    backend: str, spec: BestSpansSpec, logits: SpanLogits, save: bool
) -> Signature:
    batch, steps = logits.start.shape
    outputs = [((batch, spec.top_k), dtype) for dtype in (torch.int64, torch.int64, torch.float32)]
    return Signature([((batch, steps), logits.start.dtype)] * 2, outputs)


def _admit_mask(mask: Tensor | None, logits: SpanLogits) -> None:
    if mask is not None:
        gate.admit(["mask"], [mask], [(logits.start.shape, torch.bool)], logits.start.device)


def _admit_loss(spec: SpanLossSpec, logits: SpanLogits) -> None:
    gold = (logits.start.shape[:1], torch.int64)
    gate.admit(spec._fields[:2], spec[:2], [gold, gold], logits.start.device)
    _admit_mask(spec.mask, logits)


def _admit_search(spec: BestSpansSpec, logits: SpanLogits) -> None:
    if spec.top_k < 1 or not 1 <= spec.max_len <= max(logits.start.shape[1], 1):
        raise ValueError(f"got top_k = {spec.top_k} and max_len = {spec.max_len}")
    _admit_mask(spec.mask, logits)


def _reference_loss(spec: SpanLossSpec, logits: SpanLogits) -> list[Tensor]:
    return [reference.span_loss(*logits, spec.starts, spec.ends, _full(spec.mask, logits))[None]]


def _loss_probe(batch: probes.Batch) -> probes.Problem:
    rest = (batch.p_lengths // 2, batch.p_lengths - 1, batch.p_mask)
    logits = batch.random(3.0, batch.sizes[:2], batch.sizes[:2])
    return probes.Problem(lambda start, end: [span_loss(start, end, *rest)], logits)


def _search_probe(batch: probes.Batch) -> probes.Problem:
    logits = batch.random(3.0, batch.sizes[:2], batch.sizes[:2])
    return probes.Problem(partial(best_spans, mask=batch.p_mask, top_k=3), logits)


_loss = Op("span_loss", SpanLossCall, _loss_signature, _admit_loss, _loss_probe, _reference_loss)
_search = Op("best_spans", BestSpansCall, _search_signature, _admit_search, _search_probe)


def _checked_mask(start_logits: Tensor, end_logits: Tensor, mask: Tensor | None) -> Tensor | None:
    check_tensor("start_logits", start_logits, ["B", "M"])
    check_tensor("end_logits", end_logits, start_logits.shape, start_logits)
    return as_mask("mask", mask, start_logits)


def _choose(op: str, start: Tensor, end: Tensor, mask: Tensor | None) -> tuple[str, SpanLogits]:
    """The back end, and the logits as it takes them."""
    dtype = torch.promote_types(start.dtype, end.dtype)
    backend = backends.choose(op, start.device, dtype, tensors=(start, end, mask))
    if backend == "reference":
        return backend, SpanLogits(*cast(dtype, start, end))
    return backend, SpanLogits(*kernel_operands(backend, dtype, (start, end)))


def _full(mask: Tensor | None, logits: SpanLogits) -> Tensor:
    return torch.ones_like(logits.start, dtype=torch.bool) if mask is None else mask


def _check_gold(starts: Tensor, ends: Tensor, steps: int, mask: Tensor | None) -> None:
    """An example that is ignored, or all padding, may name any position."""
    real = as_array(mask) if mask is not None and readable(mask) else None
    is_real = (lambda _: True) if real is None else real.data.__getitem__  # quicker than numpy's
    firsts = starts.tolist()
    for name, gold in (("starts", firsts), ("ends", ends.tolist())):
        for b, position in enumerate(gold):
            if (0 <= position < steps and is_real((b, position))) or firsts[b] == IGNORED:
                continue
            if real is None or real[b].any():
                cause = ", which the mask marks as padding" if 0 <= position < steps else ""
                raise ValueError(
                    f"{name} must be real positions below {steps}; got {name}[{b}] = {position}"
                    f"{cause}. A start of {IGNORED} leaves an example out"
                )


def span_loss(
    start_logits: Tensor,
    end_logits: Tensor,
    starts: Integers,
    ends: Integers,
    mask: Tensor | None = None,
) -> Tensor:
    """The batch mean of the start's plus the end's cross-entropy, in at least float32.

    Logits and mask are [B, M]; starts and ends are [B]. An example whose start is -100, or which
    is all padding, is left out of the mean. Any other gold position outside the mask raises on
    the host, and leaves its example out on a GPU.
    """
    mask = _checked_mask(start_logits, end_logits, mask)
    batch, steps = start_logits.shape
    starts, ends = as_integers("starts", starts, batch), as_integers("ends", ends, batch)
    if readable(starts) and readable(ends) and steps:
        _check_gold(starts, ends, steps, mask)
    starts, ends = moved(starts, start_logits.device), moved(ends, start_logits.device)
    backend, logits = _choose("span_loss", start_logits, end_logits, mask)
    if backend == "reference":
        context.record("span_loss", backend)
        return reference.span_loss(*logits, starts, ends, _full(mask, logits))
    return _loss(backend, SpanLossSpec(starts, ends, mask), logits)[0].view(())


def best_spans(
    start_logits: Tensor,
    end_logits: Tensor,
    mask: Tensor | None = None,
    max_len: int = 15,
    top_k: int = 1,
) -> tuple[Tensor, Tensor, Tensor]:
    """The spans of at most `max_len` tokens with the highest start logit plus end logit.

    Returns starts, inclusive ends and scores, each [B, top_k], best first and without gradients.
    Ties go to the earlier start, then the earlier end. Where an example has fewer than `top_k`
    spans, the rest are -1, -1 and -inf.
    """
    check_positive(max_len=max_len, top_k=top_k)
    mask = _checked_mask(start_logits, end_logits, mask)
    max_len, top_k = min(int(max_len), max(start_logits.shape[1], 1)), int(top_k)
    backend, logits = _choose("best_spans", start_logits.detach(), end_logits.detach(), mask)
    if backend == "reference":
        context.record("best_spans", backend)
        return reference.best_spans(*logits, _full(mask, logits), max_len, top_k)
    return tuple(_search(backend, BestSpansSpec(mask, max_len, top_k), logits))
