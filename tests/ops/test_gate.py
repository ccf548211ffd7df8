"""Whatever a program does to its tensors, it gets the reference's result or a Python exception."""

import contextlib
import random
import subprocess
import sys
import warnings

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import FlopCounterMode

import iterqa_fast as iq
from tests.ops import test_attention, test_match_lstm, test_recurrence
from tests.targets import TARGETS, assert_close, check, evaluate, reference

pytestmark = pytest.mark.filterwarnings("ignore::iterqa_fast.ops.FallbackWarning")


class Wrapper(torch.Tensor):
    """Without storage, as DTensor and quantised weights are."""

    @staticmethod
    def __new__(cls, inner):
        options = {"dtype": inner.dtype, "strides": inner.stride()}
        return torch.Tensor._make_wrapper_subclass(cls, inner.shape, **options)

    def __init__(self, inner):
        self.inner = inner

    def values(self):
        return self.inner

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, cls.values, (args, kwargs or {}))
        return operator(*args, **kwargs)


class Disguised(Wrapper):
    """With storage, which holds other numbers than the tensor's."""

    @staticmethod
    def __new__(cls, inner):
        return torch.Tensor._make_subclass(cls, torch.ones_like(inner))


class Tagged(torch.Tensor):
    """Changes nothing, so a kernel may read it."""


def span_loss(start, end, starts, ends, mask):
    return [iq.ops.span_loss(start, end, starts, ends, mask)]


def problem(op):
    """A function, and its arguments by name."""
    if op in ("lstm", "gru"):
        return test_recurrence.run, test_recurrence.problem([3, 1], 4, cell=op)
    if op == "attention":
        return test_attention.general, test_attention.problem([4, 2], [1, 3], general=True)
    if op == "match_lstm":
        return lambda **x: test_match_lstm.run(**x)[:1], test_match_lstm.problem([3, 1], [2, 3])
    logits = dict(zip(("start", "end"), torch.randn(2, 2, 5)))
    gold = {"starts": torch.tensor([0, 1]), "ends": torch.tensor([3, 1])}
    return span_loss, logits | gold | {"mask": torch.arange(5) < torch.tensor([[5], [2]])}


OPS = ["lstm", "gru", "attention", "match_lstm", "span_loss"]


@pytest.mark.parametrize("kind", [Wrapper, Disguised])
@pytest.mark.parametrize("op", OPS)
def test_a_subclass_in_any_argument_gets_the_references_result(op, kind):
    function, inputs = problem(op)
    with iq.use_backend("reference"):
        want = dict(enumerate(function(**inputs)))
    for name, tensor in inputs.items():
        wrapped = inputs | {name: kind(tensor)}
        if name in ("starts", "ends"):
            with pytest.raises(TypeError, match=f"{name}.*: it takes plain tensors"):
                function(**wrapped)
            continue
        assert_close(dict(enumerate(function(**wrapped))), want)


def test_a_named_back_end_refuses_a_subclass_by_its_name():
    x = torch.randn(2, 3, 4)
    with iq.use_backend("cpu"), pytest.raises(RuntimeError, match="plain tensors, not Wrapper"):
        iq.ops.attend(x, Wrapper(x))


def test_a_subclass_that_changes_nothing_stays_on_the_kernel():
    with iq.use_backend("cpu"):
        x = torch.randn(2, 3, 4)
        assert torch.equal(iq.ops.attend(x.as_subclass(Tagged), x), iq.ops.attend(x, x))


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.half(),
        lambda layer: layer.double(),
        lambda layer: setattr(layer.weight_hh_l0, "data", torch.zeros(1, 1)),
        lambda layer: setattr(layer.weight_ih_l0_reverse, "data", torch.zeros(4000, 900)),
        lambda layer: layer.weight_hh_l0.untyped_storage().resize_(0),
        lambda layer: layer.weight_ih_l0.untyped_storage().resize_(8),
    ],
)
@pytest.mark.parametrize("as_operator", [False, True])
def test_weights_that_change_before_backward_are_refused(cell, change, as_operator):
    layer = getattr(iq.nn, f"Bi{cell.upper()}")(5, 3)
    x = torch.randn(2, 4, 5, requires_grad=True)
    with FlopCounterMode(display=False) if as_operator else contextlib.nullcontext():
        loss = layer(x, [4, 2]).sum()
    change(layer)
    with pytest.raises(RuntimeError, match=r"between a forward pass|freed or resized"):
        loss.backward()


@pytest.mark.parametrize("op", OPS)
def test_lengths_and_masks_changed_through_numpy_leave_the_gradients_of_the_pass_that_ran(op):
    function, inputs = problem(op)

    def meddled(**tensors):
        tensors = {name: x if x.requires_grad else x.clone() for name, x in tensors.items()}
        outputs = function(**tensors)
        for x in tensors.values():
            if not x.is_floating_point():
                x.numpy()[...] = 1
        return outputs

    with iq.use_backend("cpu"):
        assert_close(evaluate(meddled, inputs), reference(function, inputs))


