"""The span loss, forward and backward, and span decoding."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

import iterqa_fast as iq

from .harness import DEVICE, ON_GPU, OURS, Case, Harness, Work, backend_of, cases, differentiated
from .workloads import Size, mask_of, random_rows, sweep

MAX_LEN = 15
SERVING = OURS[-1:]  # the span ops have one kernel for each device


def random_logits(size: Size) -> tuple[list[Tensor], Tensor]:
    lengths, _ = size.lengths()
    logits = [random_rows(lengths, 1, DEVICE, size.dtype)[..., 0] for _ in range(2)]
    return logits, mask_of(lengths.to(DEVICE), int(lengths.max()))


def span_loss(contender: str, size: Size) -> Case:
    logits, mask = random_logits(size)
    gold = mask.sum(1) // 2

    def forward() -> list[Tensor]:
        if contender != "eager":
            return [iq.ops.span_loss(*logits, gold, gold, mask)]
        start, end = (cross_entropy(x.masked_fill(~mask, -torch.inf).float(), gold) for x in logits)
        return [start + end]

    seed = torch.ones((), device=DEVICE)
    case = differentiated(forward, [x.requires_grad_() for x in logits], [seed])
    return case._replace(backend=backend_of(contender))


def best_spans(contender: str, size: Size) -> Case:
    logits, mask = random_logits(size)

    def run() -> tuple[Tensor, ...]:
        if contender != "eager":
            return iq.ops.best_spans(*logits, mask, MAX_LEN)
        start, end = (x.float().masked_fill(~mask, -torch.inf) for x in logits)
        ends = pad(end, (0, MAX_LEN - 1), value=-torch.inf).unfold(1, MAX_LEN, 1)
        scores, places = (start[..., None] + ends).flatten(1).max(1, keepdim=True)
        return places // MAX_LEN, places // MAX_LEN + places % MAX_LEN, scores

    return Case(run, run, backend=backend_of(contender))


def span_cases(depth: str) -> list[Any]:
    return cases(sweep(Size(inputs=0, hidden=0), depth, ON_GPU), lambda size: [*SERVING, "eager"])


@pytest.mark.sweep(of=span_cases)
def test_loss(benchmark: Any, measure: Harness, size: Size, contender: str, graphed: bool) -> None:
    measure(benchmark, Work("span loss", span_loss, "eager", SERVING), size, contender, graphed)


@pytest.mark.sweep(of=span_cases)
def test_best(benchmark: Any, measure: Harness, size: Size, contender: str, graphed: bool) -> None:
    measure(benchmark, Work("best spans", best_spans, "eager", SERVING), size, contender, graphed)
