"""`accelerate(model, dropout=True)`."""

import contextlib
import copy
import pickle
from abc import ABC
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq


class Block(ABC, nn.Module):
    def __init__(self, packs=False):
        super().__init__()
        self.linear, self.drop, self.packs = nn.Linear(6, 6), nn.Dropout(0.3), packs
        self.rnn = nn.GRU(6, 6, num_layers=2, dropout=0.3, batch_first=True)

    def forward(self, x):
        x = self.drop(self.linear(F.dropout(x, 0.3, self.training)).tanh())
        if self.packs:
            return self.rnn(pack_sequence([x[0], x[1, :3]]))[0].data
        return self.rnn(x)[0]


def converted(model):
    iq.accelerate(model, dropout=True)
    return model


def seeded(function, *arguments):
    torch.manual_seed(5)
    return function(*arguments)


def test_modules_and_stacked_layers_draw_the_ops_masks_and_the_users_class_stays():
    def by_hand(x):
        x = iq.ops.dropout(block.linear(F.dropout(x, 0.3)).tanh(), 0.3)
        first, second = block.rnn.all_weights
        return iq.ops.gru(iq.ops.dropout(iq.ops.gru(x, [first])[0], 0.3), [second])[0]

    block, x = Block(), torch.randn(2, 5, 6)
    report = iq.accelerate(block, dropout=True)
    assert type(block) is Block
    assert "F.dropout, iq.ops.dropout" in report.advice[-1]
    assert_close(seeded(block, x), seeded(by_hand, x))
    assert not torch.equal(block(x), block(x))
    with iq.ops.record_backends() as used:
        block.eval()(x)
    assert "dropout" not in used


def test_without_the_option_the_masks_are_torchs():
    stock, x = Block(packs=True), torch.randn(2, 5, 6)
    ours = copy.deepcopy(stock)
    iq.accelerate(ours)
    assert_close(seeded(ours, x), seeded(stock, x))


def inside(context):
    def run(block, x):
        with context():
            return block(x)

    return run


def in_a_custom_backward(block, x):
    class Recomputing(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return x.clone()

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                found.append(block(x))
            return grad

    found = []
    Recomputing.apply(x).sum().backward()
    return found[0]


SELECTIVE = partial(create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default])
WATCHERS = {
    "nobody": inside(contextlib.nullcontext),
    "a custom backward": in_a_custom_backward,
    "a reentrant checkpoint": partial(checkpoint, use_reentrant=True),
    "a checkpoint": partial(checkpoint, use_reentrant=False),
    "a selective checkpoint": partial(checkpoint, use_reentrant=False, context_fn=SELECTIVE),
    "save_on_cpu": inside(torch.autograd.graph.save_on_cpu),
    "a FLOP counter": inside(partial(FlopCounterMode, display=False)),
    "torch.func": lambda block, x: torch.func.vjp(block, x)[0],
}


@pytest.mark.filterwarnings("ignore::iterqa_fast.ops.FallbackWarning")
@pytest.mark.parametrize("dropout", [True, False])
@pytest.mark.parametrize("packs", [False, True], ids=["dense", "packed"])
@pytest.mark.parametrize("watcher", WATCHERS)
def test_one_random_state_gives_one_mask_whoever_is_watching(watcher, packs, dropout):
    if packs and watcher == "torch.func":
        packs = False  # torch cannot pack there
    block, x = Block(packs), torch.randn(2, 5, 6, requires_grad=True)
    iq.accelerate(block, dropout=dropout)
    with torch.no_grad():
        want = seeded(block, x)
    assert_close(seeded(WATCHERS[watcher], block, x), want)


@pytest.mark.parametrize("reentrant", [True, False])
def test_checkpointed_gradients_are_those_of_the_forward_pass_that_ran(reentrant):
    block, x = converted(Block()), torch.randn(2, 5, 6, requires_grad=True)
    (want,) = torch.autograd.grad(seeded(block, x).sum(), x)
    with iq.ops.record_backends() as used:
        with FlopCounterMode(display=False) if reentrant else contextlib.nullcontext():
            y = seeded(partial(checkpoint, use_reentrant=reentrant), block, x)
        y.sum().backward()
    assert used["dropout"] == {"cpu"}
    assert_close(x.grad, want)


@pytest.mark.parametrize("packs", [False, True])
def test_a_flop_counter_counts_a_stack_that_drops_as_it_does_the_stock_one(packs):
    def flops(model):
        with FlopCounterMode(display=False) as counter:
            model(torch.randn(2, 5, 6)).sum().backward()
        return counter.get_total_flops()

    assert flops(converted(Block(packs))) == flops(Block(packs)) > 0


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_keep_it_and_restore_undoes_it(duplicate):
    stock, x = Block(), torch.randn(2, 5, 6)
    ours = converted(copy.deepcopy(stock))
    assert repr(ours) == repr(stock)
    twin = duplicate(ours)
    assert_close(seeded(twin, x), seeded(ours, x), rtol=0, atol=0)
    assert iq.restore(twin).converted == ["drop", "rnn"]
    for got, want in zip(twin.modules(), stock.modules(), strict=True):
        assert type(got) is type(want)
        assert vars(got).keys() == vars(want).keys()


@pytest.mark.parametrize("drop", [iq.nn.Dropout(), partial(iq.ops.dropout, p=0.5)])
def test_one_compiled_graph_holds_the_kernel_and_draws_the_eager_masks(drop):
    def twice(x):
        return drop(x) + 3 * drop(x)

    torch.compiler.reset()
    x = torch.ones(4, 50, requires_grad=True)
    with iq.ops.record_backends() as used:
        y = seeded(torch.compile(twice, fullgraph=True, backend="aot_eager"), x)
    assert used == {"dropout": {"cpu"}}
    assert_close([y, *torch.autograd.grad(y.sum(), x)], [seeded(twice, x)] * 2)


def test_a_model_may_override_parameters():
    class Listing(Block):
        def parameters(self):
            return list(super().parameters())

    assert iq.accelerate(Listing(), dropout=True).runs["drop"] == "runs on the cpu kernel"


def test_the_option_is_not_a_rate():
    with pytest.raises(TypeError, match="True or False"):
        iq.accelerate(Block(), dropout=0.2)
