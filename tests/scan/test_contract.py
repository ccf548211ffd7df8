"""What holds for every op holds for `scan`."""

import copy
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq
from bench.cells import GatedAttention, StockLSTM, ZoneoutGRU
from bench.harness import peak_bytes
from iterqa_fast.ops.scan import hoisting
from iterqa_kernels.cpu import library
from tests.ops.test_saved_buffers import displaced
from tests.targets import (
    assert_close,
    check,
    check_16_bit,
    evaluate,
    far_apart,
    reference,
    targets_of,
)

from .cells import Match
from .helpers import Problem
from .test_operators import every_operator, one_step, rows

every_target, not_interpreted = targets_of("scan"), targets_of("scan", but="interpreted")


def test_the_loop_is_torchs_lstm_on_packed_input():
    stock = nn.LSTM(3, 4, batch_first=True, bidirectional=True).double()
    layer = iq.nn.Recurrent(nn.LSTMCell(3, 4), nn.LSTMCell(3, 4)).double()
    for mine, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        mine.data = theirs.data
    x, h, c, lengths = torch.randn(3, 5, 3).double(), *torch.randn(2, 3, 4).double(), [2, 5, 1]
    pack = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    want, (hn, cn) = stock(pack, (h.expand(2, -1, -1), c.expand(2, -1, -1)))
    with iq.use_backend("reference"):
        y, finals = layer(x, (h, c), lengths=lengths)
    torch.testing.assert_close(y, nn.utils.rnn.pad_packed_sequence(want, batch_first=True)[0])
    torch.testing.assert_close(finals, ((hn[0], cn[0]), (hn[1], cn[1])))


@every_target
@pytest.mark.parametrize("second", [nn.GRUCell, nn.RNNCell])
def test_two_cells_side_by_side(target, second):
    layer = iq.nn.Recurrent(nn.GRUCell(3, 4), second(3, 4))

    def function(x, h, **weights):
        y, finals = torch.func.functional_call(layer, weights, (x, h), {"lengths": [1, 3]})
        return [y, *finals]

    inputs = {"x": torch.randn(2, 3, 3), "h": torch.randn(2, 4)}
    check(target, "scan", function, inputs | dict(layer.named_parameters()))


def test_one_of_two_cells_may_fall_back():
    layer = iq.nn.Recurrent(lambda x, h: (x + h).cumprod(1), torch.add)
    with iq.ops.record_backends() as used, pytest.warns(iq.ops.FallbackWarning, match="cumprod"):
        y, _ = layer(torch.ones(1, 2, 2), torch.zeros(1, 2))
    assert used["scan"] == {"cpu", "reference"}
    assert y.tolist() == [[[1, 1, 2, 2], [2, 4, 1, 1]]]


@every_target
@pytest.mark.parametrize(("lengths", "steps"), [([2, 0], 4), ([0, 0], 2), ([0], 0), ([], 3)])
def test_empty_sequences(target, lengths, steps):
    problem = Problem(StockLSTM, lengths, steps, reverse=True)
    problem.inputs["state0"] = torch.randn_like(problem.inputs["state0"])
    got = check(target, "scan", problem.function, problem.inputs)
    assert got["output 0"].shape[:2] == (len(lengths), steps)
    for b, length in enumerate(lengths):
        assert not got["output 0"][b, length:].any()
        assert not got["d x0"][b, length:].any()
        assert length or torch.equal(got["output 1"][b].cpu(), problem.inputs["state0"][b])


@every_target
def test_lengths_that_the_host_cannot_read(target, monkeypatch):
    monkeypatch.setattr(hoisting, "readable", lambda lengths: False)
    problem = Problem(ZoneoutGRU, (2, 0, 1), 3, reverse=True)
    check(target, "scan", problem.function, problem.inputs)


