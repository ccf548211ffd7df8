"""`iq.nn.LSTM` as a module: its attributes, tricks played on its weights, copies and wrappers."""

import copy
import io
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import distributed
from torch.nn.utils import parametrize, prune
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq
from iterqa_fast.ops import crossover
from tests.nn.helpers import accelerated, by_packing, call, compare, outcome, twins
from tests.targets import TARGETS, assert_close

CPU = TARGETS[0]


def test_it_is_an_lstm_with_the_same_parameters_and_initial_values():
    def seeded(kind):
        torch.manual_seed(3)
        return kind(4, 3, 2, True, True, 0.1, True)

    stock, ours = seeded(torch.nn.LSTM), seeded(iq.nn.LSTM)
    assert isinstance(ours, torch.nn.LSTM)
    assert repr(ours) == repr(stock)
    assert ours._all_weights == stock._all_weights
    assert list(ours.state_dict()) == list(stock.state_dict())
    torch.testing.assert_close(ours.all_weights, stock.all_weights, rtol=0, atol=0)


def test_gate_order_flatten_parameters_and_a_direct_forward(target):
    def use(lstm, x):
        lstm.bias_hh_l0.data[3:6] = 5.0  # the forget gate
        lstm.flatten_parameters()
        return lstm.forward(input=x, hx=None)

    compare(target, use, *twins(4, 3, device=target.device), torch.randn(3, 2, 4))


def test_weight_averaging_through_data(target):
    def use(lstm, x):
        with torch.no_grad():
            lstm(x)
        for parameter in lstm.parameters():
            parameter.data = 0.5 * parameter.data.flip(0)
        return lstm(x)

    compare(target, use, *twins(4, 3, device=target.device), torch.randn(3, 2, 4))


@pytest.mark.parametrize("as_attribute", [True, False])
def test_weight_drop_with_two_calls_before_backward(target, as_attribute):
    masks = torch.rand(2, 12, 3) > 0.5
    pair = twins(4, 3, device=target.device)
    for lstm in pair:
        lstm.raw = lstm._parameters.pop("weight_hh_l0")

    def use(lstm, x):
        for mask in masks:
            dropped = lstm.raw * mask.to(x)
            if as_attribute:
                lstm.weight_hh_l0 = dropped
            else:
                lstm._parameters["weight_hh_l0"] = dropped
            yield lstm.forward(x)
        lstm._parameters.pop("weight_hh_l0", None)

    compare(target, use, *pair, torch.randn(2, 2, 4))


def test_weight_drop_through_the_flat_weights(cell):
    def use(layer, x):
        layer._flat_weights[1] = layer.weight_hh_l0 * mask.to(x)
        return layer(x)

    pair = twins(4, 3, cell=cell)
    mask = torch.rand_like(pair[1].weight_hh_l0) > 0.5
    compare(CPU, use, *pair, torch.randn(3, 2, 4))


def test_parametrized_and_pruned_weights(target):
    pair = twins(4, 3, device=target.device)
    for lstm in pair:
        parametrize.register_parametrization(lstm, "weight_ih_l0", torch.nn.Tanh())
        prune.l1_unstructured(lstm, "weight_hh_l0", 0.5)
    compare(target, call, *pair, torch.randn(3, 2, 4))


def test_a_parametrized_layer_can_be_copied_between_training_steps():
    layer = parametrize.register_parametrization(iq.nn.LSTM(4, 3), "weight_hh_l0", torch.nn.Tanh())
    x = torch.randn(3, 2, 4)
    (y := layer(x)[0]).sum().backward()
    assert copy.deepcopy(layer)(x)[0].equal(y)


def test_functional_call():
    def use(lstm, x, weight):
        return torch.func.functional_call(lstm, {"weight_hh_l0": weight}, x)

    compare(CPU, use, *twins(4, 3), torch.randn(3, 2, 4), torch.randn(12, 3))


