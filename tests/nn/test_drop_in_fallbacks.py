"""The calls that `iq.nn.LSTM` leaves to `torch.nn.LSTM`, and those that both refuse."""

import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pack_sequence
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from iterqa_fast.ops import FallbackWarning, cells, crossover, layout, recurrence
from iterqa_fast.ops._dispatch import backends, precision
from iterqa_fast.ops.stock import _as_cudnn_lays_them_out
from tests.nn.helpers import by_packing, call, outcome, twins
from tests.targets import assert_close, padded

pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


@pytest.fixture(autouse=True)
def _nothing_announced(monkeypatch):
    monkeypatch.setattr(backends, "_announced", set())


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize("cause", ["proj_size", "float64", "too wide"])
def test_what_no_kernel_serves_goes_to_stock_with_one_warning(cause, batch_first, monkeypatch):
    projection = 2 if cause == "proj_size" else 0
    stock, ours = twins(4, 3, 2, batch_first=batch_first, bidirectional=True, proj_size=projection)
    if cause == "float64":
        ours.double()
    if cause == "too wide":
        monkeypatch.setattr(backends.kernel("cpu", "lstm"), "refusal", lambda *call: "too wide")
    lengths = [2, 4, 1]
    holed = padded(lengths, 5, 4)[0] if batch_first else padded(lengths, 5, 4)[0].transpose(0, 1)
    state = torch.randn(4, 3, projection or 3), torch.randn(4, 3, 3)

    def packs(lstm, x, *state):
        return by_packing(lstm, x, lengths, state or None)

    def with_lengths(lstm, x, *state):
        return lstm(x, state or None, lengths=lengths)

    cases = [
        (call, call, [holed.nan_to_num(), *state]),
        (call, call, [torch.randn(5, 4)]),
        (packs, packs, [holed, *state]),
        (with_lengths, packs, [holed, *state]),
        (with_lengths, packs, [holed]),
    ]
    with pytest.warns(FallbackWarning, match=cause) as caught, iq.ops.record_backends() as used:
        got = [outcome(use, ours, *inputs) for use, _, inputs in cases]
    assert sum(warning.category is FallbackWarning for warning in caught) == 1
    assert used == {"lstm": {"stock"}}
    for result, (_, use, inputs) in zip(got, cases):
        assert_close(result, outcome(use, stock, *inputs))
    with iq.use_backend("cpu"), pytest.raises(RuntimeError, match=cause):
        outcome(packs, ours, holed)


def test_proj_size_with_lengths_multiplies_no_padding():
    def counted(**lengths):
        with FlopCounterMode(display=False) as counter:
            lstm(x, **lengths)[0].sum().backward()
        return counter.get_total_flops()

    lstm, x = iq.nn.LSTM(4, 3, proj_size=2, bidirectional=True), torch.randn(8, 2, 4)
    with pytest.warns(FallbackWarning):
        assert counted(lengths=[8, 2]) == pytest.approx(counted() * 10 / 16, rel=0.05)


def test_another_device_goes_to_stock():
    lstm = iq.nn.LSTM(4, 3, device="meta")
    with pytest.warns(FallbackWarning, match="no kernels for meta tensors"):
        assert lstm(torch.empty(5, 2, 4, device="meta"))[0].shape == (5, 2, 3)


def test_where_stock_is_faster_auto_uses_it_in_silence(monkeypatch):
    asked = []

    def stock_is_faster(cell, device, dtype, hidden, at, *facts):
        asked.append((device, hidden, at.steps, *facts))
        return True

    monkeypatch.setattr(crossover, "stock_is_faster", stock_is_faster)
    stock, ours = twins(4, 3, batch_first=True)
    x, cpu = torch.randn(2, 5, 4), torch.device("cpu")
    with warnings.catch_warnings(action="error"), iq.ops.record_backends() as used:
        assert_close(outcome(call, ours, x), outcome(call, stock, x))
        with torch.no_grad():
            torch.testing.assert_close(ours.eval()(x, lengths=[1, 4]), by_packing(ours, x, [1, 4]))
    assert used == {"lstm": {"stock"}}
    with iq.use_backend("cpu"), iq.ops.record_backends() as used:
        ours(x)
    assert used == {"lstm": {"cpu"}}
    sizes = [(5, True, True), (5, False, False), (4, False, False)]
    assert asked == [(cpu, 3, *rest) for rest in sizes]


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("hidden", [50, 100, 128])
def test_a_batch_of_passages_is_never_left_to_stock(device, hidden):
    layer = (cells.LSTM, torch.device(device), torch.float32, hidden)
    assert not crossover.stock_is_faster(*layer, layout.grid(256, 300), False, True)


