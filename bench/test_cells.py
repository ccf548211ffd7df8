"""`iq.ops.scan` over five cells, forward and backward, beside the loops that people write."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pytest
import torch
from torch import Tensor

import iterqa_fast as iq

from .cells import CELLS, Arguments, Cell
from .harness import (
    BACKENDS,
    DEVICE,
    Call,
    Measure,
    Work,
    cases,
    differentiated,
    random_gradient,
    random_input,
    real_tokens,
)
from .workloads import ANY_CELL, Size

OURS = BACKENDS[-1]


def _parts(given: Any) -> Sequence[Tensor]:
    return [given] if isinstance(given, Tensor) else given


def _like(given: Any, parts: Sequence[Tensor]) -> Any:
    return parts[0] if isinstance(given, Tensor) else tuple(parts)


def masked_step(step: Callable[..., Any], x: Any, state: Any, real: Tensor, *context: Any) -> Any:
    pairs = zip(_parts(step(x, state, *context)), _parts(state))
    return _like(state, [torch.where(real, new, old) for new, old in pairs])


def loop(step: Callable[..., Any], arguments: Arguments, real: Tensor) -> Tensor:
    """Its outputs at padding are left as they come, since their gradient is zero."""
    (xs, state, context), ys = arguments, []
    for is_real, *x in zip(real[..., None].unbind(1), *[part.unbind(1) for part in _parts(xs)]):
        state = step(_like(xs, x), state, is_real, *context)
        ys.append(_parts(state)[0])
    return torch.stack(ys, 1)


def layer_of(contender: str, cell: Cell) -> Callable[[Arguments, Tensor], Tensor]:
    """(the arguments, the lengths) -> y."""
    if contender == "iq.nn.LSTM":
        with torch.random.fork_rng():  # so that every contender draws the same inputs
            lstm = iq.nn.LSTM(cell.cell.input_size, cell.hidden, batch_first=True)
        for name, weight in cell.cell.named_parameters():
            setattr(lstm, f"{name}_l0", weight)
        return lambda given, lengths: lstm(given.xs, lengths=lengths)[0]
    if contender == "plain loop":
        return lambda given, lengths: loop(partial(masked_step, cell), given, real_tokens(lengths))
    if contender == OURS:
        return lambda given, lengths: iq.ops.scan(cell, *given[:2], *given[2], lengths=lengths)[0]
    step = partial(masked_step, cell.step)
    if contender == "compiled loop":
        torch.compiler.reset()
        step = torch.compile(step, dynamic=True)

    def hoisted(given: Arguments, lengths: Tensor) -> Tensor:
        return loop(step, given._replace(xs=cell.project(given.xs)), real_tokens(lengths))

    return hoisted


def training(contender: str, size: Size) -> list[Call]:
    cell = CELLS[size.kind](size.inputs, size.hidden).to(DEVICE)
    layer = layer_of(contender, cell)

    def call(passages: Tensor, questions: Tensor) -> Call:
        x, q = random_input(passages, size.inputs, size), random_input(questions, size.hidden, size)
        given = cell.arguments(x.requires_grad_(), q.requires_grad_(), real_tokens(questions))
        for part in _parts(given.state):  # or else the first step would be compiled apart
            part.requires_grad_(contender == "compiled loop")
        leaves = [x, *[c for c in given.context if c.requires_grad], *cell.parameters()]
        seed = random_gradient(passages, size.hidden, size)
        return differentiated(lambda: [layer(given, passages)], leaves, [seed])

    return [call(*lengths) for lengths in size.batches()]


def training_cases(depth: str) -> list[Any]:
    def contenders(size: Size) -> list[str]:
        loops = ["plain loop", "hoisted loop", *["compiled loop"] * (depth == "full")]
        return [OURS, *["iq.nn.LSTM"] * (size.kind == "LSTMCell"), *loops]

    kinds = ["LSTMCell"] if depth == "quick" else CELLS
    return cases([ANY_CELL.but(kind=kind) for kind in kinds], contenders, graphs=False)


@pytest.mark.sweep(of=training_cases)
def test_any_cell(measure: Measure, size: Size, contender: str) -> None:
    measure(Work("cells", size.kind, training, "hoisted loop", [OURS]), size, contender)