def test_backward_in_eval_mode(target):
    pair = twins(4, 3, 2, dropout=0.5, device=target.device)
    compare(target, lambda lstm, x: lstm.eval()(x), *pair, torch.randn(3, 2, 4))


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointing_with_dropout(target, reentrant):
    def plain(lstm, x):
        torch.manual_seed(2)
        return lstm(x)[0]

    def recomputed(lstm, x):
        torch.manual_seed(2)
        return checkpoint(lambda x: lstm(x)[0], x, use_reentrant=reentrant)

    lstm, x = iq.nn.LSTM(4, 3, 2, dropout=0.5).to(target.device), torch.randn(2, 2, 4)
    # A GPU's backward pass would recompute on another thread, which has its own back end.
    with target.running("lstm"), torch.autograd.set_multithreading_enabled(False):
        assert_close(outcome(recomputed, lstm, x), outcome(plain, lstm, x))


def test_both_passes_of_a_checkpoint_choose_alike(monkeypatch):
    """With `batch_first`, stock and fused calls draw different dropout masks from one seed."""
    monkeypatch.setattr(crossover, "stock_is_faster", lambda *facts: not facts[-1])
    lstm = iq.nn.LSTM(4, 3, 2, dropout=0.5, batch_first=True)
    x = torch.randn(2, 3, 4, requires_grad=True)
    with iq.ops.record_backends() as used:
        checkpoint(lambda x: lstm(x)[0], x, use_reentrant=True).sum().backward()
    assert used == {"lstm": {"cpu"}}


def unpickled(module):
    file = io.BytesIO()
    torch.save(module, file)
    file.seek(0)
    return torch.load(file, weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, unpickled])
def test_copies_are_fused_independent_and_can_be_restored(duplicate):
    stock = torch.nn.LSTM(4, 3, bidirectional=True)
    ours, x = accelerated(stock), torch.randn(3, 2, 4)
    ours(x)
    twin = duplicate(ours)
    ours.weight_hh_l0.data.zero_()
    compare(CPU, call, stock.double(), twin, x)
    iq.restore(twin)
    assert type(twin) is torch.nn.LSTM


def test_data_parallel():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    stock, ours = twins(4, 3, device=device)
    x = torch.randn(3, 4, 4)
    got = outcome(lambda lstm, x: torch.nn.DataParallel(lstm, dim=1)(x), ours, x)
    assert_close(got, outcome(call, stock, x))


def test_replicas_on_threads_as_data_parallel_makes_them():
    def run(lstm, x):
        replica = lstm._replicate_for_data_parallel()
        for name, parameter in lstm.named_parameters():
            setattr(replica, name, parameter.clone())
        with iq.use_backend("cpu"):
            return replica(x)

    def use(lstm, x):
        with ThreadPoolExecutor(2) as pool:
            return list(pool.map(run, [lstm] * 2, x.chunk(2, 1)))

    stock, ours = twins(4, 3, bidirectional=True)
    x = torch.randn(30, 4, 4)
    assert_close(outcome(use, ours, x), outcome(use, stock, x))


@pytest.mark.skipif(not distributed.is_available(), reason="torch was built without it")
def test_distributed_data_parallel(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    stock, ours = twins(4, 3, 2, bidirectional=True)
    distributed.init_process_group("gloo", (tmp_path / "store").as_uri(), world_size=1, rank=0)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(ours)
        for _ in range(2):  # the second step fails if the first left a gradient unreduced
            x = torch.randn(3, 2, 4)
            compare(CPU, lambda _, x: wrapped(x), stock, ours, x, use_stock=call)
    finally:
        distributed.destroy_process_group()


def test_inference_mode():
    stock, ours = twins(4, 3, bidirectional=True)
    x = torch.randn(3, 2, 4)
    with torch.inference_mode(), CPU.running("lstm"):
        y, _ = ours(x, lengths=[1, 3])
    assert_close({"y": y}, {"y": by_packing(stock, x.double(), [1, 3])[0]})