@pytest.mark.parametrize(
    ("name", "hidden", "steps", "dense", "trains", "leaves"),
    [
        ("LSTM", 512, 100, True, True, False),
        ("LSTM", 513, 100, True, False, True),
        ("LSTM", 513, 1, True, False, False),
        ("LSTM", 513, 100, False, True, False),
        ("GRU", 513, 100, True, True, False),
        ("GRU", 513, 1, True, True, True),
    ],
)
def test_which_wide_calls_a_cpu_leaves_to_stock(name, hidden, steps, dense, trains, leaves):
    layer = (getattr(cells, name), torch.device("cpu"), torch.float32, hidden)
    assert crossover.stock_is_faster(*layer, layout.grid(4, steps), dense, trains) == leaves


@pytest.mark.parametrize(
    ("batch", "cudnn", "matmul", "leaves"),
    [
        (128, True, False, True),
        (127, True, False, False),
        (128, True, True, False),
        (128, False, False, False),
    ],
)
def test_a_large_dense_batch_goes_to_cudnn_if_that_alone_may_use_tf32(batch, cudnn, matmul, leaves):
    call = (cells.GRU, torch.device("cuda"), torch.float32, 50, layout.grid(batch, 9), True, True)
    with precision.tf32(torch.backends.cudnn.rnn, cudnn), precision.matmul_tf32(matmul):
        assert crossover.stock_is_faster(*call) == leaves