@not_interpreted
@pytest.mark.parametrize("is_readable", [True, False])
def test_a_cell_that_divides_by_its_arguments_meets_no_padding(target, is_readable, monkeypatch):
    monkeypatch.setattr(hoisting, "readable", lambda lengths: is_readable and lengths.is_cpu)

    def cell(x, h, scale, w):
        return torch.tanh(h / x + x / scale @ w)

    def gradients(run, create_graph):
        loss = sum(y.square().sum() for y in run())
        first = torch.autograd.grad(loss, leaves, create_graph=create_graph)
        return torch.autograd.grad(first[0].square().sum(), leaves) if create_graph else first

    def fused():
        with target.running("scan"):
            return iq.ops.scan(cell, x, h, scale, w, lengths=[0, 1, 2])[:1]

    def plain():
        first = cell(x[1:, 0], h[1:], scale[1:], w)
        return first, cell(x[2:, 1], first[1:], scale[2:], w)

    shapes = (3, 3, 2), (3, 2), (3, 2), (2, 2)
    leaves = [(torch.rand(shape, device=target.device) + 0.5).requires_grad_() for shape in shapes]
    x, h, scale, w = leaves
    for create_graph in (False, True):
        torch.testing.assert_close(gradients(fused, create_graph), gradients(plain, create_graph))


def test_lengths_in_any_form_and_changed_after_the_call():
    x, h = torch.randn(2, 3, 2, requires_grad=True), torch.zeros(2, 2)
    array = np.array([3, 1])
    for lengths in ([3, 1], torch.tensor([3, 1]).int(), torch.from_numpy(array)):
        y, _ = iq.ops.scan(torch.add, x, h, lengths=lengths)
    array[:] = 2
    assert torch.autograd.grad(y.sum(), x)[0][..., 0].tolist() == [[3, 2, 1], [1, 0, 0]]


@not_interpreted
@pytest.mark.parametrize("hidden", [1, 50, 129, 300, 1150])
def test_hidden_sizes(target, hidden):
    hidden = min(hidden, 512) if target.device == "cuda" else hidden  # Triton's limit
    problem = Problem(Match if 1 < hidden <= 300 else StockLSTM, sizes=(9, hidden), n=17)
    check(target, "scan", problem.function, problem.inputs)


@every_target
def test_strides_and_offloaded_buffers(target):
    problem = Problem(Match, (2, 1), 2)

    def strided(**inputs):
        inputs = {name: x.mT.contiguous().mT if x.dim() > 1 else x for name, x in inputs.items()}
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, displaced):
            y, h, c = problem.function(**inputs)
        return [torch.cat([y, y], 2).sum(0), h.sum() + c.sum()]

    check(target, "scan", strided, problem.inputs)


@every_target
def test_offsets_past_32_bits(target):
    def function(x, h):
        x = far_apart(x.detach(), x.device) if x.dtype == torch.float32 else x.detach()
        return iq.ops.scan(torch.mul, x[None], h)

    check(target, "scan", function, {"x": torch.randn(3, 4), "h": torch.randn(1, 4)})


@not_interpreted
@pytest.mark.parametrize("trained", ["x0", "state1", "context0", "cell.v", "cell.w_r.weight"])
def test_frozen_inputs(target, trained):
    problem = Problem(Match)

    def partly(**inputs):
        return problem.function(**{k: x if k == trained else x.detach() for k, x in inputs.items()})

    check(target, "scan", partly, problem.inputs)


@not_interpreted
def test_a_cell_closes_over_tensors_and_overwrites_its_arguments(target):
    def function(x, h, w, each, scale, table, ids):
        bias = (w * w).sum(0)

        def cell(token, h):
            x, word = token
            h += x.mul_(scale) * each + F.embedding(word, table)
            return torch.tanh(h @ w.T + bias) / len(h)

        return iq.ops.scan(cell, (x, ids), h, lengths=[3, 2])

    shapes = {
        "x": (2, 3, 4),
        "h": (2, 4),
        "w": (4, 4),
        "each": (2, 4),
        "scale": (),
        "table": (5, 4),
    }
    inputs = {name: torch.randn(shape) / 2 for name, shape in shapes.items()}
    check(target, "scan", function, inputs | {"ids": torch.randint(5, [2, 3])})


def test_whatever_changes_between_calls_is_seen():
    class Leaky(nn.Linear):
        rate = 0.5

        def forward(self, x, h):
            return h * self.rate + super().forward(h) if self.training else x

    layer, x, h = iq.nn.Recurrent(Leaky(2, 2)), torch.randn(3, 4, 2), torch.randn(3, 2)
    changes = (
        lambda: setattr(layer.cell, "rate", 0.25),
        lambda: setattr(layer.cell.weight, "data", torch.eye(2)),
        layer.eval,
    )
    for change in changes:
        layer(x, h)
        change()
        with iq.use_backend("reference"):
            want = layer(x, h)
        with iq.use_backend("cpu"):
            torch.testing.assert_close(layer(x, h), want)


