import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import iterqa_fast as iq
from examples import accelerate_bidaf as example
from tests.nn.helpers import accelerated, call, compare
from tests.targets import TARGETS

CPU = TARGETS[0]


class Custom(nn.LSTM):
    pass


def zoo():
    patched, shared = nn.LSTM(4, 3), nn.LSTM(4, 3)
    patched.forward = functools.partial(patched.forward)
    return nn.ModuleDict(
        {
            "stack": nn.ModuleList([shared, nn.Linear(3, 3), shared]),
            "projected": nn.LSTM(4, 3, proj_size=2),
            "precise": nn.LSTM(4, 3).double(),
            "gru": nn.GRU(4, 3),
            "cell": nn.LSTMCell(4, 3),
            "custom": Custom(4, 3),
            "patched": patched,
            "ours": iq.nn.LSTM(4, 3),
        }
    )


def test_the_report_says_what_was_converted_and_what_was_left():
    report = iq.accelerate(zoo())
    assert report.converted == ["stack.0", "projected", "precise", "gru"]
    assert list(report.left) == ["cell", "custom", "patched", "ours"]
    assert list(report.fallbacks) == ["projected", "precise"]
    title, *lines = str(report).splitlines()
    assert title == "4 layers converted (2 will run as before), 4 left"
    words = ["cpu kernel", "proj_size", "float64"]
    words += ["cpu kernel", "LSTMCell", "subclass", "replaced", "already"]
    assert all(word in line for word, line in zip(words, lines[:8], strict=True))
    assert ["lengths=" in line for line in report.advice] == [True, False, False]
    assert "iq.ops.scan" in report.advice[1]
    assert not iq.accelerate(iq.nn.Recurrent(nn.GRUCell(4, 3))).advice


def test_the_report_follows_the_crossover():
    report = iq.accelerate(nn.ModuleList([nn.LSTM(4, 513), nn.GRU(4, 513)]))
    assert report.runs["0"].startswith("runs on the cpu kernel only for packed input")
    assert report.runs["1"] == "runs on the cpu kernel"


@pytest.mark.parametrize(("backend", "says"), [("reference", "reference"), ("cuda", "will raise")])
def test_the_report_follows_a_named_back_end(backend, says):
    with iq.use_backend(backend):
        assert says in iq.accelerate(nn.GRU(4, 3)).runs[""]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_report_offers_dropout_only_where_it_gains(device):
    model = nn.Sequential(nn.Linear(2, 2, device=device), nn.Dropout())
    assert ("dropout=True" in str(iq.accelerate(model))) == (device == "cpu")
    report = iq.accelerate(model, dropout=True)
    assert (report.converted, report.advice) == (["1"], [])
    assert ("torch's own dropout" in report.runs["1"]) == (device != "cpu")


def test_restore_undoes_exactly_what_accelerate_did():
    def description():
        return [(module, type(module), list(vars(module))) for module in model.modules()]

    model = zoo()
    before = description()
    converted = iq.accelerate(model).converted
    assert all(type(model.get_submodule(name)) in (iq.nn.LSTM, iq.nn.GRU) for name in converted)
    assert iq.accelerate(model).converted == []
    report = iq.restore(model)
    assert (report.converted, list(report.left)) == (converted, ["ours"])
    assert str(report).startswith("4 layers restored, 1 left")
    assert description() == before
    assert iq.restore(model).converted == []


def test_a_bare_lstm_a_model_without_one_and_something_else():
    lines = str(iq.accelerate(nn.LSTM(4, 3))).splitlines()
    assert lines[:2] == ["1 layer converted, 0 left", "  (the model)  runs on the cpu kernel"]
    assert str(iq.accelerate(nn.Linear(4, 3))) == "0 layers converted, 0 left"
    for swap in (iq.accelerate, iq.restore):
        with pytest.raises(TypeError, match="Module; got OrderedDict"):
            swap(nn.Linear(4, 3).state_dict())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_scripted_lstm_is_left():
    model = nn.Sequential(torch.jit.script(nn.LSTM(4, 3)))
    assert "TorchScript" in iq.accelerate(model).left["0"]


