"""The int8 kernel against its reference, in every form that this processor can run."""

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops import int8_recurrence as op
from iterqa_fast.ops import layout
from iterqa_fast.reference.int8_recurrence import round_weights
from iterqa_kernels import int8_strips
from iterqa_kernels.cpu import library
from tests.ops.test_recurrence import cell_of, directions_of, problem
from tests.targets import TARGETS, assert_close

CPU = next(target for target in TARGETS if target.id == "cpu")


@pytest.fixture(params=[(name, best) for name in library.instruction_sets() for best in range(3)])
def form(request, monkeypatch):
    monkeypatch.setenv("ITERQA_CPU_ISA", request.param[0])
    monkeypatch.setattr(op, "_BEST_FORM", request.param[1])


@torch.no_grad()
def run(x, lengths, h=None, c=None, **weights):
    layer = op.pack_layer(cell_of(weights), directions_of(weights))
    state = tuple(part for part in (h, c) if part is not None) or None
    y, final = op.int8_recurrence(layer, x, layout.padded("lengths", lengths, x), state)
    return dict(enumerate([y, *final]))


def on_the_kernel(inputs):
    with CPU.running("int8_recurrence"):
        return run(**inputs)


def on_the_reference(inputs):
    with iq.use_backend("reference"):
        return run(**{k: x.double() if k in ("x", "h", "c") else x for k, x in inputs.items()})


@pytest.mark.parametrize(("width", "hidden"), [(1, 1), (5, 6), (16, 16), (67, 37), (300, 150)])
def test_one_step_is_exact(form, cell, width, hidden):
    for batch in (1, 2, 7, 17, 33, 50):
        inputs = problem([1] * batch + [0], 1, width, hidden, cell=cell)
        assert_close(on_the_kernel(inputs), on_the_reference(inputs))


@pytest.mark.parametrize("directions", [1, 2])
@pytest.mark.parametrize("given", [True, False])
def test_many_steps(form, cell, directions, given):
    """A last bit may round one state to another byte, so the median error is the exact part."""
    lengths = [61, 0, 7, 50, 1, 33, 18, 49]
    inputs = problem(lengths, 64, 19, 21, directions, state=given, bias=given, cell=cell)
    got, want = on_the_kernel(inputs), on_the_reference(inputs)
    assert_close(got, want, 1e-2)
    assert (got[0] - want[0])[want[0] != 0].abs().median() < 1e-6


@pytest.mark.parametrize("sign", [1, -1])
def test_the_largest_products_do_not_saturate(form, cell, sign):
    inputs = problem([1, 1], 1, 64, 8, cell=cell)
    inputs["x"] = torch.ones_like(inputs["x"]) * torch.tensor([1, -1])[:, None, None]
    inputs["w_ih0"].fill_(sign / 64)
    assert_close(on_the_kernel(inputs), on_the_reference(inputs))


def test_the_forms_give_the_same_bits(cell, monkeypatch):
    inputs = problem([30] * 20 + [9, 2, 11, 5, 21, 8], 30, 70, 33, cell=cell)
    best = on_the_kernel(inputs)
    monkeypatch.setattr(op, "_BEST_FORM", 0)
    assert all(map(torch.equal, on_the_kernel(inputs).values(), best.values()))


def test_a_row_does_not_depend_on_its_batch(form, cell):
    inputs = problem([9, 30, 2, 30, 11, 5, 21, 8], 30, 40, 33, state=False, cell=cell)
    inputs["x"][1] *= 1000
    inputs["x"][3, 4, 0] = torch.nan
    together = on_the_kernel(inputs)[0]
    assert together[3].isnan().any()
    for b in (0, 1, 6):
        alone = inputs | {name: inputs[name][b : b + 1] for name in ("x", "lengths")}
        assert torch.equal(on_the_kernel(alone)[0][0], together[b])


@pytest.mark.parametrize("shape", [(1, 1), (16, 4), (50, 33)])
def test_weights_stay_within_the_limits_and_survive_packing(shape):
    weights = torch.randn(shape)
    weights[0] = 0
    whole, scale = round_weights(weights)
    assert ((whole * scale[:, None] - weights).abs() <= 0.5001 * scale[:, None]).all()
    assert all(pair.sum(1).abs().max() <= 128 for pair in whole.split(2, 1))
    rounded = int8_strips.Rounded(whole, scale, torch.randn(shape[0]))
    strips = int8_strips.pack(rounded)
    assert strips.shape == int8_strips.shape(*shape)
    assert all(map(torch.equal, int8_strips.unpack(strips, *shape), rounded))
