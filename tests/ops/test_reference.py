"""The references and the stock fallback, against torch's own layers and brute force."""

import itertools

import pytest
import torch
from torch.nn.functional import cross_entropy, scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode

import iterqa_fast as iq
from iterqa_fast.ops import cells, layout, stock
from iterqa_fast.ops._dispatch import backends
from iterqa_fast.ops.layout import ragged
from iterqa_fast.ops.recurrence import recurrence
from tests.nn.helpers import by_packing, outcome
from tests.nn.test_layers import P_LENGTHS, Q_LENGTHS, D, M, match_lstm, one_by_one, texts
from tests.targets import assert_close, padded

pytestmark = pytest.mark.filterwarnings("ignore::iterqa_fast.ops.FallbackWarning")
EXACT = 1e-12


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.names.add(operator.overloadpacket.__name__)
        return operator(*args, **(kwargs or {}))


@pytest.fixture(params=[True, False], ids=["lengths on the host", "as on a GPU"])
def _readable(request, monkeypatch):
    if not request.param:
        monkeypatch.setattr(stock, "readable", lambda lengths: False)


@pytest.mark.usefixtures("_readable")
@pytest.mark.parametrize(("backend", "runs"), [("reference", "reference"), ("auto", "stock")])
@pytest.mark.parametrize(("bidirectional", "bias"), [(True, True), (False, False)])
@pytest.mark.parametrize("final_states", [True, False])
@pytest.mark.parametrize("cell", [cells.LSTM, cells.GRU], ids=["lstm", "gru"])
def test_recurrence(cell, backend, runs, bidirectional, bias, final_states):
    lengths, kind = torch.tensor([2, 4, 1]), getattr(torch.nn, cell.name.upper())
    twin = kind(5, 3, 1, bias, True, bidirectional=bidirectional).double()
    state = torch.randn(len(cell.state), 1 + bidirectional, 3, 3)
    inputs = padded(lengths.tolist(), 5, 5)[0], *state

    def ours(layer, x, *state):
        at = layout.grid(3, 5, lengths)
        return recurrence(cell, x, at, layer.all_weights, state, final_states=final_states)

    def theirs(layer, x, *state):
        return by_packing(layer, x, lengths, state)[: 2 if final_states else 1]

    with iq.use_backend(backend), iq.ops.record_backends() as used:
        assert_close(outcome(ours, twin, *inputs), outcome(theirs, twin, *inputs), EXACT)
    assert used == {cell.name: {runs}}


@pytest.mark.parametrize("kind", [iq.nn.BiLSTM, iq.nn.BiGRU])
def test_the_stock_path_keeps_autocasts_dtype_and_never_sorts_in_backward(kind, monkeypatch):
    monkeypatch.setattr(backends.kernel("cpu", "lstm"), "refusal", lambda *call: "too wide")
    layer, at = kind(5, 3), ragged(torch.tensor([2, 4, 1]), 4, 9)
    with torch.autocast("cpu", torch.bfloat16), Operators() as seen:
        y = layer.on_rows(torch.randn(9, 5, requires_grad=True), at.layout)
        y.sum().backward()
    assert y.dtype == torch.bfloat16
    assert "scatter" in seen.names
    assert not {"index_put", "index_put_", "_index_put_impl_", "index_add"} & seen.names

    def cudnn(*arguments):
        assert not torch.is_autocast_enabled("cpu"), "it would make bfloat16 into float16"
        return cells.LSTM.stock(*arguments)

    weights = [[w.bfloat16() for w in torch.nn.LSTM(5, 3).all_weights[0]]]
    call = torch.ones(1, 2, 5).bfloat16(), layout.grid(1, 2, torch.tensor([2])), weights
    with torch.autocast("cpu", torch.bfloat16):
        stock.recurrence(cells.LSTM._replace(stock=cudnn), *call, (y.new_zeros(1, 1, 3),) * 2, True)


@pytest.mark.usefixtures("_readable")
@pytest.mark.parametrize(("lengths", "steps"), [([3, 0, 1], 3), ([0, 0], 2), ([0], 0), ([], 4)])
def test_the_stock_lstm_takes_empty_sequences(lengths, steps):
    def use(layer, x, *state):
        weights = [list(layer.parameters())[k : k + 4] for k in (0, 4)]
        return layer(x, lengths), iq.ops.lstm(x, weights, lengths, state)

    layer = iq.nn.BiLSTM(5, 3).double()
    inputs = padded(lengths, steps, 5)[0], *torch.randn(2, 2, len(lengths), 3)
    with iq.use_backend("reference"):
        want = outcome(use, layer, *inputs)
    assert_close(outcome(use, layer, *inputs), want, EXACT)


def test_attention():
    p, q, p_values, q_values = (torch.randn(2, n, 6).double() for n in (5, 4, 5, 4))
    p_bias, q_bias = torch.randn(2, 5).double(), torch.randn(2, 4).double()
    p_mask, q_mask = torch.tensor([[1, 0, 1, 1, 0], [1] * 5]), torch.tensor([[0, 1, 1, 0], [1] * 4])
    extras = {"p_values": p_values, "q_values": q_values, "p_bias": p_bias, "q_bias": q_bias}
    with iq.use_backend("reference"):
        got = iq.ops.attention(p, q, p_mask, q_mask, **extras, scale=0.3, row_max=True)

    over_p, over_q = (p_bias + p_mask.log())[:, None], (q_bias + q_mask.log())[:, None]
    c_p = scaled_dot_product_attention(p, q, q_values, over_q, scale=0.3) * p_mask[..., None]
    c_q = scaled_dot_product_attention(q, p, p_values, over_p, scale=0.3) * q_mask[..., None]
    row_max = ((0.3 * p @ q.mT + over_q).amax(2) + p_bias) * p_mask
    torch.testing.assert_close(got, (c_p, c_q, row_max))


def test_match_lstm():
    def use(layer, p, q):
        y, alpha = layer(p, q, P_LENGTHS, Q_LENGTHS, return_weights=True)
        return y, alpha.flatten(2)

    layer, (p, q, *_) = iq.nn.MatchLSTM(D, 3).double(), texts()
    with iq.use_backend("reference"):
        got = outcome(use, layer, p, q)
    assert_close(got, outcome(one_by_one(match_lstm, [M, M]), layer, p, q), EXACT)


def test_span_loss():
    (start, mask), (end, _) = padded([4, 2, 3], 5), padded([4, 2, 3], 5)
    starts, ends = torch.tensor([1, 0, -100]), torch.tensor([3, 1, -100])
    with iq.use_backend("reference"):
        got = iq.ops.span_loss(start, end, starts, ends, mask)
    start, end = (x.masked_fill(~mask, -torch.inf) for x in (start, end))
    torch.testing.assert_close(got, cross_entropy(start, starts) + cross_entropy(end, ends))


def test_best_spans():
    start, end = torch.randint(3, (2, 20, 7)).float()
    mask = torch.rand(20, 7) > 0.4
    with iq.use_backend("reference"):
        got = iq.ops.best_spans(start, end, mask, max_len=3, top_k=5)
    for b in range(20):
        pairs = itertools.product(mask[b].nonzero().flatten().tolist(), repeat=2)
        spans = [(i, j, float(start[b, i] + end[b, j])) for i, j in pairs if 0 <= j - i < 3]
        want = sorted(spans, key=lambda span: -span[2]) + [(-1, -1, -torch.inf)] * 5
        assert list(zip(*(x[b].tolist() for x in got))) == want[:5]
