"""The ops as torch operators, and the layers and models under torch.compile."""

import copy
import os
import shutil

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils._python_dispatch import TorchDispatchMode

import iterqa_fast as iq
from iterqa_fast.ops._dispatch.backends import _OPTIONAL, KERNELS
from iterqa_fast.reference.masking import length_mask
from tests.models.helpers import with_spellings
from tests.targets import NEEDS_GPU, TARGETS, assert_close

DEVICES = ["cpu", pytest.param("cuda", marks=NEEDS_GPU)]
BATCHES = [([7, 3, 5], [4, 2, 1]), ([2, 9, 6, 8], [3, 5, 0, 2]), ([11, 4], [6, 6])]


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


class Reader(torch.nn.Module):
    """Every layer that promises to compile."""

    def __init__(self):
        super().__init__()
        self.encoder = iq.nn.BiLSTM(5, 3, num_layers=2)
        self.coattention = iq.nn.CoAttention(second_level=True)
        self.flow = iq.nn.BiDAFAttention(6)
        self.matcher = iq.nn.MatchLSTM(6, 4)
        self.output = torch.nn.Linear(12 + 24 + 8, 2, bias=False)

    def forward(self, p, p_lengths, q, q_lengths):
        masks = length_mask(p_lengths, p.shape[1]), length_mask(q_lengths, q.shape[1])
        p, q = self.encoder(p, p_lengths), self.encoder(q, q_lengths)
        c_p, c_q = self.coattention(p, q, *masks)
        features = [c_p, self.flow(p, q, *masks), self.matcher(p, c_q, p_lengths, q_lengths)]
        return self.output(torch.cat(features, -1)).unbind(-1)


def batch(p_lengths, q_lengths, device, words=None):
    """Texts as vectors or as ids below `words`, each followed by its lengths."""
    tensors = []
    for lengths in (p_lengths, q_lengths):
        shape = (len(lengths), max(lengths))
        text = torch.randn(*shape, 5) if words is None else torch.randint(words, shape)
        tensors += [text.to(device), torch.tensor(lengths, device=device)]
    return tensors


def loss_and_logits(model, p, p_lengths, *rest):
    start, end = model(p, p_lengths, *rest)
    mask = length_mask(p_lengths, p.shape[1])
    loss = iq.ops.span_loss(start, end, p_lengths // 2, p_lengths - 1, mask)
    return loss, torch.where(mask, start, 0), torch.where(mask, end, 0)


def results(step, model, inputs):
    loss, start, end = step(model, *inputs)
    trained = [x for x in model.parameters() if x.requires_grad]
    gradients = torch.cat([x.flatten() for x in torch.autograd.grad(loss, trained)])
    return {"loss": loss, "start": start, "end": end, "gradients": gradients}


def check_compiled(model, batches, **options):
    """Compiled kernels against the eager float64 reference. Returns the ops that ran."""
    exact = copy.deepcopy(model).double()
    compiled = torch.compile(loss_and_logits, fullgraph=True, **options)
    for inputs in batches:
        with iq.ops.record_backends() as used:
            got = results(compiled, model, inputs)
        assert used
        assert all(names <= set(KERNELS[op]) for op, names in used.items())
        doubles = [x.double() if x.is_floating_point() else x for x in inputs]
        with iq.use_backend("reference"):
            assert_close(got, results(loss_and_logits, exact, doubles))
    return set(used)


@pytest.mark.parametrize("device", DEVICES)
def test_layers_compile_and_stop_recompiling(device):
    batches = [batch(*lengths, device) for lengths in BATCHES]
    with torch._dynamo.config.patch(recompile_limit=2):  # one static graph, then a dynamic one
        ops = check_compiled(Reader().to(device), batches, backend="aot_eager")
    assert ops == {"lstm", "attention", "match_lstm", "span_loss"}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which(os.environ.get("CXX", "g++")), reason="needs a C++ compiler")
@pytest.mark.parametrize("device", DEVICES)
def test_layers_compile_with_inductor(device):
    batches = [batch(*lengths, device) for lengths in BATCHES[:2]]
    check_compiled(Reader().to(device), batches, dynamic=True)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", iq.models.NAMES)
def test_models_compile(name, device):
    model = iq.models.build(name, torch.randn(9, 5), hidden_size=4, dropout=0.0).to(device)
    batches = [with_spellings(*batch(*lengths, device, words=10)) for lengths in BATCHES[:2]]
    assert "lstm" in check_compiled(model, batches, backend="aot_eager", dynamic=True)


def test_inference_and_decoding_compile():
    model = Reader()
    model.flow = iq.nn.BiDAFAttention(6, variant="coattention", dropout=0.5, bias=True)

    @torch.no_grad()
    def answer(p, p_lengths, q, q_lengths):
        mask = length_mask(p_lengths, p.shape[1])
        return iq.ops.best_spans(*model.eval()(p, p_lengths, q, q_lengths), mask, 8, 2)

    compiled = torch.compile(answer, fullgraph=True, backend="aot_eager")
    for lengths in BATCHES:
        inputs = batch(*lengths, "cpu")
        torch.testing.assert_close(compiled(*inputs), answer(*inputs))


