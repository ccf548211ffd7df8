"""`accelerate(model, dropout=True)`."""

import contextlib
import copy
import pickle
from abc import ABCMeta

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrize
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from iterqa_fast.nn import takeover
from iterqa_fast.ops._dispatch import backends
from tests.nn.helpers import backward_steps


class Calls(nn.Module):
    """Its forward pass is the function that it is given."""

    def forward(self, function, *arguments):
        return function(*arguments)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.drop = nn.Linear(6, 6), nn.Dropout(0.3)
        self.rnn = nn.GRU(6, 6, num_layers=2, dropout=0.3)

    def forward(self, x):
        return self.rnn(self.drop(self.linear(F.dropout(x, 0.3, self.training)).tanh()))[0]


def taken_over(model):
    iq.accelerate(model, dropout=True)
    return model


def seeded(function, *arguments):
    torch.manual_seed(5)
    return function(*arguments)


def dropouts(function, *arguments):
    """The back ends of ours that dropped anything."""
    with iq.ops.record_backends() as used:
        function(*arguments)
    return used.get("dropout", set())


def test_all_three_kinds_draw_the_ops_masks():
    def by_hand(x):
        x = iq.ops.dropout(block.linear(iq.ops.dropout(x, 0.3)).tanh(), 0.3)
        first, second = block.rnn.all_weights
        x = iq.ops.gru(x.transpose(0, 1), [first])[0].transpose(0, 1).contiguous()
        return iq.ops.gru(iq.ops.dropout(x, 0.3).transpose(0, 1), [second])[0].transpose(0, 1)

    block, x = taken_over(Block()), torch.randn(5, 2, 6)
    assert_close(seeded(block, x), seeded(by_hand, x))
    assert not torch.equal(block(x), block(x))
    assert dropouts(block.eval(), x) == set()


def test_without_the_option_the_masks_are_torchs():
    stock, x = Block(), torch.randn(5, 2, 6)
    ours = copy.deepcopy(stock)
    iq.accelerate(ours)
    assert_close(seeded(ours, x), seeded(stock, x))


def test_other_models_and_code_outside_are_left_alone():
    model, other, x = taken_over(Calls()), Calls(), torch.ones(50)
    assert dropouts(model, F.dropout, x) == {"cpu"}
    assert dropouts(other, F.dropout, x) == set()
    assert dropouts(model, other, F.dropout, x) == set()
    assert dropouts(F.dropout, x) == set()


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_the_mode_ends_with_a_failed_call(error):
    def fail():
        assert takeover.is_watching()
        raise error

    with pytest.raises(error):
        taken_over(Calls())(fail)
    assert not takeover.is_watching()


def test_the_mode_is_off_inside_a_fused_layer(monkeypatch):
    block, kernel, seen = taken_over(Block()), backends.kernel("cpu", "gru"), []
    forward = kernel.forward
    monkeypatch.setattr(
        kernel, "forward", lambda c: (seen.append(takeover.is_watching()), forward(c))
    )
    block(torch.randn(5, 2, 6))
    assert seen == [False, False]


def test_every_way_to_call_dropout_means_what_it_does_in_torch():
    model, x = taken_over(Calls()), torch.ones(400)
    assert model(lambda: F.dropout(x, 0.5, False)).equal(x)
    assert model(lambda: F.dropout(input=x, p=0)).equal(x)
    assert not model(lambda: F.dropout(x, 1.0)).any()
    assert set(model(lambda: F.dropout(x, torch.tensor(0.5))).tolist()) == {0, 2}
    with pytest.raises(ValueError, match="between 0 and 1"):
        model(lambda: F.dropout(x, 1.5))
    assert model(lambda: F.dropout(x, inplace=True)) is x
    assert set(x.tolist()) == {0, 2}