@not_interpreted
@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize(
    "dropped",
    [
        lambda h: F.dropout(h, 0.5),
        lambda h: F.dropout(h, 0.5, inplace=True),
        lambda h: iq.ops.dropout(h, 0.5),
        iq.nn.Dropout(0.5),
        iq.nn.Dropout(0.5, inplace=True),
        lambda h: 2 * h * (torch.rand_like(h) < 0.5),
        lambda h: 2 * h * (torch.randn(h.shape, device=h.device) < 0),
        lambda h: 2 * h * torch.bernoulli(torch.full_like(h, 0.5)),
        lambda h: 2 * h * h.data.new(h.size()).bernoulli_(0.5),
    ],
)
def test_each_token_draws_a_mask_that_both_passes_share(target, batch, dropped):
    def run():
        torch.manual_seed(0)
        return iq.ops.scan(lambda x, state: (dropped(state[1] * x), state[1]), x, (ones, ones))[0]

    x = torch.ones(batch, 40, 64, device=target.device, requires_grad=True)
    ones = torch.ones(batch, 64, device=target.device)
    with target.running("scan"):
        y = run()
        assert torch.equal(y, run())
    assert y.unique().tolist() == [0, 2]
    assert abs(y.mean() - 1) < 0.1
    assert len(y.flatten(0, 1).unique(dim=0)) == batch * 40
    for create_graph in (True, False):
        assert torch.equal(torch.autograd.grad(y.sum(), x, create_graph=create_graph)[0], y)


class Quantised(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weight):
        ctx.save_for_backward(weight)
        return weight.sign()

    @staticmethod
    def backward(ctx, grad):
        return grad * (ctx.saved_tensors[0].abs() < 1)


def test_checkpointing_records_the_same_step_and_draws_the_same_masks():
    def cell(x, h):
        return F.dropout(h @ Quantised.apply(weight) + x, 0.5).tanh()

    def run(x):
        return iq.ops.scan(cell, x, x[:, 0])[0]

    weight = torch.randn(5, 5, requires_grad=True)
    x, gradients = torch.randn(3, 6, 5, requires_grad=True), []
    for wrapped in (run, lambda x: checkpoint(run, x, use_reentrant=False)):
        torch.manual_seed(0)
        with iq.use_backend("cpu"):
            gradients += torch.autograd.grad(wrapped(x).sum(), x)
    assert torch.equal(*gradients)


@not_interpreted
def test_the_same_bits_each_time_and_on_any_thread(target):
    def run(problem):
        with target.running("scan") if problem is first else iq.use_backend(target.backend):
            return evaluate(problem.function, problem.inputs, device=target.device)

    first = Problem(GatedAttention, range(20), 20, sizes=(20, 30))
    want = run(first)
    with ThreadPoolExecutor(2) as pool:
        for got in pool.map(run, [copy.deepcopy(first) for _ in range(4)]):
            assert all(torch.equal(got[name], want[name]) for name in want)


@pytest.mark.parametrize("threads", [2, 3])
def test_each_instruction_set_and_number_of_threads(threads, monkeypatch):
    problem = Problem(Match, range(15), 15, sizes=(9, 37), n=11)
    monkeypatch.setattr(library.torch, "get_num_threads", lambda: threads)
    for name in library.instruction_sets():
        monkeypatch.setenv("ITERQA_CPU_ISA", name)
        for function, inputs in [
            (problem.function, problem.inputs),
            (one_step(every_operator), rows(4)),
        ]:
            with iq.use_backend("cpu"):
                assert_close(evaluate(function, inputs), reference(function, inputs))


@not_interpreted
def test_backward_twice_double_backward_and_batched_gradients(target):
    problem = Problem(Match)

    def function(**inputs):
        y, _, c = problem.function(**inputs)
        loss, leaves = y.square().sum() + c.sum(), [inputs["x0"], inputs["cell.w_r.weight"]]
        first, second = (torch.autograd.grad(loss, leaves, retain_graph=True) for _ in range(2))
        assert all(map(torch.equal, first, second))
        seeds = torch.stack([y, 2 * y]).detach()
        batched = torch.autograd.grad(y, leaves, seeds, retain_graph=True, is_grads_batched=True)
        return [*batched, *torch.autograd.grad(loss, leaves, create_graph=True)]

    check(target, "scan", function, problem.inputs)


