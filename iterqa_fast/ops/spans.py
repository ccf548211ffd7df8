"""The loss on an answer span, and the search for the best ones."""

import torch
from torch import Tensor

from iterqa_kernels.contract import (
    IGNORED,
    BestSpansOutputs,
    BestSpansSpec,
    Nothing,
    SpanLogits,
    SpanLossOutputs,
    SpanLossSaved,
    SpanLossSpec,
)

from ..reference import spans as reference
from ._dispatch import backends, gate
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
from ._dispatch.fused import FusedOp
from ._dispatch.gate import Form
from ._dispatch.passes import Forms, Parts, Passes


def _logit_forms(logits: SpanLogits) -> list[Form]:
    batch, steps = logits.start.shape
    return [((batch, steps), logits.start.dtype)] * 2


def _loss_forms(backend: str, spec: SpanLossSpec, logits: SpanLogits, save: bool) -> Forms:
    stats = ((logits.start.shape[0], 6), torch.float32)
    return Forms(_logit_forms(logits), [((1,), torch.float32)], [stats])


def _search_forms(backend: str, spec: BestSpansSpec, logits: SpanLogits, save: bool) -> Forms:
    shape = (logits.start.shape[0], spec.top_k)
    dtypes = (torch.int64, torch.int64, torch.float32)
    return Forms(_logit_forms(logits), [(shape, dtype) for dtype in dtypes], [])


def _admit_mask(mask: Tensor | None, logits: SpanLogits) -> Tensor | None:
    form = (logits.start.shape, torch.bool)
    return None if mask is None else gate.admit_constant("mask", mask, form, logits.start.device)


def _admit_loss_spec(spec: SpanLossSpec, logits: SpanLogits) -> SpanLossSpec:
    form, device = (logits.start.shape[:1], torch.int64), logits.start.device
    starts = gate.admit_constant("starts", spec.starts, form, device)
    ends = gate.admit_constant("ends", spec.ends, form, device)
    return SpanLossSpec(starts, ends, _admit_mask(spec.mask, logits))


def _admit_search_spec(spec: BestSpansSpec, logits: SpanLogits) -> BestSpansSpec:
    check_positive(max_len=spec.max_len, top_k=spec.top_k)
    max_len = min(spec.max_len, max(logits.start.shape[1], 1))
    return BestSpansSpec(_admit_mask(spec.mask, logits), int(max_len), int(spec.top_k))


def _reference_loss(spec: SpanLossSpec, logits: SpanLogits) -> list[Tensor]:
    return [reference.span_loss(*logits, spec.starts, spec.ends, _full(spec.mask, logits))[None]]


_LOSS = Parts(SpanLossSpec, SpanLogits, SpanLossOutputs, SpanLossSaved)
_SEARCH = Parts(BestSpansSpec, SpanLogits, BestSpansOutputs, Nothing)
_fused_loss = FusedOp(Passes("span_loss", _LOSS, _loss_forms, _admit_loss_spec, _reference_loss))
_fused_search = FusedOp(Passes("best_spans", _SEARCH, _search_forms, _admit_search_spec, None))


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
                raise ValueError(
                    f"{name} must be real positions below {steps}; got {name}[{b}] = {position}. "
                    f"A start of {IGNORED} leaves an example out"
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
    if outputs := _fused_loss.shortcut((starts, ends, mask), (start_logits, end_logits)):
        return outputs[0].view(())

    backend, logits = _choose("span_loss", start_logits, end_logits, mask)
    if backend == "reference":
        backends.record("span_loss", backend)
        return reference.span_loss(*logits, starts, ends, _full(mask, logits))
    (loss,), _ = _fused_loss(backend, SpanLossSpec(starts, ends, mask), logits)
    return loss.view(())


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
    start, end = start_logits.detach(), end_logits.detach()
    spec = BestSpansSpec(mask, min(max_len, max(start.shape[1], 1)), top_k)
    if not (outputs := _fused_search.shortcut(spec, (start, end))):
        backend, logits = _choose("best_spans", start, end, mask)
        if backend == "reference":
            backends.record("best_spans", backend)
            return reference.best_spans(*logits, _full(mask, logits), spec.max_len, top_k)
        outputs, _ = _fused_search(backend, spec, logits)
    return outputs[0], outputs[1], outputs[2]
