"""`accelerate(model, trial=...)`. A pretended clock decides who is faster."""

import copy
import random
import sys

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq
from iterqa_fast.nn.accelerate import trial
from iterqa_fast.ops import crossover
from iterqa_fast.ops._dispatch import backends

X = torch.randn(5, 2, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def costs(monkeypatch):
    """The seconds that a layer's calls seem to take, by the back end that really ran them."""
    costs, measure = {"cpu": 0.1, "stock": 0.3}, trial._seconds

    def seconds(*race):
        with iq.ops.record_backends() as used:
            assert measure(*race) > 0
        (backend,) = used.get("lstm") or used["gru"]
        return costs[backend]

    monkeypatch.setattr(trial, "_seconds", seconds)
    return costs


def backends_of(function, *arguments, **options):
    with iq.ops.record_backends() as used:
        function(*arguments, **options)
    return set().union(*used.values())


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.dense, self.packed = nn.LSTM(4, 4, 2, dropout=0.5), nn.GRU(4, 3, bidirectional=True)
        self.step, self.unused = nn.GRU(4, 3), nn.LSTM(4, 3)
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("count", torch.zeros(1))

    def forward(self, x):
        self.count = self.count + random.random() + np.random.rand()
        x, h = self.norm(self.dense(x)[0]), None
        for token in x:
            _, h = self.step.forward(token[None], h)
        pack, _ = self.packed(pack_sequence([x[:2, 0], x[:, 1]], enforce_sorted=False))
        return pack.data.sum() + h.sum()


def test_every_layer_that_is_reached_has_its_figures(costs):
    model = Reader()
    report = iq.accelerate(model, trial=lambda: model(X))
    found = {name: (t.calls, t.dense, t.kept) for name, t in report.trials.items()}
    assert found == {"dense": (1, True, True), "packed": (1, False, True), "step": (5, False, True)}
    assert all(0 < t.error < 1e-5 for t in report.trials.values())
    assert "cpu kernel: 100 ms against 300 ms, 3.0×" in report.runs["dense"]
    assert "did not reach" in report.runs["unused"]
    assert report.advice[0].startswith("dense input reached dense.")
    assert backends_of(model, X) == {"cpu"}


@pytest.mark.parametrize("fails", [False, True])
def test_it_leaves_weights_gradients_buffers_and_random_states_as_they_were(costs, fails):
    def state():
        grads = [weight.grad for weight in model.parameters()]
        draws = random.getstate()[1], np.random.get_state()[1], torch.get_rng_state()
        return copy.deepcopy((model.state_dict(), grads, draws, model.training))

    def whole_step():
        (loss := model(X)).backward()
        torch.optim.SGD(model.parameters(), lr=1).step()
        model.eval()
        return 1 / 0 if fails else loss

    model, hooked = Reader(), []
    model.dense(X)[0].sum().backward()
    model.dense.register_forward_hook(lambda *_: hooked.append(1))
    before, grad, names = state(), model.dense.weight_ih_l0.grad, set(vars(model.dense))
    if fails:
        with pytest.raises(ZeroDivisionError):
            iq.accelerate(model, dropout=True, trial=whole_step)
        assert type(model) is Reader
        assert type(model.dense) is nn.LSTM
        assert set(vars(model.dense)) == names
    else:
        iq.accelerate(model, dropout=True, trial=whole_step)
    assert_close(state(), before, rtol=0, atol=0)
    assert model.dense.weight_ih_l0.grad is grad
    assert hooked == [1]


def test_what_a_model_sets_up_on_its_first_batch_is_undone(costs):
    class Calibrating(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.GRU(4, 3), nn.LazyLinear(1)
            self.ready, self.log, self.total = False, {"sizes": []}, torch.zeros(())
            self.register_buffer("mean", torch.zeros(4))

        def forward(self, x):
            if not self.ready:
                self.ready, self.first = True, x
                self.mean.copy_(x.mean((0, 1)))
                self.register_buffer("spread", x.std())
            self.log["sizes"].append(len(x))
            self.total += 1
            return self.head(self.rnn(x - self.mean)[0]).sum()

    model = Calibrating()
    assert iq.accelerate(model, trial=lambda: model(X)).trials["rnn"].kept
    assert (model.ready, model.log, model.total, model.mean.any()) == (False, {"sizes": []}, 0, 0)
    assert not {"first", "spread"} & set(dir(model))
    assert model(X).isfinite()
    assert_close(model.mean, X.mean((0, 1)))


class Headed(nn.Module):
    def __init__(self, head):
        super().__init__()
        self.rnn, self.head = nn.LSTM(4, 3), head

    def forward(self, x):
        self.last = self.rnn(x)[0]
        return self.head(self.last).square().sum()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("lazy", [False, True], ids=["scripted", "lazy"])
def test_a_scripted_or_lazy_module_keeps_its_mode_and_the_tensors_that_it_had(costs, lazy):
    def step():
        (loss := model(X)).backward()
        model.eval()
        return loss

    model = Headed(nn.LazyBatchNorm1d() if lazy else torch.jit.script(nn.BatchNorm1d(2)))
    iq.accelerate(model, trial=step)
    assert model.head.training
    assert model.head.num_batches_tracked == 0
    assert lazy or model.head.weight.grad is None


def test_attributes_may_hold_tensors_that_cannot_be_read(costs):
    model = Headed(nn.Identity())
    torch.func.grad(model)(X)  # which leaves its wrapper in `last`
    model.others = [torch.empty(1, device="meta"), nn.UninitializedParameter()]
    assert iq.accelerate(model, trial=lambda: model(X)).trials["rnn"].kept


@pytest.mark.skipif(not distributed.is_available(), reason="torch was built without it")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP"])
def test_a_wrapped_model_trains_on_as_if_untried(costs, wrapper, backward, tmp_path, monkeypatch):
    from torch.distributed.fsdp import fully_shard

    def step(model, backward=True):
        model.zero_grad()
        loss = model(X)
        if backward:
            loss.backward()
            torch.optim.SGD(model.parameters(), lr=0.1).step()
        return loss

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    stock = Headed(nn.Linear(3, 1))
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        if wrapper == "DDP":
            ours = nn.parallel.DistributedDataParallel(copy.deepcopy(stock), static_graph=True)
        else:
            mesh = distributed.init_device_mesh("cpu", (1,))
            ours = fully_shard(copy.deepcopy(stock), mesh=mesh)
        kinds = [*map(type, ours.state_dict().values())]
        assert iq.accelerate(ours, trial=lambda: step(ours, backward)).trials
        assert_close([step(ours) for _ in range(3)], [step(stock) for _ in range(3)])
        ours(X)  # after which FSDP needs its hook to give a sharded state dict
        assert [*map(type, ours.state_dict().values())] == kinds
    finally:
        distributed.destroy_process_group()


def test_a_slower_kernel_is_dropped_until_another_trial_or_restore(costs, cell):
    def run():
        return layer(X, lengths=[5, 2])[0].sum()

    layer = getattr(nn, cell.upper())(4, 3)
    costs["cpu"] = 0.4
    report = iq.accelerate(layer, trial=run)
    assert "300 ms against the cpu kernel's 400 ms" in report.fallbacks[""]
    assert backends_of(run) == backends_of(copy.deepcopy(layer), X) == {"stock"}
    with iq.use_backend("cpu"):
        assert backends_of(run) == {"cpu"}
    twin = copy.deepcopy(layer)
    iq.restore(twin)
    iq.accelerate(twin)
    assert backends_of(twin, X) == {"cpu"}
    costs["cpu"] = 0.2
    assert iq.accelerate(layer, trial=run).trials[""].kept
    assert backends_of(run) == {"cpu"}


def test_a_faster_kernel_overrules_the_crossover_for_what_was_measured(costs, monkeypatch):
    monkeypatch.setattr(crossover, "stock_is_faster", lambda *facts: True)
    layer = nn.LSTM(4, 3)
    assert not iq.accelerate(layer, trial=lambda: layer(X)[0].sum()).fallbacks
    assert backends_of(layer, X) == {"cpu"}
    with torch.no_grad():
        assert backends_of(layer.eval(), X) == {"stock"}


def crash(call):
    raise RuntimeError("no luck")


@pytest.mark.parametrize(
    ("name", "spoil", "says"),
    [
        ("forward", lambda call: call.outputs.y.mul_(1.001), "other results"),
        ("forward", lambda call: call.outputs.cn[-1].fill_(torch.nan), "other results"),
        ("backward", lambda call: call.d_inputs.w_hh.mul_(1.001), "other results"),
        ("backward", crash, "failed: no luck"),
    ],
)
def test_a_wrong_kernel_is_dropped_even_inside_a_checkpoint(name, spoil, says, monkeypatch):
    def run():
        x = X.clone().requires_grad_()
        return checkpoint(lambda x: layer(x)[0], x, use_reentrant=True).sum()

    layer, kernel = nn.LSTM(4, 3), backends.kernel("cpu", "lstm")
    honest = getattr(kernel, name)
    monkeypatch.setattr(kernel, name, lambda call: (honest(call), spoil(call)))
    report = iq.accelerate(layer, trial=run)
    assert says in report.fallbacks[""]
    assert not report.trials[""].kept
    assert backends_of(run) == {"stock"}


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")])
def test_a_batch_under_inference_mode_or_autocast(costs, cell, mode):
    def run():
        with mode():
            return layer(X[:, 0])[0].sum()

    layer = nn.utils.parametrizations.weight_norm(getattr(nn, cell.upper())(4, 3), "weight_hh_l0")
    try:
        run()
    except RuntimeError:
        pytest.skip("torch has no bfloat16 LSTM for this processor")
    assert iq.accelerate(layer, trial=run).trials[""].kept


def test_a_loss_in_place_of_a_function_is_refused():
    layer = nn.LSTM(4, 3)
    with pytest.raises(TypeError, match="trial must be a function"):
        iq.accelerate(layer, trial=layer(X)[0].sum())
    assert type(layer) is nn.LSTM