PIECES = {  # (checkpoint, block, x) -> y
    "a module": lambda run, block, x: run(block, x),
    "its forward method": lambda run, block, x: run(block.forward, x),
    "a function": lambda run, block, x: run(lambda x: block(F.dropout(x).sin()), x),
    "nested": lambda run, block, x: run(lambda x: run(block.forward, F.dropout(x).sin()), x),
}


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", [None, True, False], ids=["bare", "reentrant", "plain"])
@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("piece", PIECES.values(), ids=PIECES)
def test_checkpointed_gradients_are_those_of_the_forward_pass_that_ran(piece, reentrant, outer):
    def run(function, x):
        return checkpoint(function, x, use_reentrant=reentrant)

    def whole(x):
        return model(piece, run, model.block, x)

    def loss(x):
        torch.manual_seed(3)
        y = whole(x) if outer is None else checkpoint(whole, x, use_reentrant=outer)
        return (y * weights).sum()

    model = Calls()
    model.block = Block()
    taken_over(model)
    x, weights = torch.randn(3, 2, 6, requires_grad=True), torch.randn(3, 2, 6)
    assert "cpu" not in dropouts(lambda: loss(x).backward())
    for step in 0.01 * torch.randn(3, *x.shape):
        slope = (loss(x + step) - loss(x - step)) / 2
        assert_close((x.grad * step).sum(), slope, rtol=0.02, atol=2e-6)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("change", ["a dispatch mode ends", "eval"])
def test_a_checkpoints_masks_survive_a_change_between_its_passes(change, reentrant):
    model, x = taken_over(Calls()), torch.ones(50, requires_grad=True)
    with contextlib.nullcontext() if change == "eval" else FlopCounterMode(display=False):
        y = checkpoint(model, F.dropout, x, use_reentrant=reentrant)
    model.train(change != "eval")
    y.sum().backward()
    assert_close(x.grad, y)
    assert dropouts(model.train(), F.dropout, x) == {"cpu"}


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, copy.copy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_copies_keep_it_and_restore_undoes_it(duplicate):
    stock, x = Block(), torch.randn(5, 2, 6)
    ours = taken_over(copy.deepcopy(stock))
    assert repr(ours) == repr(stock)
    twin = duplicate(ours)
    assert_close(seeded(twin, x), seeded(ours, x), rtol=0, atol=0)
    assert iq.accelerate(twin, dropout=True).functional_dropout == []
    report = iq.restore(twin)
    assert (report.converted, report.functional_dropout) == (["drop", "rnn"], [""])
    for got, want in zip(twin.modules(), stock.modules(), strict=True):
        assert type(got) is type(want)
        assert vars(got).keys() == vars(want).keys()


def test_a_parametrized_module_keeps_its_properties():
    model = Calls()
    model.gain = nn.Parameter(torch.zeros(1))
    taken_over(parametrize.register_parametrization(model, "gain", nn.Sigmoid()))
    assert model.gain == 0.5
    assert dropouts(model, F.dropout, torch.ones(9)) == {"cpu"}
    parametrize.remove_parametrizations(model, "gain")
    iq.restore(model)
    assert type(model) is Calls


def test_it_compiles_into_one_graph():
    class Child(Calls):
        def forward(self, x):
            return super().forward(self.drop, F.dropout(x))

    model = Child()
    model.drop = nn.Dropout()
    outer = taken_over(nn.Sequential(model))
    compiled = torch.compile(lambda x: outer(x), fullgraph=True, backend="eager")
    assert set(compiled(torch.ones(200)).tolist()) == {0, 4}


@pytest.mark.filterwarnings("ignore:.*nested tensors")
def test_a_frozen_transformer_keeps_its_fast_path():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    model = Calls()
    model.encoder = nn.TransformerEncoder(layer, 1).eval().requires_grad_(False)
    call = (model.encoder, torch.randn(2, 3, 8), None, torch.arange(3) >= torch.tensor([[3], [1]]))
    want = model(*call)
    assert not want[1, 1:].any()
    assert_close(taken_over(model)(*call), want)


@pytest.mark.parametrize("base", [type, ABCMeta])
def test_the_owners_class_hooks_do_not_run_again(base):
    class Registering(base):
        def __new__(cls, name, *parts, **options):
            seen.append(name)
            return super().__new__(cls, name, *parts, **options)

    seen = []

    class Scaled(Calls, metaclass=Registering):
        def __init_subclass__(cls, scale):
            cls.scale = scale

    class Half(Scaled, scale=0.5):
        pass

    model = taken_over(Half())
    assert dropouts(model, F.dropout, torch.ones(9)) == {"cpu"}
    assert (model.scale, seen, isinstance(model, Scaled)) == (0.5, ["Scaled", "Half"], True)