@pytest.mark.parametrize(("lengths", "backend"), [(None, "stock"), ([2], "cpu")])
def test_a_wide_layer_leaves_only_dense_input_to_stock(lengths, backend):
    with iq.ops.record_backends() as used:
        iq.nn.LSTM(2, 600)(torch.zeros(9, 1, 2), lengths=lengths)
    assert used == {"lstm": {backend}}


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_records_the_stock_lstm():
    lstm, x = iq.nn.LSTM(4, 3), torch.randn(7, 2, 4)
    with torch.no_grad(), pytest.warns(FallbackWarning, match="torch.jit.trace"):
        traced = torch.jit.trace(lstm, torch.randn(5, 2, 4))
    torch.testing.assert_close(traced(x), lstm(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_function_transforms_and_forward_mode_get_right_derivatives(monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # it has no forward mode
    lstm, x = iq.nn.LSTM(4, 3).requires_grad_(False), torch.randn(5, 2, 4)
    leaf = x.clone().requires_grad_()
    (want,) = torch.autograd.grad(lstm(leaf)[0].sum(), leaf)
    with pytest.warns(FallbackWarning, match="torch.func"):
        torch.testing.assert_close(torch.func.grad(lambda x: lstm(x)[0].sum())(x), want)
    with pytest.warns(FallbackWarning, match="forward-mode"), forward_ad.dual_level():
        slope = forward_ad.unpack_dual(lstm(forward_ad.make_dual(x, x))[0].sum()).tangent
    torch.testing.assert_close(slope, (want * x).sum())


def test_a_gradient_penalty_and_a_vectorised_jacobian_have_the_stock_values(cell):
    def penalty(layer, x):
        return torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)

    def jacobian(layer, x):
        return torch.autograd.functional.jacobian(lambda x: layer(x)[0], x, vectorize=True)

    stock, ours = twins(4, 3, 2, bidirectional=True, cell=cell)
    x = torch.randn(5, 2, 4)
    with iq.use_backend("cpu"):
        assert_close(outcome(penalty, ours, x), outcome(penalty, stock, x))
        assert_close({"J": jacobian(ours, x)}, {"J": jacobian(stock, x.double())})


X, H = torch.zeros(5, 2, 4), torch.zeros(1, 2, 3)
PACK = pack_sequence([X[:, 0], X[:2, 1]])
REFUSED_BY_BOTH = {
    "1D": ((X[0, 0],), "2D or 3D; got 1D"),
    "4D": ((X[None],), "2D or 3D; got 4D"),
    "features": ((X[..., :3],), "Expected 4, got 3"),
    "no steps": ((X[:0],), "at least 1"),
    "float64": ((X.double(),), r"dtype \(torch.float64\) .* dtype \(torch.float32\)"),
    "ids": ((X.long(),), r"input dtype \(torch.int64\)"),
    "batch of h": ((X, (H[:, :1], H)), r"hidden\[0\] size \(1, 2, 3\), got \[1, 1, 3\]"),
    "width of c": ((X, (H, H[..., :2])), r"hidden\[1\] size \(1, 2, 3\), got \[1, 2, 2\]"),
    "batch-first hx": ((X, (H.transpose(0, 1),) * 2), "whatever batch_first says"),
    "unbatched hx": ((X, (H[0], H[0])), r"got \[2, 3\]"),
    "batched hx": ((X[:, 0], (H, H)), r"size \(1, 3\), got \[1, 2, 3\]"),
    "dtype of hx": ((X, (H, H.double())), r"hx\[1\] is torch.float64"),
    "device of hx": ((X, (H.to("meta"), H)), r"hx\[0\] .* on meta"),
}


@pytest.mark.parametrize(("arguments", "message"), REFUSED_BY_BOTH.values(), ids=REFUSED_BY_BOTH)
def test_what_stock_refuses_raises_the_same_type(arguments, message):
    with pytest.raises((ValueError, RuntimeError)) as stock:
        torch.nn.LSTM(4, 3)(*arguments)
    with pytest.raises(stock.type, match=message), warnings.catch_warnings(action="error"):
        iq.nn.LSTM(4, 3)(*arguments)


def pack_of(batch_sizes):
    return PackedSequence(PACK.data, torch.tensor(batch_sizes))


REFUSED = {
    "a list": ((X.tolist(),), {}, "tensor or a PackedSequence; got list"),
    "another device": ((X.to("meta"),), {}, "on meta but the weights"),
    "h alone": ((X, H), {}, r"pair of tensors \(h0, c0\); got Tensor"),
    "three states": ((X, (H, H, H)), {}, r"got \(Tensor, Tensor, Tensor\)"),
    "no c": ((X, (H, None)), {}, r"got \(Tensor, NoneType\)"),
    "too long": ((X,), {"lengths": [6, 1]}, r"padded length 5; got lengths\[0\] = 6"),
    "negative": ((X,), {"lengths": [1, -1]}, r"lengths\[1\] = -1"),
    "too few": ((X,), {"lengths": [1]}, r"lengths must have shape \[2\]"),
    "both": ((PACK,), {"lengths": [5, 2]}, "its own lengths"),
    "packed hx": ((PACK, (H[:, :1], H[:, :1])), {}, r"hidden\[0\] size \(1, 2, 3\)"),
    "packed features": ((pack_sequence([X[:, 0, :3]]),), {}, "Expected 4, got 3"),
    "packed 3D": ((pack_sequence([X]),), {}, "data must be 2D"),
    "overlong pack": ((pack_padded_sequence(X, [7, 2]),), {}, "add up to 9 but its data has 7"),
    "growing pack": ((pack_of([3, 4]),), {}, "never grow"),
    "negative pack": ((pack_of([8, -1]),), {}, "positive"),
    "float pack": ((pack_of([3.5, 3.5]),), {}, "int64"),
    "indices": ((PACK._replace(sorted_indices=torch.tensor([0])),), {}, "holds 2 sequences"),
}


@pytest.mark.parametrize("stock", [False, True], ids=["fused", "stock"])
@pytest.mark.parametrize(("arguments", "keywords", "message"), REFUSED.values(), ids=REFUSED)
def test_bad_calls_are_explained(arguments, keywords, message, stock, monkeypatch):
    monkeypatch.setattr(crossover, "stock_is_faster", lambda *facts: stock)
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        iq.nn.LSTM(4, 3)(*arguments, **keywords)


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize(
    ("lengths", "offsets"),
    [(None, [[0, 48, 168, 180, 84, 132, 192, 204]]), ([2, 1], 2 * [[0, 48, 84, 96]])],
)
def test_cudnn_gets_the_weights_in_one_buffer_of_its_own_order(lengths, offsets, monkeypatch):
    calls = []

    def lstm(x, state, weights, *options):
        assert len({id(w._base) for w in weights}) == 1
        calls.append([w.storage_offset() for w in weights])
        return torch.lstm(x, state, weights, *options)

    layer = iq.nn.BiLSTM(4, 3)
    weights = list(layer.parameters())
    assert all(map(torch.equal, _as_cudnn_lays_them_out(weights), weights))
    monkeypatch.setattr(iq.nn.BiLSTM, "_cell", cells.LSTM._replace(stock=lstm))
    layer.to("meta")(torch.ones(2, 2, 4, device="meta"), lengths).sum().backward()
    assert calls == offsets
    assert all(w.grad is not None for w in layer.parameters())


def test_cudnn_finds_zeros_where_a_layer_has_no_biases():
    """torch tells it of two biases for each direction in any case, and refuses a shorter buffer."""
    weights = list(torch.nn.GRU(4, 3, bias=False, bidirectional=True).parameters())
    rest = _as_cudnn_lays_them_out(weights)[0]._base[sum(w.numel() for w in weights) :]
    assert len(rest) >= 2 * 2 * 9
    assert not rest.any()


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize("lengths", [None, [2, 1]])
def test_cudnn_gets_a_learned_initial_state_in_contiguous_memory(lengths, monkeypatch):
    def gru(x, h, *rest):
        contiguous.append(h.is_contiguous())
        return torch.gru(x, h, *rest)

    contiguous, weights = [], torch.nn.GRU(4, 3, device="meta").all_weights
    monkeypatch.setattr(recurrence, "GRU", cells.GRU._replace(stock=gru))
    x, h = torch.ones(2, 2, 4, device="meta"), torch.ones(3, device="meta").expand(1, 2, 3)
    iq.ops.gru(x, weights, lengths, h)
    assert contiguous == [True]
