"""The kernels at the edges of their strips, blocks, chunks and quads, and of the prefetch queue."""

import pytest
import torch

import iterqa_fast as iq
from iterqa_kernels.cpu import library
from tests.ops import test_attention as attention
from tests.ops.test_recurrence import problem, run, run_training
from tests.targets import TARGETS, check

CPU = next(target for target in TARGETS if target.id == "cpu")


@pytest.fixture(autouse=True, params=library.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("ITERQA_CPU_ISA", request.param)


@pytest.mark.parametrize("tokens", [1, 12, 13, 239, 240, 241, 480, 1000])
def test_tokens_around_a_chunk(cell, tokens):
    """And around the number from which the weights are packed."""
    lengths = [20] * (tokens // 20) + [tokens % 20]
    check(CPU, cell, run, problem(lengths, 20, inputs=21, hidden=13, cell=cell))


@pytest.mark.parametrize("trained", [["w_ih0", "w_hh0", "b_ih0"], ["w_ih0"], ["w_hh0"], ["b_hh0"]])
@pytest.mark.parametrize("width", [15, 16, 17, 48])
def test_inputs_around_a_strip(cell, width, trained):
    check(
        CPU, cell, run_training(trained), problem([7, 3, 5], 7, inputs=width, hidden=16, cell=cell)
    )


def test_more_rows_to_fetch_than_the_queue_holds(cell):
    inputs = problem([17] * 6, 17, inputs=1500, hidden=3, cell=cell)  # 48 rows of 94 lines
    inputs["x"] /= 20
    check(CPU, cell, run, inputs)


@pytest.mark.parametrize("width", [5, 16, 37])
@pytest.mark.parametrize("share", [0.5, 1.0])
def test_rows_of_zeros_are_input_like_any_other(cell, width, share):
    inputs = problem([60, 45, 60, 3, 60, 60], 60, inputs=width, hidden=13, cell=cell)
    inputs["x"][torch.rand(6, 60) < share] = 0
    inputs["x"][0, :9, :-1] = 0
    check(CPU, cell, run, inputs)


@pytest.mark.parametrize("share", [0.0, 0.02, 0.5])
def test_tokens_that_the_loss_does_not_read_have_gradients_like_any_other(cell, share):
    """Those after the last that it reads have none, and stay out of the products."""
    inputs = problem([70, 45, 70, 3, 70, 70, 9], 70, inputs=21, hidden=13, cell=cell)
    inputs["x"][torch.rand(7, 70) < 0.3] = 0
    is_read = (torch.rand(7, 70, 1) < share) & (torch.arange(70)[:, None] < 30)
    check(CPU, cell, lambda **given: [run(**given)[0] * is_read], inputs)


@pytest.mark.parametrize("width", [1, 3, 4, 6, 16, 21])
@pytest.mark.parametrize("general", [False, True])
def test_attention_around_its_quads_and_bands(width, general):
    questions = [1, 2, 3, 4, 5, 7, 12, 13, 24, 25]
    passages = [49, 48, 47, 18, 17, 16, 5, 3, 2, 1]
    inputs = attention.problem(passages, questions, width, general=general)
    check(CPU, "attention", attention.general if general else iq.ops.coattention, inputs)
