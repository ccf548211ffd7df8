"""The layers against the papers' formulas, written out for one unpadded example at a time."""

import contextlib
import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from iterqa_fast.ops.layout import ragged
from tests.nn.helpers import by_packing, compare, outcome
from tests.targets import assert_close, padded, targets_of

P_LENGTHS, Q_LENGTHS, M, N, D = [4, 2], [1, 3], 5, 4, 6
VARIANTS = ["original", "context-product", "coattention"]


def texts(p_lengths=P_LENGTHS, q_lengths=Q_LENGTHS, width=D):
    (p, p_mask), (q, q_mask) = padded(p_lengths, M, width), padded(q_lengths, N, width)
    return p, q, p_mask, q_mask


def one_by_one(formula, steps):
    """Apply `formula(layer, p, q)` to each example's real tokens, and pad its k-th result."""

    def use(layer, p, q):
        examples = zip(p, q, P_LENGTHS, Q_LENGTHS)
        results = zip(*[formula(layer, p[:m], q[:n]) for p, q, m, n in examples])
        return [
            torch.stack([pad(y, (0, 0, 0, rows - len(y))) for y in ys])
            for ys, rows in zip(results, steps, strict=True)
        ]

    return use


def widened(weights):
    return pad(weights, (0, N - weights.shape[-1]))


def check_attention(target, layer, formula, steps):
    p, q, *masks = texts()
    masks = [mask.to(target.device) for mask in masks]
    exact, layer = copy.deepcopy(layer).double(), layer.to(target.device)
    like = torch.zeros(1, device=target.device)
    with target.running("attention"):
        got = outcome(
            lambda layer, p, q: layer(p, q, *masks, return_weights=True), layer, p, q, like=like
        )
    assert_close(got, outcome(one_by_one(formula, steps), exact, p, q, like=like.cpu().double()))


def test_bilstm_is_a_packed_stock_lstm(target):
    stock = nn.LSTM(D, 3, 2, batch_first=True, bidirectional=True)
    ours = iq.nn.BiLSTM(D, 3, 2).to(target.device)
    ours.load_state_dict(stock.state_dict())
    assert not isinstance(ours, nn.LSTM)
    assert list(ours.state_dict()) == list(stock.state_dict())
    compare(
        target,
        lambda lstm, x: lstm(x, P_LENGTHS),
        stock.double(),
        ours,
        texts()[0],
        use_stock=lambda lstm, x: by_packing(lstm, x, P_LENGTHS)[0],
    )


@iq.use_backend("cpu")  # a named back end draws torch's masks
def test_bilstm_drops_out_between_layers_only():
    def seeded(layer, x):
        torch.manual_seed(4)
        return layer(x)

    def by_hand(x):
        for k in range(3):
            x = iq.ops.dropout(x, 0.5, ours.training and k > 0)
            x = iq.ops.lstm(x, stock.all_weights[2 * k : 2 * k + 2])[0]
        return x

    stock = nn.LSTM(D, 3, 3, batch_first=True, bidirectional=True)
    ours, x = iq.nn.BiLSTM(D, 3, 3, dropout=0.5), torch.randn(1, M, D)
    ours.load_state_dict(stock.state_dict())
    for training in (True, False):
        torch.testing.assert_close(seeded(ours.train(training), x), seeded(by_hand, x))


@pytest.mark.parametrize(("scale", "second_level"), [(1.0, False), (0.4, True)])
def test_coattention(target, scale, second_level):
    def formula(layer, p, q):
        affinity = scale * p @ q.T
        over_q, over_p = affinity.softmax(1), affinity.softmax(0)
        c_q = over_p.T @ p
        c_p = over_q @ (torch.cat([q, c_q], 1) if second_level else q)
        return c_p, c_q, widened(over_q), widened(over_p)

    layer = iq.nn.CoAttention(scale=scale, second_level=second_level)
    check_attention(target, layer, formula, [M, N, M, M])


def bidaf(layer, p, q, keys=None):
    p_keys, q_keys = keys or (p, q)
    rows, columns = torch.broadcast_tensors(p_keys[:, None], q_keys[None])
    similarity = torch.cat([rows, columns, rows * columns], 2) @ layer.weight
    a = similarity.softmax(1) @ q
    if layer.variant == "coattention":
        b = similarity.softmax(1) @ similarity.softmax(0).T @ p
    else:
        b = similarity.amax(1).softmax(0) @ p
    last = a * b if layer.variant == "context-product" else p * b
    return torch.cat([p, a, p * a, last], 1), widened(similarity.softmax(1))


@pytest.mark.parametrize("variant", VARIANTS)
def test_bidaf_attention(target, variant):
    check_attention(target, iq.nn.BiDAFAttention(D, variant=variant), bidaf, [M, M])


@pytest.mark.parametrize("variant", VARIANTS)
def test_bidaf_drops_out_inside_the_similarity_alone_and_its_bias_cancels(variant):
    layer = iq.nn.BiDAFAttention(D, variant=variant, dropout=0.5, bias=True)
    nn.init.constant_(layer.bias, 3.0)
    p, q = torch.randn(M, D), torch.randn(N, D)
    torch.manual_seed(4)
    got = layer(p[None], q[None])[0]
    torch.manual_seed(4)
    keys = [nn.functional.dropout(x, 0.5) for x in (p, q)]
    torch.testing.assert_close(got, bidaf(layer, p, q, keys)[0])
    torch.testing.assert_close(layer.eval()(p[None], q[None])[0], bidaf(layer, p, q)[0])
    assert torch.autograd.grad(got.sum(), layer.bias)[0].abs() < 1e-4


