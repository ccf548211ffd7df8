"""The bi-LSTM and bi-GRU layers, forward and backward."""

from typing import Any

import pytest
import torch
from torch import Tensor

import iterqa_fast as iq
from iterqa_fast.ops import cells
from iterqa_fast.ops._dispatch import backends, compat

from .harness import (
    BACKENDS,
    DEVICE,
    ON_GPU,
    Call,
    Measure,
    Work,
    cases,
    differentiated,
    in_each_precision,
    random_gradient,
    random_input,
)
from .peers import Packed, TwoCalls
from .workloads import GRU, LSTM, Size, sweep

PEERS = {"two calls": TwoCalls, "packed": Packed}
WIDE = [LSTM.but(inputs=256, hidden=hidden) for hidden in (256, 512)]
"""On a GPU their weights do not fit one multiprocessor, so other kernels serve them."""
AUTOCAST = LSTM.but(inputs=256, hidden=128)


def layer_of(contender: str, size: Size) -> torch.nn.Module:
    """Ours, or a peer with the same weights."""
    kind = {"lstm": iq.nn.BiLSTM, "gru": iq.nn.BiGRU}[size.kind]
    layer = kind(size.inputs, size.hidden).to(DEVICE, size.dtype)
    with torch.random.fork_rng():  # so that every contender draws the same inputs
        return PEERS[contender](layer) if contender in PEERS else layer


def lengths_for(contender: str, lengths: Tensor) -> Tensor:
    return lengths if contender == "packed" else lengths.to(DEVICE)


def training(contender: str, size: Size) -> list[Call]:
    layer = layer_of(contender, size)

    def call(lengths: Tensor) -> Call:
        x, given = random_input(lengths, size.inputs, size), lengths_for(contender, lengths)
        seed = random_gradient(lengths, 2 * size.hidden, size)
        leaves = [x.requires_grad_(), *layer.parameters()]
        return differentiated(lambda: [layer(x, given)], leaves, [seed])

    return [call(passages) for passages, _ in size.batches()]


def ours_for(size: Size) -> list[str]:
    """The back ends whose kernels take this hidden size."""
    call = (DEVICE, size.dtype, size.hidden, getattr(cells, size.kind.upper()).code)
    return [
        name
        for name in BACKENDS
        if size.hidden <= 128 or not backends.refusal(name, size.kind, *call)
    ]


def training_cases(depth: str) -> list[Any]:
    def contenders(size: Size) -> list[str]:
        # On a CPU, the backward pass of packed, ragged input takes time quadratic in the length.
        cost = size.batch * size.hidden * (size.length or 300) ** 2
        packs = ON_GPU or cost <= (3e9 if depth == "full" else 2.5e8)
        ours = ours_for(size)
        return [*ours, "two calls", *["packed"] * packs] if ours else []

    sizes = [*in_each_precision(LSTM), *sweep(LSTM, depth, plotted=True)]
    if depth == "full":
        sizes += [LSTM.but(inputs=2 * hidden, hidden=hidden) for hidden in (32, 100, 120, 150)]
    if ON_GPU or depth != "quick":
        sizes += WIDE
    sizes += [*in_each_precision(GRU), *sweep(GRU, depth), LSTM.but(kind="gru")]
    if ON_GPU or depth == "full":
        sizes += [size.but(kind="gru") for size in WIDE]
    return cases(sizes, contenders)


@pytest.mark.sweep(of=training_cases)
def test_training(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("training", f"bi-{size.kind.upper()}", training, "two calls"), size, contender)


def under_autocast(contender: str, size: Size) -> list[Call]:
    autocast = torch.autocast("cpu", torch.bfloat16, enabled=contender != "ours in float32")
    return [Call(*map(autocast, call)) for call in training(contender, size)]


def autocast_cases(depth: str) -> list[Any]:
    """torch's LSTM fails under autocast on a processor for which oneDNN has no bfloat16."""
    stock = ["two calls"] * (torch.bfloat16 in compat.ONEDNN_DTYPES)
    return [] if ON_GPU else cases([AUTOCAST], lambda size: ["ours", "ours in float32", *stock])


@pytest.mark.sweep(of=autocast_cases)
def test_autocast(measure: Measure, size: Size, contender: str) -> None:
    """Without bfloat16 units, this shows what autocast's casts cost."""
    work = Work("training", "autocast bi-LSTM", under_autocast, "ours in float32", ["ours"], 2e-2)
    measure(work, size, contender)
