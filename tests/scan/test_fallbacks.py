"""A cell that cannot be fused runs the loop, with one warning, and as if nothing had watched it."""

import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import backends

B, T, H = 4, 5, 4  # B = H, so that a mistaken axis would raise no error


@pytest.fixture(autouse=True)
def _nothing_announced(monkeypatch):
    monkeypatch.setattr(backends, "_announced", set())


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class StraightThrough(Reversed):
    @staticmethod
    def forward(ctx, x):
        return x.data.sign()


class Cell(nn.Module):
    """tanh(x + linear(h)), with `extra(self, x, h)` in place of h."""

    def __init__(self, extra):
        super().__init__()
        self.linear, self.norm, self.conv = nn.Linear(H, H), nn.BatchNorm1d(H), nn.Conv1d(1, 1, 3)
        self.register_buffer("scale", torch.ones(H))
        self.extra, self.steps, self.mask, self.seen = extra, 0, None, []

    def forward(self, x, h):
        return torch.tanh(x + self.linear(self.extra(self, x, h)))


def counting(cell, x, h):
    cell.steps += 1
    return h if cell.steps % 3 else 0 * h


def keeping_a_mask(cell, x, h):
    if cell.mask is None:
        cell.mask = torch.empty_like(h).bernoulli_(0.5)
    return h * cell.mask


def collecting(cell, x, h):
    cell.seen.append(h)
    return h + cell.seen[0]


def hooked(cell, x, h):
    h.register_hook(lambda grad: grad.clamp(-0.01, 0.01))
    return h


def without_gradient(cell, x, h):
    with torch.no_grad():
        scale = h.abs()
    return h * scale


def through_a_view(cell, x, h):
    h = h + x
    h[:, :2].mul_(2)
    return h


def replacing_data(cell, x, h):
    cell.linear.bias.data = cell.linear.bias.data * 0.9
    return h


def swallowing_errors(cell, x, h):
    try:
        return h.cumsum(1)
    except Exception:
        return h


def seeding(cell, x, h):
    torch.manual_seed(1)
    return F.dropout(h)


SETTINGS = types.ModuleType("settings")


def counting_in_a_module(cell, x, h):
    SETTINGS.steps += 1
    return h / SETTINGS.steps


STEPS = [0]


def counting_globally(cell, x, h):
    STEPS[0] += 1
    return h / STEPS[0]


def with_an_iterator():
    count = itertools.count(1)
    return lambda cell, x, h: h / next(count)


def with_a_closure():
    steps = 0

    def extra(cell, x, h):
        nonlocal steps
        steps += 1
        return h / steps

    return extra


CAUSES = {  # -> what the warning names, and the cell's extra
    "ConvLSTM": (
        "convolution",
        lambda cell, x, h: F.conv1d(h[:, None], cell.conv.weight, padding=1)[:, 0],
    ),
    "mean of the batch": ("mean", lambda cell, x, h: h - h.mean(0)),
    "mean of the inputs": ("mean", lambda cell, x, h: h + x.mean()),
    "softmax over the batch": ("softmax", lambda cell, x, h: h * x.softmax(0)),
    "transposed": ("permute", lambda cell, x, h: h.T),
    "times itself": ("mm", lambda cell, x, h: h @ x),
    "from the left": ("mm", lambda cell, x, h: cell.linear.weight @ h),
    "broadcast over rows": ("mul", lambda cell, x, h: h * x.sum(1)),
    "flipped": ("flip", lambda cell, x, h: h + x.flip(0)),
    "rolled": ("roll", lambda cell, x, h: h + x.roll(1)),
    "first sequence": ("select", lambda cell, x, h: h + x[0]),
    "joined batches": ("cat", lambda cell, x, h: torch.cat([h, x]).view(B, 2, H).sum(1)),
    "normalised whole": ("layer_norm", lambda cell, x, h: h + F.layer_norm(x, [B, H])),
    "batch norm": ("batch_norm", lambda cell, x, h: h + cell.norm(x)),
    "buffer": ("buffer", lambda cell, x, h: h + cell.scale.mul_(0.9)),
    "data": ("data", replacing_data),
    "item": ("item", lambda cell, x, h: h * h.max().item()),
    "if": ("item", lambda cell, x, h: h if torch.equal(x, h) else -h),
    "list": ("tolist", lambda cell, x, h: h * torch.tensor(x.tolist())),
    "numpy": ("numpy", lambda cell, x, h: h * torch.from_numpy(x.detach().numpy())),
    "autograd.Function": ("autograd.Function", lambda cell, x, h: Reversed.apply(h)),
    "detached in place": ("detach_", lambda cell, x, h: h + (2 * h).detach_()),
    "straight through": ("detached", lambda cell, x, h: StraightThrough.apply(h)),
    "seed": ("seed of its own", seeding),
    "module": ("changes `counting_in_a_module`", counting_in_a_module),
    "no_grad": ("no_grad", without_gradient),
    "hook": ("register_hook", hooked),
    "view": ("out of date", through_a_view),
    "indexing": ("index", lambda cell, x, h: h[:, torch.tensor([1, 0, 3, 2])]),
    "rounding": ("float16", lambda cell, x, h: h.half().float()),
    "integers": ("int64", lambda cell, x, h: h + (3 * h).long()),
    "sum of truths": ("bool", lambda cell, x, h: h * ((h > 0) + (h > 0.1))),
    "sampling": ("bernoulli", lambda cell, x, h: h * h.sigmoid().bernoulli()),
    "one mask for all": ("mul", lambda cell, x, h: h * torch.rand(H)),
    "weight dropout": ("mm", lambda cell, x, h: h @ F.dropout(cell.linear.weight)),
    "swallowed": ("cumsum", swallowing_errors),
    "counter": ("changes a Cell", counting),
    "kept mask": ("changes a Cell", keeping_a_mask),
    "collected": ("changes a list", collecting),
    "global": ("changes a list", counting_globally),
    "closure": ("changes", with_a_closure),
    "iterator": ("changes", with_an_iterator),
    "random": ("random", lambda cell, x, h: h if random.random() < 0.5 else -h),
    "numpy.random": ("random", lambda cell, x, h: h * np.random.rand()),
}


