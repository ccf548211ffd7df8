"""Accelerated models under `torch.compile`, which leaves much of their code between graphs."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import iterqa_fast as iq

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

RARELY = 1e-12  # a rate at which all masks agree


@pytest.fixture(autouse=True)
def _nothing_compiled():
    torch.compiler.reset()


class Stack(nn.Module):
    """A graph break inside a loop leaves its whole forward pass to eager code."""

    def __init__(self, packs):
        super().__init__()
        self.packs, self.drop = packs, nn.Dropout(RARELY)
        self.rnns = nn.ModuleList([nn.LSTM(4, 4), nn.GRU(4, 4)])

    def forward(self, x):
        for rnn in self.rnns:
            z = F.dropout(self.drop(x), RARELY)
            if self.packs:
                pack = rnn(pack_padded_sequence(z, [2, 5, 3], enforce_sorted=False))[0]
                y = pack.batch_sizes.max() / pack.batch_sizes.sum() * pad_packed_sequence(pack)[0]
            else:
                y = rnn(z)[0]
            x = (x + y) * y.sigmoid() - x.tanh()
        return x


class Parent(nn.Module):
    def __init__(self, child):
        super().__init__()
        self.linear, self.child = nn.Linear(4, 4), child

    def forward(self, x):
        return self.child(F.dropout(self.linear(x), RARELY))


def step(model, x):
    y = model(x)
    y.square().sum().backward()
    return y


def with_a_compiled_child(model, x):
    model.child.compile(backend="aot_eager")
    return step(model, x)


WAYS = {
    "the model": lambda model, x: step(torch.compile(model, backend="aot_eager"), x),
    "a child": with_a_compiled_child,
    "the whole step": lambda model, x: torch.compile(step, backend="aot_eager")(model, x),
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
@pytest.mark.parametrize("dropout", [False, True])
@pytest.mark.parametrize("packs", [False, True])
def test_outputs_and_gradients_are_the_stock_models(packs, dropout, way):
    stock, x = Parent(Stack(packs)), torch.randn(5, 3, 4)
    ours = copy.deepcopy(stock)
    iq.accelerate(ours, dropout=dropout)
    with iq.ops.record_backends() as used:
        assert_close(way(ours, x), step(stock, x))
    assert used["lstm"] == used["gru"] == {"cpu"}
    assert_close(*([w.grad for w in model.parameters()] for model in (ours, stock)))


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_a_compiled_step_trains_the_layers_that_stay_in_its_graph(backend):
    plain, x = Parent(iq.nn.BiLSTM(4, 2)), torch.randn(5, 3, 4)
    compiled = copy.deepcopy(plain)
    assert_close(torch.compile(step, backend=backend)(compiled, x), step(plain, x))
    assert_close(*([w.grad for w in model.parameters()] for model in (compiled, plain)))


def test_compiled_autograd_takes_the_backward_pass_of_an_eager_layer():
    stock, x = Parent(Stack(packs=False)), torch.randn(5, 3, 4)
    ours = copy.deepcopy(stock)
    iq.accelerate(ours)
    with torch._dynamo.config.patch(compiled_autograd=True):
        assert_close(WAYS["the whole step"](ours, x), step(stock, x))
    assert_close(*([w.grad for w in model.parameters()] for model in (ours, stock)))


class Dropping(nn.Module):
    def __init__(self, drop, rnn=None):
        super().__init__()
        self.drop, self.rnn, self.weight = drop, rnn, nn.Parameter(torch.ones(50, 4))

    def forward(self, x):
        x = x if self.rnn is None else x + 0 * self.rnn(x)[0]
        return self.drop(torch.ones_like(x) + 0 * x) * self.weight


DROPS = pytest.mark.parametrize(
    "drop", [nn.Dropout, lambda: lambda x: F.dropout(x)], ids=["module", "function"]
)


@DROPS
def test_a_compiled_child_of_an_eager_parent_is_one_graph(drop):
    model = Parent(torch.compile(Dropping(drop()), fullgraph=True, backend="eager"))
    iq.accelerate(model, dropout=True)
    assert model(torch.ones(50, 4)).unique().tolist() == [0, 2]


@DROPS
def test_a_checkpointed_compiled_child_draws_the_same_masks_twice(drop):
    class Checkpointing(Parent):
        def forward(self, x):
            return checkpoint(self.child, self.linear(x), use_reentrant=False)

    block = Dropping(drop(), nn.GRU(4, 4))
    model = Checkpointing(torch.compile(block, backend="aot_eager"))
    iq.accelerate(model, dropout=True)
    y = model(torch.ones(50, 4))
    y.sum().backward()
    assert y.unique().tolist() == [0, 2]
    assert_close(block.weight.grad, y)


@DROPS
@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_in_a_compiled_step_draws_the_same_masks_twice(reentrant, drop):
    def train(x):
        y = checkpoint(block, x, use_reentrant=reentrant)
        y.sum().backward()
        return y

    block = Dropping(drop(), nn.GRU(4, 4))
    iq.accelerate(block, dropout=True)
    y = torch.compile(train, backend="aot_eager")(torch.ones(50, 4, requires_grad=True))
    assert_close(block.weight.grad, y)