@pytest.mark.parametrize("variant", VARIANTS)
def test_bidaf_gives_an_empty_question_no_context(variant):
    layer = iq.nn.BiDAFAttention(D, variant=variant)
    p, q, p_mask, q_mask = texts([4, 2, 0], [3, 0, 2])
    got = outcome(lambda layer, p, q: layer(p, q, p_mask, q_mask), layer, p, q)
    g = got["output 0"]
    assert all(x.isfinite().all() for x in got.values())
    assert not g[1:, :, D:].any()
    assert not layer(p, q[:, :0], p_mask)[..., D:].any()
    torch.testing.assert_close(g[0, :4], bidaf(layer, p[0, :4], q[0, :3])[0])

    at_p, at_q = ragged(p_mask.sum(1), M), ragged(q_mask.sum(1), N)
    rows, _ = layer.on_rows(p[p_mask], q[q_mask], at_p.layout, at_q.layout, False)
    torch.testing.assert_close(rows, g[p_mask])


@pytest.mark.parametrize("variant", VARIANTS)
def test_bidaf_at_real_sizes_with_holes_in_float_masks(variant):
    layer = iq.nn.BiDAFAttention(600, variant=variant)
    p, q = torch.randn(1, 40, 600), torch.randn(1, 100, 600)
    p_mask, q_mask = torch.rand(1, 40) > 0.3, torch.rand(1, 100) > 0.3
    got = layer(p, q, p_mask.float(), q_mask.to(torch.uint8))
    want = bidaf(layer.double(), p[p_mask].double(), q[q_mask].double())[0]
    assert_close({"g": got[p_mask]}, {"g": want})
    assert not got[~p_mask].any()


def match_lstm(layer, p, q):
    """Wang and Jiang's equations, on torch's own cell."""
    hidden, ys, alphas = layer.hidden_size, [], []
    for k, order in enumerate([range(len(p)), reversed(range(len(p)))]):
        stacked = (layer.weight_p, layer.weight_q, layer.weight_h, layer.bias)
        parts = [w.chunk(2)[k].split([4 * hidden, hidden]) for w in stacked]
        (cell_p, w_p), (cell_q, w_q), (cell_h, w_r), (cell_b, b) = parts
        cell = torch.cat([cell_p, cell_q], 1), cell_h, cell_b
        h = c = p.new_zeros(1, hidden)
        y, alpha = [None] * len(p), [None] * len(p)
        for i in order:
            g = torch.tanh(q @ w_q.T + w_p @ p[i] + w_r @ h[0] + b)
            alpha[i] = (g @ layer.weight_score[k]).softmax(0)
            h, c = torch.lstm_cell(torch.cat([p[i], alpha[i] @ q])[None], (h, c), *cell)
            y[i] = h
        ys.append(torch.cat(y))
        alphas.append(widened(torch.stack(alpha)))
    return torch.cat(ys, 1), torch.cat(alphas, 1).detach()


@targets_of("match_lstm", slow="interpreted")
def test_match_lstm(target):
    def use(layer, p, q):
        y, alpha = layer(p, q, P_LENGTHS, Q_LENGTHS, return_weights=True)
        return y, alpha.flatten(2)

    layer, (p, q, *_) = iq.nn.MatchLSTM(D, 3), texts()
    want = outcome(one_by_one(match_lstm, [M, M]), copy.deepcopy(layer).double(), p, q)
    with target.running("match_lstm"):
        assert_close(outcome(use, layer.to(target.device), p, q), want)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("variant", VARIANTS)
def test_the_layers_chain_under_autocast(variant, dtype):
    p, q, *masks = texts()
    layers = nn.ModuleList(
        [iq.nn.BiLSTM(D, 3), iq.nn.BiDAFAttention(D, variant=variant), iq.nn.MatchLSTM(D, 3)]
    )

    def use(layers, p, q):
        encoder, flow, matcher = layers
        with torch.autocast("cpu", dtype):
            p = encoder(p, P_LENGTHS)  # q stays float32
            c_p, c_q = iq.nn.CoAttention(second_level=True)(p, q, *masks)
            return c_p, c_q, flow(p, q, *masks), matcher(p, q, P_LENGTHS, Q_LENGTHS)

    got = outcome(use, layers, p, q)
    assert {got[f"output {k}"].dtype for k in range(4)} == {dtype}
    with iq.use_backend("reference"):
        assert_close(got, outcome(use, layers.double(), p, q), 8 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("watched", ["forward", "backward"])
def test_a_dispatch_mode_may_watch_one_pass_of_a_checkpoint(watched, reentrant):
    def watching(name):
        return FlopCounterMode(display=False) if name == watched else contextlib.nullcontext()

    def encode(x):
        torch.manual_seed(0)
        y = encoder(x, [5, 2])
        return iq.ops.attend(y, y, mask, mask)

    encoder, mask = iq.nn.BiLSTM(4, 3, 2, dropout=0.3), torch.arange(5) < torch.tensor([[5], [2]])
    x = torch.randn(2, 5, 4, requires_grad=True)
    with watching("forward"):
        total = checkpoint(encode, x, use_reentrant=reentrant).sum()
    with watching("backward"):
        total.backward()
    torch.testing.assert_close(x.grad, *torch.autograd.grad(encode(x).sum(), x))