def test_a_model_may_override_parameters():
    class Listing(Block):
        def parameters(self):
            return list(super().parameters())

    assert dropouts(taken_over(Listing()), torch.randn(5, 2, 6)) == {"cpu"}


def test_the_option_is_not_a_rate():
    with pytest.raises(TypeError, match="True or False"):
        iq.accelerate(Block(), dropout=0.2)


@pytest.mark.parametrize("lengths", [[3, 6, 1, 3], [6, 6, 6, 6], [2, 1, 4, 3]])
@pytest.mark.parametrize("batch_first", [True, False])
def test_packing_gives_torchs_values_with_a_shorter_backward_pass(batch_first, lengths):
    def there_and_back(x):
        pack = pack_padded_sequence(x, torch.tensor(lengths), batch_first, enforce_sorted=False)
        y = pad_packed_sequence(pack._replace(data=pack.data.sin()), batch_first)[0]
        (grad,) = torch.autograd.grad(y, x, y.cos(), create_graph=True)
        return pack.data, pack.batch_sizes, y, grad, torch.autograd.grad(grad.square().sum(), x)

    x = torch.randn((4, 6, 3) if batch_first else (6, 4, 3), requires_grad=True)
    got = taken_over(Calls())(there_and_back, x)
    assert_close(got, there_and_back(x))
    assert [got[k].grad_fn.name() for k in (0, 2)] == ["_DistinctSlicesBackward"] * 2


@pytest.mark.parametrize("batch_first", [True, False])
@pytest.mark.parametrize(
    "view", [lambda x: x, lambda x: x.transpose(0, 1), lambda x: x[:, :4, 1:], lambda x: x[:1]]
)
def test_sorting_adds_no_step_to_packing(view, batch_first):
    def pack(x, lengths):
        return pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False).data

    leaf = torch.randn(5, 5, 3, requires_grad=True)
    x, model = view(leaf), taken_over(Calls())
    batch, steps = x.shape[:2] if batch_first else x.shape[1::-1]
    lengths = torch.tensor([2, 4, 1, 4, 3])[:batch].clamp(max=steps)
    got, want = model(pack, x, lengths), pack(x, lengths)
    results = [(y, torch.autograd.grad(y, x, y.cos())) for y in (got, want)]
    assert_close(*results, rtol=0, atol=0, check_stride=True)
    assert backward_steps(got) == backward_steps(x.flatten(0, 1)) + 1


@pytest.mark.parametrize("enforce_sorted", [True, False])
def test_a_checkpoints_second_pass_may_pack_a_batch_with_other_strides(enforce_sorted):
    def pack(x):
        return pack_padded_sequence(x, [5, 3, 3, 1], enforce_sorted=enforce_sorted).data.sin()

    x, model = torch.randn(4, 6, 3, requires_grad=True).transpose(0, 1), taken_over(Calls())
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        got = checkpoint(model, pack, x, use_reentrant=False)
    assert_close(*(torch.autograd.grad(y.sum(), x) for y in (got, pack(x))))


def test_a_users_mode_sees_only_tensors_while_a_batch_is_packed():
    class Recorder(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.update(type(x) for x in args)
            return func(*args, **(kwargs or {}))

    x, model, seen = torch.randn(3, 4, 2, requires_grad=True), taken_over(Calls()), set()
    with Recorder():
        model(pack_padded_sequence, x, [2, 4, 1], True, False)
    assert {kind for kind in seen if hasattr(kind, "__torch_function__")} == {torch.Tensor}


def test_an_unusual_index_or_length_is_left_to_torch():
    model, x = taken_over(Calls()), torch.randn(3, 4, 2, requires_grad=True)
    model(lambda: x.index_select(0, torch.tensor([0, 0, 2]))).sum().backward()
    assert x.grad[:, 0, 0].tolist() == [2, 0, 1]
    for lengths, message in (([1, 4, 2], "sorted in decreasing"), ([4, 2, 0], "greater than 0")):
        with pytest.raises(RuntimeError, match=message):
            model(pack_padded_sequence, x, lengths, True)
    with pytest.raises(RuntimeError, match="greater than 0"):
        model(pack_padded_sequence, x, [2, 0, 4], True, False)
