"""The span loss, forward and backward, and span decoding."""

from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

import iterqa_fast as iq

from .harness import (
    BACKENDS,
    DEVICE,
    Call,
    Measure,
    Work,
    cases,
    differentiated,
    in_each_precision,
    random_input,
    real_tokens,
)
from .workloads import Size, sweep

MAX_LEN = 15
SERVING = BACKENDS[-1:]  # the span ops have one kernel for each device
LOGITS = Size(inputs=0, hidden=0)


def random_logits(lengths: Tensor, size: Size) -> list[Tensor]:
    return [random_input(lengths, 1, size)[..., 0] for _ in range(2)]


def eager_span_loss(
    start: Tensor, end: Tensor, gold_start: Tensor, gold_end: Tensor, mask: Tensor
) -> Tensor:
    start, end = (x.masked_fill(~mask, -torch.inf).float() for x in (start, end))
    return cross_entropy(start, gold_start) + cross_entropy(end, gold_end)


def eager_best_spans(start: Tensor, end: Tensor, mask: Tensor, max_len: int) -> tuple[Tensor, ...]:
    start, end = (x.float().masked_fill(~mask, -torch.inf) for x in (start, end))
    ends = pad(end, (0, max_len - 1), value=-torch.inf).unfold(1, max_len, 1)
    scores, places = (start[..., None] + ends).flatten(1).max(1, keepdim=True)
    return places // max_len, places // max_len + places % max_len, scores


def span_loss(contender: str, size: Size) -> list[Call]:
    function = eager_span_loss if contender == "eager" else iq.ops.span_loss

    def call(lengths: Tensor) -> Call:
        logits = [x.requires_grad_() for x in random_logits(lengths, size)]
        mask, gold = real_tokens(lengths), (lengths // 2).to(DEVICE)
        seed = torch.ones((), device=DEVICE)
        return differentiated(lambda: [function(*logits, gold, gold, mask)], logits, [seed])

    return [call(passages) for passages, _ in size.batches()]


def best_spans(contender: str, size: Size) -> list[Call]:
    function = eager_best_spans if contender == "eager" else iq.ops.best_spans

    def call(lengths: Tensor) -> Call:
        logits, mask = random_logits(lengths, size), real_tokens(lengths)

        def run() -> tuple[Tensor, ...]:
            return function(*logits, mask, MAX_LEN)

        return Call(run, run)

    return [call(passages) for passages, _ in size.batches()]


def span_cases(depth: str) -> list[Any]:
    sizes = [*in_each_precision(LOGITS), *sweep(LOGITS, depth)]
    sizes += [LOGITS.but(batch=8)] * (depth == "default")
    return cases(sizes, lambda size: [*SERVING, "eager"])


@pytest.mark.sweep(of=span_cases)
def test_loss(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("training", "span loss", span_loss, "eager", SERVING), size, contender)


@pytest.mark.sweep(of=span_cases)
def test_best(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("inference", "best spans", best_spans, "eager", SERVING), size, contender)
