"""Co-attention and the Match-LSTM layer, forward and backward."""

from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import iterqa_fast as iq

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
    real_tokens,
)
from .peers import eager_coattention, looped_match_lstm, sdpa_coattention
from .workloads import MATCH, STANDARD, Size, sweep


def coattention(contender: str, size: Size) -> list[Call]:
    """Its width is that of a bi-LSTM's output."""
    width = 2 * size.hidden
    peers = {"eager": eager_coattention, "sdpa": sdpa_coattention}
    function = peers.get(contender, iq.ops.coattention)
    if contender == "compiled":
        torch.compiler.reset()
        function = torch.compile(eager_coattention, dynamic=True)

    def call(*lengths: Tensor) -> Call:
        texts = [random_input(part, width, size).requires_grad_() for part in lengths]
        seeds = [random_gradient(part, width, size) for part in lengths]
        return differentiated(partial(function, *texts, *map(real_tokens, lengths)), texts, seeds)

    return [call(*lengths) for lengths in size.batches()]


def match_lstm(contender: str, size: Size) -> list[Call]:
    layer = iq.nn.MatchLSTM(size.inputs, size.hidden).to(DEVICE, size.dtype)
    function = partial(looped_match_lstm, layer) if contender == "loop" else layer

    def call(*lengths: Tensor) -> Call:
        texts = [random_input(part, size.inputs, size).requires_grad_() for part in lengths]
        seed = random_gradient(lengths[0], 2 * size.hidden, size)
        arguments = [*texts, *(part.to(DEVICE) for part in lengths)]
        return differentiated(lambda: [function(*arguments)], [*texts, *layer.parameters()], [seed])

    return [call(*lengths) for lengths in size.batches()]


def coattention_cases(depth: str) -> list[Any]:
    def contenders(size: Size) -> list[str]:
        standard = size.but(precision="float32", graphed=False) == STANDARD
        compiles = depth == "full" or (standard and (ON_GPU or depth == "default"))
        return [*BACKENDS, "eager", "sdpa", *["compiled"] * compiles]

    sizes = [*in_each_precision(STANDARD), *sweep(STANDARD, depth, plotted=True)]
    if depth == "full":
        sizes += [Size(inputs=2 * hidden, hidden=hidden) for hidden in (120, 300)]
    return cases(sizes, contenders)


def match_lstm_cases(depth: str) -> list[Any]:
    sizes = [*in_each_precision(MATCH), *sweep(MATCH, depth)]
    sizes += [MATCH.but(inputs=100, hidden=50)] * (depth == "full")
    return cases(sizes, lambda size: [BACKENDS[0], "loop"])


@pytest.mark.sweep(of=coattention_cases)
def test_coattention(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("training", "co-attention", coattention, "eager"), size, contender)


@pytest.mark.sweep(of=match_lstm_cases)
def test_match_lstm(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("training", "Match-LSTM", match_lstm, "loop"), size, contender)