def plain_loop(cell, xs, h):
    ys = [h := cell(x, h) for x in xs.unbind(1)]
    return torch.stack(ys, 1), h


def outcome(run, extra):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    STEPS[0] = SETTINGS.steps = 0
    cell = Cell(extra() if extra in (with_a_closure, with_an_iterator) else extra)
    xs, h = (torch.randn(shape, requires_grad=True) for shape in [(B, T, H), (B, H)])
    y, final = run(cell, xs, h)
    leaves = [xs, h, *cell.parameters()]
    gradients = torch.autograd.grad(y.square().sum(), leaves, materialize_grads=True)
    return [y, final, *gradients, *cell.state_dict().values(), cell.steps, len(cell.seen)]


@pytest.mark.parametrize("name", CAUSES)
def test_it_is_the_plain_loop_with_one_warning(name):
    cause, extra = CAUSES[name]
    with warnings.catch_warnings(record=True) as caught, iq.ops.record_backends() as used:
        warnings.simplefilter("always")
        outcome(iq.ops.scan, extra)
        got = outcome(iq.ops.scan, extra)
    (warning,) = caught
    assert warning.category is iq.ops.FallbackWarning
    assert cause in str(warning.message)
    assert used["scan"] == {"reference"}
    torch.testing.assert_close(got, outcome(plain_loop, extra))


def test_a_named_back_end_raises():
    with (
        iq.use_backend("cpu"),
        pytest.raises(RuntimeError, match="cannot run scan: the cell calls"),
    ):
        outcome(iq.ops.scan, CAUSES["flipped"][1])


def test_a_tool_that_counts_operators_sees_the_loop():
    with FlopCounterMode(display=False) as counter, pytest.warns(iq.ops.FallbackWarning):
        iq.ops.scan(Cell(lambda cell, x, h: h), torch.randn(B, T, H), torch.randn(B, H))
    assert counter.get_total_flops() == 2 * B * T * H * H


def test_float64_runs_the_loop():
    with pytest.warns(iq.ops.FallbackWarning, match="float64"):
        y, _ = iq.ops.scan(torch.add, torch.ones(B, T, H).double(), torch.zeros(B, H).double())
    assert y[0, :, 0].tolist() == [1, 2, 3, 4, 5]


def scripted_gate(x: torch.Tensor, h: torch.Tensor):
    return torch.sigmoid(x * h) * torch.tanh(x + h)


@pytest.mark.filterwarnings("ignore")
def test_torchscript_is_right_however_it_has_been_optimised():
    gate = torch.jit.script(scripted_gate)
    for _ in range(2):
        want = outcome(plain_loop, lambda cell, x, h: gate(x, h))
        torch.testing.assert_close(outcome(iq.ops.scan, lambda cell, x, h: gate(x, h)), want)


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("wrap", [torch.jit.script, nn.utils.weight_norm], ids=["script", "hook"])
def test_these_need_no_fallback(wrap):
    def run_with(run):
        def wrapped(cell, xs, h):
            linear = wrap(cell.linear)
            return run(lambda x, h: torch.tanh(x + linear(h)), xs, h)

        return outcome(wrapped, None)

    with iq.use_backend("cpu"):
        torch.testing.assert_close(run_with(iq.ops.scan), run_with(plain_loop))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_cell_in_the_loop_that_divides_by_its_input_meets_no_padding(reverse):
    def cell(x, h):
        return Reversed.apply(torch.tanh(h @ w / x))

    x, h, w = (torch.rand(shape).add(0.5).requires_grad_() for shape in [(3, 3, 2), (3, 2), (2, 2)])
    with pytest.warns(iq.ops.FallbackWarning):
        y, _ = iq.ops.scan(cell, x, h, lengths=[0, 1, 2], reverse=reverse)
    alone = [x[b : b + 1, :b].flip(1) if reverse else x[b : b + 1, :b] for b in (1, 2)]
    expected = sum(plain_loop(cell, xs, h[b : b + 1])[0].sum() for b, xs in zip((1, 2), alone))
    torch.testing.assert_close(*(torch.autograd.grad(s, (x, h, w)) for s in (y.sum(), expected)))