def test_a_compiled_layer_follows_autocast_and_the_choice_of_back_end():
    layer, x, lengths = iq.nn.BiLSTM(5, 3), torch.randn(2, 3, 5), torch.tensor([3, 1])
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    for backend, kernels in (("cpu", {"lstm": {"cpu"}}), ("reference", {})):
        with iq.use_backend(backend), iq.ops.record_backends() as used:
            got = compiled(x, lengths)
        assert used == kernels
        torch.testing.assert_close(got, layer(x, lengths))
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.equal(compiled(x, lengths), layer(x, lengths))


def test_bad_lengths_in_a_compiled_graph_are_an_error():
    compiled = torch.compile(iq.nn.BiLSTM(5, 3), fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="length"):
        compiled(torch.randn(2, 3, 5), torch.tensor([4, 1]))


def test_an_accelerated_lstm_runs_between_compiled_graphs():
    stock = torch.nn.LSTM(5, 3, bidirectional=True)
    fast = copy.deepcopy(stock)
    iq.accelerate(fast)

    def encode(lstm, x, lengths):
        return lstm(pack_padded_sequence(2 * x, lengths, enforce_sorted=False))[0].data.sin()

    compiled = torch.compile(encode, backend="aot_eager")
    for lengths, _ in BATCHES:
        x = torch.randn(max(lengths), len(lengths), 5)
        with iq.ops.record_backends() as used:
            torch.testing.assert_close(compiled(fast, x, lengths), encode(stock, x, lengths))
        assert used == {"lstm": {"cpu"}}


def test_export_keeps_the_operators():
    model, inputs = Reader(), batch(*BATCHES[0], "cpu")
    exported = torch.export.export(model, tuple(inputs))
    assert "iterqa_fast.match_lstm" in str(exported.graph)
    torch.testing.assert_close(exported.module()(*inputs), model(*inputs))


class OperatorCalls(TorchDispatchMode):
    """Gathers the arguments with which our operators are called."""

    def __init__(self):
        super().__init__()
        self.calls = {}

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "iterqa_fast":
            self.calls[operator] = args
        return operator(*args, **(kwargs or {}))


def randn(device, *shape):
    return torch.randn(shape, device=device, requires_grad=True)


def call_lstm(device):
    weights = [[randn(device, 12, 5), randn(device, 12, 3)] for _ in range(2)]
    state = randn(device, 2, 2, 3), randn(device, 2, 2, 3)
    y, state = iq.ops.lstm(randn(device, 2, 4, 5), weights, [4, 4], state)
    return y, *state


def call_gru(device):
    weights = [[randn(device, 9, 5), randn(device, 9, 3)] for _ in range(2)]
    return iq.ops.gru(randn(device, 2, 4, 5), weights, [4, 4], randn(device, 2, 2, 3))


def call_attention(device):
    p, q, values = randn(device, 2, 4, 5), randn(device, 2, 3, 5), randn(device, 2, 3, 6)
    return iq.ops.attention(p, q, q_values=values, q_bias=randn(device, 2, 3), row_max=True)


def call_match_lstm(device):
    layer = iq.nn.MatchLSTM(5, 3).to(device)
    return [layer(randn(device, 2, 4, 5), randn(device, 2, 3, 5), [4, 4], [3, 3])]


@torch.no_grad()
def call_int8_recurrence(device):
    iq.quantize(layer := iq.nn.BiLSTM(5, 3))
    return [layer(randn(device, 2, 4, 5))]


def call_span_loss(device):
    return [iq.ops.span_loss(randn(device, 2, 4), randn(device, 2, 4), [0, 1], [2, 3])]


def call_best_spans(device):
    return iq.ops.best_spans(randn(device, 2, 4), randn(device, 2, 4), top_k=3)


@pytest.mark.parametrize(
    ("target", "op"),
    [
        pytest.param(target, op, marks=target.marks, id=f"{target.id}-{op}")
        for op in KERNELS
        for target in TARGETS
        if op not in (*_OPTIONAL, "scan") and target.backend in KERNELS[op]
        if not target.simulated or (target.emulated and op == "lstm")
    ],
    indirect=["target"],
)
def test_opcheck(target, op, monkeypatch):
    # It compares the saved buffers too, parts of which no kernel writes, as the tail of `packed`.
    monkeypatch.setattr(torch.Tensor, "new_empty", torch.Tensor.new_zeros)
    with iq.use_backend(target.backend), OperatorCalls() as seen:
        total = sum(y.sum() for y in globals()[f"call_{op}"](target.device))
        if total.requires_grad:
            total.backward()

    expected = [op, f"{op}_backward"] if total.requires_grad else [op]
    assert total.requires_grad == (op not in ("best_spans", "int8_recurrence"))
    assert list(seen.calls) == [getattr(torch.ops.iterqa_fast, name).default for name in expected]
    for name, (operator, arguments) in zip(expected, seen.calls.items()):

        def leaf(x, trains=name == op and total.requires_grad):
            return x.detach().requires_grad_(trains and x.is_floating_point())

        arguments = torch.utils._pytree.tree_map_only(torch.Tensor, leaf, arguments)
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}
