"""`iq.quantize`: what it converts, and what the converted layers still do."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import iterqa_fast as iq
from tests.nn.helpers import by_packing, call, states, tensors_in

LENGTHS = torch.tensor([9, 30, 1, 17])
USES = {
    "dense": call,
    "packed": lambda layer, x, *state: by_packing(layer, x, LENGTHS, state),
    "unbatched": lambda layer, x, *state: call(layer, x[:, 0], *(part[:, 0] for part in state)),
}


def quantized(model):
    model = copy.deepcopy(model)
    assert iq.quantize(model).converted
    return model


def assert_near(got, want):
    """Near the float32 result, but rounded."""
    for ours, exact in zip(tensors_in(got), tensors_in(want), strict=True):
        assert (ours.shape, ours.dtype) == (exact.shape, exact.dtype)
        assert 0 < (ours.float() - exact).norm() / exact.norm() < 2e-2


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("options", [{}, {"bidirectional": True, "num_layers": 2}, {"bias": False}])
@pytest.mark.parametrize("package", [nn, iq.nn])
@torch.no_grad()
def test_a_layer_takes_the_stock_calls(package, cell, options, use):
    layer = getattr(package, cell.upper())(37, 50, **options)
    x, state = torch.randn(30, 4, 37), states(cell, len(layer.all_weights), 4, 50)
    ours = quantized(layer)
    ours.flatten_parameters()
    with iq.ops.record_backends() as used:
        got = USES[use](ours, x, *state)
    assert used == {"int8_recurrence": {"cpu"}}
    assert_near(got, USES[use](layer, x, *state))
    assert isinstance(ours, getattr(nn, cell.upper()))
    assert list(ours.parameters()) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_lengths(cell, dtype):
    x = torch.randn(4, 30, 20).to(dtype)
    x[torch.arange(30) >= LENGTHS[:, None]] = torch.nan
    short = getattr(iq.nn, f"Bi{cell.upper()}")(20, 64, num_layers=2).to(dtype)
    assert_near(quantized(short)(x, LENGTHS), short(x, LENGTHS))
    drop_in = getattr(nn, cell.upper())(20, 64, batch_first=True, dtype=dtype)
    ours = quantized(drop_in)
    iq.accelerate(drop_in)
    assert_near(ours(x, lengths=LENGTHS), drop_in(x, lengths=LENGTHS))


@pytest.mark.parametrize("name", ["LSTM", "GRU", "BiLSTM", "BiGRU"])
def test_it_saves_and_loads(name):
    def build():
        return nn.Sequential(getattr(iq.nn, name)(6, 5, num_layers=2))

    def through_a_file(thing, **options):
        torch.save(thing, file := io.BytesIO())
        return torch.load(io.BytesIO(file.getvalue()), **options)

    model, other, x = quantized(build()), quantized(build()), torch.randn(2, 3, 6)
    other.load_state_dict(through_a_file(model.state_dict()))
    pickled = through_a_file(model, weights_only=False)
    for loaded in (other, pickled, copy.deepcopy(model).to("cpu").half()):
        torch.testing.assert_close(loaded(x), model(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    "other",
    [nn.LSTM(19, 12), nn.LSTM(20, 11), nn.GRU(20, 12), nn.LSTM(20, 12, bias=False)],
    ids=str,
)
def test_weights_that_fill_as_many_bytes_do_not_load_into_another_layer(other):
    layer, stored = quantized(other), quantized(nn.LSTM(20, 12)).state_dict()
    before = copy.deepcopy(layer.state_dict())
    assert [x.shape for x in stored.values()] == [x.shape for x in before.values()]
    with pytest.raises(RuntimeError, match=r"size mismatch .* \[4, 20, 12, 1\]"):
        layer.load_state_dict(stored, strict=False)
    torch.testing.assert_close(layer.state_dict(), before)


@pytest.mark.filterwarnings("ignore::iterqa_fast.ops.FallbackWarning", "ignore::DeprecationWarning")
def test_it_is_exported_and_mapped_without_gradients():
    layer, x = quantized(nn.GRU(6, 5)), torch.randn(2, 3, 6)
    with pytest.raises(RuntimeError, match="no derivatives"):
        torch.vmap(layer)(x)
    with torch.no_grad():
        want = layer(x[1])
        assert_near(tuple(part[1] for part in torch.vmap(layer)(x)), want)
        exported = torch.export.export(layer, (x[0],), strict=True).module()
        torch.testing.assert_close(exported(x[1]), want)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", ["LSTM", "BiGRU"])
def test_a_backward_pass_is_refused(name, compiled):
    layer, head = quantized(getattr(iq.nn, name)(6, 5)), nn.Linear(1, 1)
    run = torch.compile(layer, backend="aot_eager") if compiled else layer
    y = tensors_in(run(torch.randn(2, 3, 6)))[0].relu_()
    with pytest.raises(RuntimeError, match="a quantised layer has no backward pass"):
        head(y[..., :1]).sum().backward()


@torch.no_grad()
def test_it_compiles_whole_for_inference():
    layer, x = quantized(iq.nn.BiLSTM(6, 5)), torch.randn(4, 30, 6)
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x, LENGTHS), layer(x, LENGTHS))


@torch.no_grad()
def test_a_parametrized_weight_is_taken_at_its_value():
    layer, x = parametrizations.weight_norm(nn.LSTM(20, 30), "weight_hh_l0"), torch.randn(9, 20)
    layer.parametrizations.weight_hh_l0.original0.mul_(2)
    ours = quantized(layer)
    assert_near(ours(x), layer(x))
    stored = pickle.loads(pickle.dumps(ours)).state_dict()
    assert list(stored) == ["int8_ih_l0", "int8_hh_l0", "int8_sizes"]


def test_the_report_says_why_a_layer_is_left():
    class Own(nn.GRU):
        pass

    reasons = {
        "subclass": Own(2, 2),
        "proj_size": nn.LSTM(2, 3, proj_size=2),
        "no int8 LSTMCell": nn.LSTMCell(2, 2),
        "no int8 MatchLSTM": iq.nn.MatchLSTM(2, 2),
        "set by a hook": prune.l1_unstructured(nn.LSTM(2, 2), "weight_hh_l0", 0.5),
        "are on meta": nn.GRU(2, 2, device="meta"),
        "quantised already": quantized(nn.LSTM(2, 2)),
    }
    model = nn.ModuleDict({**reasons, "plain": nn.GRU(2, 2)})
    iq.accelerate(model["plain"])
    report = iq.quantize(model)
    assert report.converted == ["plain"]
    assert "runs in int8 on the cpu kernel" in str(report)
    assert all(words in report.left[words] for words in reasons)
    for undo_or_redo in (iq.restore, iq.accelerate):
        assert "quantised" in undo_or_redo(model).left["plain"]


def test_a_weight_that_is_not_finite_leaves_the_whole_model_as_it_was():
    model = nn.Sequential(nn.LSTM(2, 2), nn.GRU(2, 2))
    model[1].weight_hh_l0.data[0, 0] = torch.inf
    with pytest.raises(ValueError, match="weight_hh_l0 of 1 is not finite"):
        iq.quantize(model)
    assert type(model[0]) is nn.LSTM
    assert len(list(model.parameters())) == 8


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (torch.zeros(1, 2, 5), r"must have shape \[1, 2, 6\]"),  # which fills as many bytes
        (torch.zeros(1, 2, 6, dtype=torch.int64), "floating-point"),
        (torch.zeros(1, 2, 6, device="meta"), "made for the CPU"),
    ],
)
def test_bad_input(x, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        quantized(iq.nn.BiLSTM(6, 5))(x)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_and_a_cast_of_the_integers_are_refused():
    layer, x = quantized(nn.GRU(6, 5)), torch.zeros(1, 2, 6)
    with pytest.raises(RuntimeError, match="cannot trace a quantised layer"):
        torch.jit.trace(layer, x)
    with pytest.raises(TypeError, match="must stay int8"):
        layer.type(torch.FloatTensor)(x)


def test_a_buffer_of_another_size_never_reaches_the_kernel():
    layer = quantized(iq.nn.BiLSTM(6, 5))
    layer.int8_hh_l0 = layer.int8_hh_l0[:1]
    with pytest.raises(RuntimeError, match=r"from_h must be torch\.int8 of shape"):
        layer(torch.zeros(1, 2, 6))
