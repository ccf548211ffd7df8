"""The loss on an answer span, and the search for the best ones. Logits and masks are [B, M]."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def _widened(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def span_loss(
    start_logits: Tensor, end_logits: Tensor, starts: Tensor, ends: Tensor, mask: Tensor
) -> Tensor:
    """The mean, over examples whose gold positions are real, of the two cross-entropies' sum."""
    positions = torch.arange(mask.shape[1], device=mask.device)
    is_start = mask & (positions == starts[:, None])
    is_end = mask & (positions == ends[:, None])
    counts = (is_start.any(1) & is_end.any(1))[:, None]

    def cross_entropy(logits: Tensor, is_gold: Tensor) -> Tensor:
        logits = torch.where(counts, torch.where(mask, _widened(logits), -torch.inf), 0)
        return -torch.where(is_gold & counts, logits.log_softmax(1), 0).sum()

    total = cross_entropy(start_logits, is_start) + cross_entropy(end_logits, is_end)
    return total / counts.sum().clamp(min=1)


def best_spans(
    start_logits: Tensor, end_logits: Tensor, mask: Tensor, max_len: int, top_k: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Starts, inclusive ends and scores, each [B, top_k]; -1, -1, -inf where spans run out."""
    start_logits = torch.where(mask, _widened(start_logits), -torch.inf)
    end_logits = torch.where(mask, _widened(end_logits), -torch.inf)
    reach = pad(end_logits, (0, max_len), value=-torch.inf).unfold(1, max_len, 1)[:, :-1]
    scores = (start_logits[:, :, None] + reach).flatten(1)  # [B, M * max_len]
    scores = pad(torch.where(scores.isnan(), -torch.inf, scores), (0, top_k), value=-torch.inf)
    scores, order = (x[:, :top_k] for x in scores.sort(dim=1, descending=True, stable=True))
    starts = order // max_len
    found = scores > -torch.inf
    return torch.where(found, starts, -1), torch.where(found, starts + order % max_len, -1), scores
