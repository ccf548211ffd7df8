"""A whole training step of each model: forward, loss, backward, clipping and Adam."""

from functools import cache, partial
from typing import Any, NamedTuple

import pytest
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import iterqa_fast as iq
from iterqa_fast.data import spell
from iterqa_fast.training.optimizer import Optimizer
from iterqa_fast.training.presets import preset

from .harness import DEVICE, ON_GPU, Call, Measure, Work, cases, in_each_precision
from .stock_models import StockModel
from .test_recurrence import PEERS
from .workloads import ITERATIVE, Size, sweep

VOCABULARY = 20_000


class Batch(NamedTuple):
    inputs: list[Tensor]  # the model's arguments
    gold: Tensor
    capacity: tuple[int, ...] | None  # on a GPU, training fixes the numbers of rows


@cache
def spellings() -> Tensor:
    """Each word is spelt as its number. Random words seldom repeat, so few share their encoding."""
    text = "".join(f"{word:<5}" for word in range(VOCABULARY))
    starts = [5 * word for word in range(VOCABULARY)]
    ends = [start + len(str(word)) for word, start in enumerate(starts)]
    return torch.from_numpy(spell(text, starts, ends))


def random_batch(lengths: tuple[Tensor, Tensor], spelt: bool) -> Batch:
    ids = [torch.randint(VOCABULARY, (len(part), int(part.max()))) for part in lengths]
    inputs = [ids[0], lengths[0], ids[1], lengths[1], *(spellings()[x] for x in ids if spelt)]
    capacity = tuple(int(part.sum()) for part in lengths) if ON_GPU else None
    return Batch([x.to(DEVICE) for x in inputs], (lengths[0] // 2).to(DEVICE), capacity)


def step(contender: str, size: Size) -> list[Call]:
    """All contenders share the optimiser. In 16 bits the step runs under autocast."""
    vectors = 0.4 * torch.randn(VOCABULARY, size.inputs)
    model = iq.models.build(size.kind, vectors, hidden_size=size.hidden).to(DEVICE)
    batches = [random_batch(lengths, model.config.reads_spellings) for lengths in size.batches()]
    if contender in PEERS:
        model = StockModel(model, PEERS[contender])
    optimizer = Optimizer(model, preset(size.kind))
    optimizer.rate.fill_(1e-4)

    def loss(batch: Batch) -> Tensor:
        mixed = size.dtype != torch.float32
        with torch.autocast(DEVICE.type, size.dtype if mixed else None, mixed, cache_enabled=False):
            if contender in PEERS:
                start, end = model(*batch.inputs)
                return cross_entropy(start, batch.gold) + cross_entropy(end, batch.gold)
            logits = model(*batch.inputs, capacity=batch.capacity)
            return iq.ops.span_loss(*logits, batch.gold, batch.gold)

    def run(batch: Batch) -> None:
        optimizer.minimize(loss(batch))

    def results(batch: Batch) -> list[Tensor]:
        model.eval()
        torch.backends.cudnn.enabled = False  # it has no backward pass in eval mode
        try:
            value = loss(batch)
        finally:
            torch.backends.cudnn.enabled = True
        gradients = torch.autograd.grad(value, optimizer.parameters)
        model.train()
        return [value, torch.cat([gradient.flatten() for gradient in gradients])]

    return [Call(partial(run, batch), partial(results, batch)) for batch in batches]


def step_cases(depth: str) -> list[Any]:
    """Each model at its preset's sizes. On a CPU, "quick" has time for `iterative` alone."""

    def contenders(size: Size) -> list[str]:
        standard = size.but(precision="float32", graphed=False) == ITERATIVE
        return ["ours", "two calls", *["packed"] * standard]

    sizes = []
    for name in iq.models.NAMES if ON_GPU or depth != "quick" else [ITERATIVE.kind]:
        hidden = iq.models.build(name, torch.zeros(1, 1)).config.hidden_size
        base = Size(preset(name).batch_size, inputs=100, hidden=hidden, kind=name)
        sizes += [*in_each_precision(base), *sweep(base, depth, plotted=base == ITERATIVE)]
        if name == "iterative-max" and depth == "default":  # many small calls can lose
            sizes += [base.but(batch=1)]
        if depth == "full":
            sizes += [base.but(hidden=other) for other in (32, 128)]
    return cases(sizes, contenders)


@pytest.mark.sweep(of=step_cases)
def test_step(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("training", f"{size.kind} step", step, "two calls", ["ours"]), size, contender)