@not_interpreted
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_and_autocast(target, dtype):
    problem = Problem(GatedAttention, sizes=(24, 40))
    check_16_bit(target, "scan", problem.function, problem.inputs, dtype)

    def autocast(**inputs):
        with torch.autocast(target.device, dtype):
            problem.function(**inputs)  # which would fill autocast's cache
            return problem.function(**inputs)

    with target.running("scan"):
        got = evaluate(autocast, problem.inputs, device=target.device)
    assert got["output 0"].dtype == torch.float32
    assert_close(got, reference(problem.function, problem.inputs), 4 * torch.finfo(dtype).eps)


def test_torch_compile_runs_the_kernels_and_export_the_loop():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = iq.nn.Recurrent(nn.GRUCell(3, 4), nn.GRUCell(3, 4))

        def forward(self, x, lengths):
            return self.layer(x.sin(), x.new_zeros(len(x), 4), lengths=lengths)[0].cos()

    model = Model()
    compiled = torch.compile(model, backend="aot_eager")
    for steps in (3, 5):
        x, lengths = torch.randn(2, steps, 3, requires_grad=True), torch.tensor([steps, 1])
        with iq.use_backend("cpu"), iq.ops.record_backends() as used:
            got = compiled(x, lengths)
        want = model(x, lengths)
        assert used == {"scan": {"cpu"}}
        torch.testing.assert_close(*[(y, *torch.autograd.grad(y.sum(), x)) for y in (got, want)])
    exported = torch.export.export(model, (x, torch.tensor([2, 2]))).module()
    torch.testing.assert_close(exported(x, lengths), want)
    model.layer = pickle.loads(pickle.dumps(model.layer))
    torch.testing.assert_close(model(x, lengths), want)


def test_memory_never_has_the_size_of_all_tokens_times_the_question():
    steps, n, hidden = 100, 200, 32
    problem = Problem(Match, (steps, steps), steps, sizes=(8, hidden), n=n)
    with iq.use_backend("cpu"):
        peak = peak_bytes(lambda: evaluate(problem.function, problem.inputs))
    assert peak < 0.5 * (2 * steps * n * hidden * 4)


def test_a_saved_tensor_that_comes_back_smaller_is_refused():
    x = torch.randn(2, 4, 3, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda saved: saved[:1]):
        y, _ = iq.ops.scan(torch.mul, x, torch.ones(2, 3))
    with pytest.raises(RuntimeError, match=r"must be torch\.float32 of shape \[8, 3\]"):
        y.sum().backward()


X, STATE = torch.zeros(2, 3, 4), torch.zeros(2, 4)


@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((nn.GRUCell, X, STATE), {}, TypeError, "cell must be a function or a module"),
        ((torch.add, None, STATE), {}, TypeError, "xs must be a tensor or a tuple"),
        ((torch.add, (X, X[:, :2]), STATE), {}, ValueError, "with one B and T"),
        ((torch.add, X, None), {}, TypeError, "state must be a tensor or a tuple"),
        ((torch.add, X, STATE[None]), {}, ValueError, r"state must have shape \[2, H\]"),
        ((torch.add, X, STATE.to("meta")), {}, ValueError, "on one device"),
        ((torch.add, X, STATE), {"lengths": [4, 1]}, ValueError, r"lengths\[0\] = 4"),
        ((torch.add, X, STATE), {"lengths": [1, -1]}, ValueError, r"lengths\[1\] = -1"),
        ((torch.add, X, STATE), {"reverse": "no"}, TypeError, "reverse must be True or False"),
        ((lambda x, h: (h, (h, h)), X, STATE), {}, ValueError, "wrap it"),
        ((lambda x, h: h[:, :2], X, STATE), {}, ValueError, r"as \[2, 4\]; got \[2, 2\]"),
        ((nn.GRUCell(5, 4), X, STATE), {}, RuntimeError, "cannot be multiplied|inconsistent"),
    ],
)
def test_errors(arguments, options, error, message):
    with pytest.raises(error, match=message):
        iq.ops.scan(*arguments, **options)
