"""What `iq.accelerate` alone gains on code that was written for `torch.nn.LSTM` or `GRU`."""

from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import iterqa_fast as iq
from examples.accelerate_bidaf import PAD, VOCABULARY, Batch, train_step

from .harness import DEVICE, Call, Measure, Work, cases, differentiated, random_input
from .readers import READERS
from .workloads import READER, Size, mask_of

WITH_DROPOUT = "dropout=True"

LAYER = Size(batch=16, inputs=200, hidden=100)
EXTREMES = [LAYER.but(batch=1, length=1), Size(batch=2, length=11, inputs=400, hidden=1150)]
"""A decoder's single step, and a layer so wide that `auto` leaves it to torch."""
OTHER_LAYERS = [
    *(LAYER.but(inputs=2 * hidden, hidden=hidden) for hidden in (50, 80, 128, 150, 200, 300)),
    LAYER.but(batch=4, length=1000),
    LAYER.but(batch=32, length=11),
    LAYER.but(batch=32, length=1),
]


def random_words(lengths: Tensor) -> Tensor:
    real = mask_of(lengths, int(lengths.max()))
    return torch.randint(1, VOCABULARY, real.shape).masked_fill(~real, PAD)


def reader_step(contender: str, size: Size) -> list[Call]:
    """Contenders are compared without dropout, since their masks may differ."""
    model = READERS[size.kind]().to(DEVICE)
    if contender != "stock":
        iq.accelerate(model, dropout=contender == WITH_DROPOUT)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-4)

    def results(batch: Batch) -> list[Tensor]:
        with torch.no_grad():
            logits = model.eval()(batch.passages, batch.questions)
        model.train()
        return [x[batch.passages != PAD] for x in logits]

    def call(passages: Tensor, questions: Tensor) -> Call:
        parts = (random_words(passages), random_words(questions), passages // 3, passages // 2)
        batch = Batch(*(part.to(DEVICE) for part in parts))
        return Call(partial(train_step, model, optimizer, batch), partial(results, batch))

    return [call(*lengths) for lengths in size.batches()]


def layer(contender: str, size: Size) -> list[Call]:
    """A dense layer reads its padding, so neither the input nor the gradient is zero there."""
    lstm = torch.nn.LSTM(size.inputs, size.hidden, batch_first=True, bidirectional=True).to(DEVICE)
    if contender != "stock":
        iq.accelerate(lstm)

    def call(lengths: Tensor) -> Call:
        x, seed = (random_input(lengths, n, size) for n in (size.inputs, 2 * size.hidden))
        if size.kind == "dense":
            leaves = [x.requires_grad_(), *lstm.parameters()]
            return differentiated(lambda: [lstm(x)[0]], leaves, [seed])
        x, seed = (pack_padded_sequence(part, lengths, True, False) for part in (x, seed))
        leaves = [x.data.requires_grad_(), *lstm.parameters()]
        return differentiated(lambda: [lstm(x)[0].data], leaves, [seed.data])

    return [call(passages) for passages, _ in size.batches()]


def reader_cases(depth: str) -> list[Any]:
    sizes = [READER.but(kind=name) for name in READERS]
    return cases(sizes, lambda size: ["ours", WITH_DROPOUT, "stock"], graphs=False)


def layer_cases(depth: str) -> list[Any]:
    both_ways = [LAYER, *OTHER_LAYERS, *EXTREMES] if depth == "full" else [LAYER]
    sizes = [size.but(kind=kind) for kind in ("packed", "dense") for size in both_ways]
    sizes += [size.but(kind="dense") for size in EXTREMES if depth == "default"]
    return cases(sizes, lambda size: ["ours", "stock"], graphs=False)


@pytest.mark.sweep(of=reader_cases)
def test_reader(measure: Measure, size: Size, contender: str) -> None:
    form, cell = size.kind.split("-")
    name = f"{form} {cell.upper()} reader"
    measure(Work("accelerate", name, reader_step, "stock", ["ours", WITH_DROPOUT]), size, contender)


@pytest.mark.sweep(of=layer_cases)
def test_layer(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("accelerate", f"{size.kind} nn.LSTM", layer, "stock", ["ours"]), size, contender)