@pytest.mark.parametrize("op", OPS)
@pytest.mark.parametrize("mode", ["real", "fake"])
def test_a_graph_from_make_fx_replays_on_new_inputs(op, mode):
    function, traced_on = problem(op)

    def both_passes(*values):
        return list(evaluate(function, dict(zip(traced_on, values)), seeded=False).values())

    graph = make_fx(both_passes, tracing_mode=mode)(*traced_on.values())
    assert f"iterqa_fast.{op}_backward" in graph.code
    new = [x.flip(0) if len(x) == 2 else 0.5 * x for x in traced_on.values()]
    with iq.use_backend("reference"):
        want = both_passes(*new)
    assert_close(dict(enumerate(graph(*new))), dict(enumerate(want)))


@pytest.mark.parametrize("op", OPS)
def test_double_backward(op):
    function, inputs = problem(op)

    def penalty(**tensors):
        total = sum(y.square().sum() for y in function(**tensors))
        trained = [x for x in tensors.values() if x.requires_grad]
        return [
            torch.cat([g.flatten() for g in torch.autograd.grad(total, trained, create_graph=True)])
        ]

    check(TARGETS[0], op, penalty, inputs)


def test_double_backward_of_arguments_that_derive_from_each_other():
    def penalty(x):
        return torch.autograd.grad(iq.ops.attend(x, 2 * x[:, :2]).sum(), x, create_graph=True)

    inputs = {"x": torch.randn(2, 3, 4)}
    with iq.use_backend("cpu"):
        assert_close(evaluate(penalty, inputs), reference(penalty, inputs))


def test_an_operator_checks_its_own_arguments():
    p, rows = torch.zeros(4, 3), (2, 2, 2, 1, None, None, None, None, -1)
    beyond = (2, 2, 1, 1, None, torch.tensor([0, 2, 900]), None, None, -1)

    def call(q=p, p_layout=rows, backend="cpu"):
        options = (1.0, True, False, False, False, backend)
        return torch.ops.iterqa_fast.attention(p, q, *[None] * 4, *p_layout, *rows, *options)

    assert call()[0].shape == (4, 3)
    for arguments in ({"q": p[:, :2]}, {"q": p[:3]}, {"p_layout": beyond}, {"backend": "cuda"}):
        with pytest.raises(RuntimeError, match=r"must be|do not|cannot take"):
            call(**arguments)


# What may stand in for a tensor, with the same values, and what may be done to one in place.
SUBSTITUTES = [
    Wrapper,
    Disguised,
    lambda x: x.as_subclass(Tagged),
    lambda x: torch._neg_view(-x) if x.is_floating_point() else x,
    lambda x: torch.stack([x, x], -1)[..., 0],
    lambda x: x.double(),
    lambda x: x.to("meta"),
    lambda x: x.to_sparse(),
    lambda x: x.to_mkldnn(),
    lambda x: x[:1],
    lambda x: x[None],
    torch._to_functional_tensor,
]
MUTATIONS = [
    lambda x: setattr(x, "data", x.data.half()),
    lambda x: setattr(x, "data", x.data.double()),
    lambda x: setattr(x, "data", x.data[:1].clone()),
    lambda x: setattr(x, "data", torch.cat([x.data, x.data], -1)),
    lambda x: setattr(x, "data", torch.stack([x.data, x.data], -1)[..., 0]),
    lambda x: x.untyped_storage().resize_(0),
    lambda x: x.untyped_storage().resize_(4),
    lambda x: x.is_floating_point() or x.numpy().fill(-7),
    lambda x: x.is_floating_point() or x.numpy().fill(1 << 20 if x.dtype != torch.bool else 1),
    lambda x: x.detach().zero_(),
]


def one_story(seed):
    """Returns whether it ended in a result, which has been checked, rather than an exception."""
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    function, inputs = problem(choose(OPS))
    want = reference(
        lambda **tensors: [sum(y.sum() for y in function(**tensors))], inputs, seeded=False
    )
    leaves = {name: x.clone().requires_grad_(x.is_floating_point()) for name, x in inputs.items()}
    name, when = choose(list(inputs)), choose(["argument", "between", "saved", "gradient"])
    substitute, mutate = choose(SUBSTITUTES), choose(MUTATIONS)
    hooks = contextlib.nullcontext()
    if when == "saved":
        hooks = torch.autograd.graph.saved_tensors_hooks(
            lambda x: x, lambda x: substitute(x) if choose([0, 0, 1]) else x
        )
    try:
        if when == "argument":
            leaves[name] = substitute(inputs[name])
        with hooks:
            outputs = function(**leaves)
        total = sum(y.sum() for y in outputs)
        seeds = [torch.ones_like(y) for y in outputs]
        if when == "between":
            mutate(leaves[name])
        if when == "gradient":
            seeds[0] = substitute(seeds[0])
        trained = {f"d {key}": x for key, x in leaves.items() if x.requires_grad}
        got = dict(zip(trained, torch.autograd.grad(outputs, list(trained.values()), seeds)))
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    got["output 0"] = total
    assert_close(got, {key: want[key] for key in got})
    return True


def test_no_story_of_meddling_crashes_or_gives_wrong_numbers():
    """In a process of its own, which prints each seed, so that a crash names its story."""
    command = [sys.executable, "-m", __name__]
    run = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert run.returncode == 0, run.stdout[-20:] + run.stderr
    assert 100 < run.stdout.count("True") < 900


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for story in range(1000):
        print(story, end=" ", flush=True)
        print(one_story(story))
