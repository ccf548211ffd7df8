"""The recurrence's bfloat16 products, natively where the processor has them and else emulated."""

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.reference.recurrence import recurrence
from iterqa_kernels.cpu import library
from iterqa_kernels.cpu import recurrence as kernel
from tests.ops.test_recurrence import cell_of, directions_of, problem, run
from tests.targets import TARGETS, assert_close, check_16_bit, evaluate, reference

CPU = next(target for target in TARGETS if target.id == "cpu")
LENGTHS = [61, 0, 7, 50, 1, 33, 18, 49, 61, 12]


@pytest.fixture(autouse=True, params=library.instruction_sets())
def instruction_set(request, monkeypatch):
    monkeypatch.setenv("ITERQA_CPU_ISA", request.param)


@pytest.fixture
def always_rounded(monkeypatch):
    """Float32 calls round their products too, so no rounding of the results hides an error."""
    monkeypatch.setattr(
        kernel, "_as_it_runs", lambda call: call._replace(spec=call.spec._replace(bfloat16=True))
    )


def rounded(x):
    return x.bfloat16().to(x.dtype)


class RoundedLinear(torch.autograd.Function):
    nudge = 0.0  # decides for the gradients that lie nearer to a tie than float32 can tell

    @staticmethod
    def forward(ctx, x, weight, bias):
        ctx.factors = rounded(x), rounded(weight)
        return torch.nn.functional.linear(*ctx.factors, bias)

    @staticmethod
    def backward(ctx, grad):
        (x, weight), grad = ctx.factors, rounded(grad * (1 + RoundedLinear.nudge))
        rows = grad.flatten(0, -2)
        return grad @ weight, rows.T @ x.flatten(0, -2), rows.sum(0)


def by_definition(x, lengths, h, c=None, **weights):
    state = (h,) if c is None else (h, c)
    step, directions = cell_of(weights).step, directions_of(weights)
    y, final = recurrence(step, x, lengths, directions, state, RoundedLinear.apply)
    return y, *final


def nearest_by_definition(inputs, got, monkeypatch):
    """Each element from whichever way of deciding those ties comes nearer to `got`."""
    sides = []
    for nudge in (2**-22, -(2**-22)):
        monkeypatch.setattr(RoundedLinear, "nudge", nudge)
        sides.append(evaluate(by_definition, inputs, torch.float64))
    up, down = sides
    return {
        k: up[k].where((up[k] - x).abs() < (down[k] - x).abs(), down[k]) for k, x in got.items()
    }


def on_the_kernel(cell, inputs, function=run):
    with CPU.running(cell):
        return evaluate(function, inputs)


@pytest.mark.usefixtures("always_rounded")
@pytest.mark.parametrize(("width", "hidden"), [(1, 1), (5, 7), (32, 16), (47, 33), (1031, 173)])
@pytest.mark.parametrize("lengths", [[1] * 13, [1] * 301, [2] * 8 + [0, 1]], ids=len)
def test_every_product_rounds_both_factors(cell, lengths, width, hidden, monkeypatch):
    """A last bit may round a factor the other way, so the exact part is most of the elements."""
    inputs = problem(lengths, 2, width, hidden, cell=cell)
    inputs["x"] *= (hidden / width) ** 0.5
    inputs["x"][::3, 0] = 0
    got = on_the_kernel(cell, inputs)
    want = nearest_by_definition(inputs, got, monkeypatch)
    assert_close(got, want, 4e-3)
    for name, exact in reference(run, inputs).items():
        real = want[name] != 0
        error, rounding = ((x - want[name])[real].abs().mean() for x in (got[name], exact))
        assert error < rounding / 10, name


@pytest.mark.usefixtures("always_rounded")
def test_ties_go_to_the_even_number_and_a_nan_stays_one():
    ties = torch.tensor([1 + 2**-8, 1 + 3 * 2**-8, -1 - 2**-8, 1 + 2**-8 + 2**-20])
    nan = torch.tensor([0x7FFFFFFF], dtype=torch.int32).view(torch.float32)
    x = torch.cat([ties, nan]).repeat(3).view(15, 1, 1)
    weights = [[torch.ones(4, 1), torch.ones(4, 1)]]
    with CPU.running("lstm"):
        got, want = (iq.ops.lstm(given, weights)[0] for given in (x, rounded(x)))
    torch.testing.assert_close(got, want, rtol=0, atol=0, equal_nan=True)
    assert got[4].isnan()


@pytest.mark.usefixtures("always_rounded")
def test_the_bits_do_not_depend_on_the_threads(cell, set_threads):
    inputs = problem([9, 0, 51], 51, 7, 251, cell=cell)
    set_threads(1)
    alone = on_the_kernel(cell, inputs)
    set_threads(3)
    together = on_the_kernel(cell, inputs)
    assert [name for name in alone if not alone[name].equal(together[name])] == []


def test_the_error_is_that_of_the_dtype(cell, monkeypatch):
    monkeypatch.setattr(kernel, "EMULATE_BFLOAT16", True)
    check_16_bit(CPU, cell, run, problem(LENGTHS, 64, 19, 21, cell=cell), torch.bfloat16)


@pytest.mark.parametrize("emulated", [False, True])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, None])
def test_only_bfloat16_rounds_and_only_where_it_pays(cell, dtype, emulated, monkeypatch):
    def under_autocast(**inputs):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            return run(**inputs)

    inputs = problem(LENGTHS, 64, 19, 21, cell=cell)
    exact = on_the_kernel(cell, inputs)
    monkeypatch.setattr(kernel, "EMULATE_BFLOAT16", emulated)
    got = on_the_kernel(cell, inputs, under_autocast)
    rounds = dtype == torch.bfloat16 and (emulated or library.has_fast_bfloat16())
    assert_close(got, exact, 3e-2)
    assert got["d w_hh0"].equal(exact["d w_hh0"]) != rounds