def test_parameters_hooks_keys_and_the_optimiser_survive():
    model, calls = nn.Sequential(nn.LSTM(4, 3, 2)).eval(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model[0].register_forward_pre_hook(lambda *_: calls.append("before"))
    model[0].register_forward_hook(lambda *_: calls.append("after"))
    model[0].weight_hh_l0.register_hook(lambda _: calls.append("gradient"))
    parameters, saved = list(model.parameters()), copy.deepcopy(model.state_dict())

    iq.accelerate(model)
    with CPU.running("lstm"):
        model(torch.randn(5, 2, 4))[0].sum().backward()
    optimizer.step()

    assert calls == ["before", "after", "gradient"]
    assert not model[0].training
    assert all(a is b for a, b in zip(parameters, model.parameters(), strict=True))
    assert list(model.state_dict()) == list(saved)
    assert not any(torch.equal(x, saved[name]) for name, x in model.state_dict().items())


def test_a_parametrized_lstm_is_converted_and_its_copies_are_not():
    stock = parametrize.register_parametrization(nn.LSTM(4, 3), "weight_hh_l0", nn.Tanh())
    with torch.no_grad():
        stock.flatten_parameters()
        ours = accelerated(stock)
    assert isinstance(ours, iq.nn.LSTM)
    assert not isinstance(stock, iq.nn.LSTM)
    compare(CPU, call, stock.double(), ours, torch.randn(5, 2, 4))
    iq.restore(ours)
    assert not isinstance(ours, iq.nn.LSTM)
    iq.accelerate(ours)
    parametrize.remove_parametrizations(ours, "weight_hh_l0")
    assert type(ours) is iq.nn.LSTM


def small_batch(seed):
    batch = example.make_batch(seed, size=3, longest=12 + seed % 3)
    batch.passages[0, 9:] = example.PAD
    batch.starts[0] = batch.ends[0] = 4
    return batch


@pytest.mark.parametrize(
    ("pack", "make_batch"),
    [
        pytest.param(True, small_batch, id="packed"),
        pytest.param(False, small_batch, id="dense"),
        pytest.param(True, example.make_batch, id="full size", marks=pytest.mark.slow),
    ],
)
def test_the_example_trains_as_it_did_and_checkpoints_go_both_ways(pack, make_batch):
    def losses(model, seeds):
        optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
        return torch.stack([example.train_step(model, optimizer, make_batch(k)) for k in seeds])

    close = functools.partial(torch.testing.assert_close, rtol=0, atol=1e-4)
    stock = example.BiDAF(dropout=0.0, pack=pack)
    fast = accelerated(stock)
    with iq.ops.record_backends() as used:
        close(losses(fast, range(30)), losses(stock, range(30)))
    assert used == {"lstm": {"cpu"}}

    new_stock = example.BiDAF(dropout=0.0, pack=pack)
    new_fast = accelerated(new_stock)
    new_stock.load_state_dict(fast.state_dict())
    new_fast.load_state_dict(stock.state_dict())
    close(losses(new_stock, [30]), losses(fast, [30]))
    close(losses(new_fast, [30]), losses(stock, [30]))


def test_the_examples_batches_have_squads_lengths():
    batch = example.make_batch(0, size=2000)
    passages, questions = ((ids != example.PAD).sum(1) for ids in batch[:2])
    assert abs(passages.median() - 131) <= 3
    assert (passages.max(), questions.median()) == (300, 11)
    assert ((batch.starts <= batch.ends) & (batch.ends < passages)).all()


def test_the_example_runs(capsys):
    example.main(["--steps", "1", "--batch-size", "2", "--device", "cpu"])
    title, *_, stock, fast, _ = capsys.readouterr().out.splitlines()
    assert title == "3 layers converted, 0 left"
    assert float(fast.split()[-1]) == pytest.approx(float(stock.split()[-1]), abs=2e-4)
