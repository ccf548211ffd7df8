"""The optimiser against torch's own, and the three kinds of step against one another."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from iterqa_fast import models
from iterqa_fast.data import Corpus
from iterqa_fast.data.demo import demo_task
from iterqa_fast.ops._dispatch.precision import matmul_tf32
from iterqa_fast.runs.settings import Settings
from iterqa_fast.training.optimizer import Optimizer
from iterqa_fast.training.presets import preset
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.steps import GraphedStep, PlainStep, StaticStep
from tests.commands import assert_same_tensors

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


# On a GPU these add floats in an order that varies; see `torch.use_deterministic_algorithms`.
WITH_ATOMICS = {
    f"{name}{in_place}"
    for name in ("embedding_dense_backward", "index_add", "scatter_add", "scatter_reduce", "put")
    for in_place in ("", "_")
}


def make_step(
    kind,
    name="iterative",
    *,
    device="cpu",
    place=(),
    dropout=0.0,
    size=42,
    tokens=300,
    full_size=False,
    **values,
):
    """`place` is a rank and the number of ranks. `full_size` takes the preset, on GloVe's width."""
    task = demo_task(size, 0)
    torch.manual_seed(0)
    ranks = Ranks(torch.empty(0, device=device).device, *place)
    if full_size:
        model = models.build(name, torch.randn(len(task.vectors.matrix), 100))
    else:
        model = models.build(name, task.vectors.matrix, hidden_size=8, dropout=dropout)
    vectors = dataclasses.replace(task.vectors, spelt=model.config.reads_spellings)
    corpus = Corpus.encode(task.train, vectors).for_training(tokens)
    usual = {"batch_size": 16, "schedule": "linear", "optimizer": preset(name).optimizer}
    settings = Settings(name, **usual | values)
    return kind(model.to(ranks.device), corpus, settings, ranks)


def history(take_step, steps=6):
    """The loss and the gradient norm of each step, `[steps, 2]`."""
    rows = []
    for step in range(steps):
        take_step(step)
        rows.append(take_step.totals.cpu().clone())
        take_step.totals.zero_()
    return torch.stack(rows)


@pytest.mark.parametrize("clip_norm", [0.0, 0.1, 100.0])
def test_optimizer_equals_clipped_adamw_and_a_moving_average(clip_norm):
    torch.manual_seed(0)
    ours = torch.nn.Linear(5, 3)
    stock = copy.deepcopy(ours)
    settings = Settings("", clip_norm=clip_norm, weight_decay=0.1, average_decay=0.3)
    optimizer = Optimizer(ours, settings)
    adam = torch.optim.AdamW(stock.parameters(), weight_decay=0.1)
    average = stock.weight.detach().clone()
    for step, x in enumerate(torch.randn(6, 4, 5)):
        rate = 0.1 / (step + 1)
        optimizer.rate.fill_(rate)
        norm = optimizer.minimize(ours(x).square().sum())
        optimizer.average(step)

        adam.param_groups[0]["lr"] = rate
        adam.zero_grad()
        stock(x).square().sum().backward()
        expected = torch.nn.utils.clip_grad_norm_(stock.parameters(), clip_norm or float("inf"))
        adam.step()
        decay = min(0.3, (1 + step) / (10 + step))
        average = decay * average + (1 - decay) * stock.weight.detach()
        torch.testing.assert_close(norm, expected)
    with optimizer.averaged():
        torch.testing.assert_close(ours.weight.detach(), average)
    torch.testing.assert_close(ours.state_dict(), stock.state_dict())


@pytest.mark.parametrize("shape", [(6, 20), (20, 6)])
def test_muon_follows_torchs_and_leaves_biases_and_embeddings_to_adam(shape):
    ours = torch.nn.Sequential(torch.nn.Embedding(50, shape[0]), torch.nn.Linear(*shape))
    stock, before = copy.deepcopy(ours), ours[1].weight.detach().clone()
    optimizer = Optimizer(ours, Settings("", optimizer="muon", clip_norm=0.5, weight_decay=0.3))
    optimizer.rate.fill_(0.02)
    options = {"lr": 0.02, "weight_decay": 0.3}
    theirs = torch.optim.Muon([stock[1].weight], adjust_lr_fn="match_rms_adamw", **options)
    adam = torch.optim.AdamW([stock[0].weight, stock[1].bias], **options)
    for ids, seed in zip(torch.randint(50, (4, 40)), torch.randn(4, 40, shape[1])):
        stock[1].weight.data.copy_(ours[1].weight)  # torch's rounds to bfloat16
        before.copy_(ours[1].weight.detach())
        optimizer.minimize((ours(ids) * seed).sum())
        stock.zero_grad()
        (stock(ids) * seed).sum().backward()
        torch.nn.utils.clip_grad_norm_(stock.parameters(), 0.5)
        theirs.step()
        adam.step()
        assert (ours[1].weight - stock[1].weight).norm() < 0.05 * (stock[1].weight - before).norm()
    torch.testing.assert_close((ours[0].weight, ours[1].bias), (stock[0].weight, stock[1].bias))


@pytest.mark.parametrize("name", ["adam", "muon"])
def test_float16_skips_an_overflow_and_gives_up_on_endless_ones(name):
    model = torch.nn.Linear(3, 3)
    settings = Settings("", precision="float16", optimizer=name, weight_decay=0.1)
    optimizer = Optimizer(model, settings)
    optimizer.rate.fill_(0.1)
    before = copy.deepcopy(model.state_dict())
    scale = float(optimizer.loss_scale)
    assert optimizer.minimize(model(torch.full((3,), torch.inf)).sum()) == 0
    assert optimizer.loss_scale == scale / 2
    assert_same_tensors(model.state_dict(), before)
    assert optimizer.minimize(model(torch.ones(3)).sum()) == pytest.approx(12**0.5)
    assert not model.weight.equal(before["weight"])
    assert model.weight.isfinite().all()
    norms = [optimizer.minimize(model(torch.full((3,), torch.inf)).sum()) for _ in range(20)]
    assert not norms[-1].isfinite()


@pytest.mark.parametrize("name", models.NAMES)
def test_static_shapes_give_the_plain_losses(name):
    plain, static = (history(make_step(kind, name)) for kind in (PlainStep, StaticStep))
    assert_same_tensors(static, plain, 1e-4)


@pytest.mark.parametrize("name", ["iterative", "iterative-max"])
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_16_bit_steps_stay_near_float32(precision, name):
    exact = history(make_step(StaticStep, name), 3)[:, 0]
    rounded = history(make_step(StaticStep, name, precision=precision), 3)[:, 0]
    assert not rounded.equal(exact)
    assert_same_tensors(rounded, exact, 0.05)


def test_tf32_is_on_for_the_step_alone_after_a_user_has_set_the_new_switch():
    take_step, seen = make_step(PlainStep, precision="tf32"), []
    switch = torch.backends.cuda.matmul
    take_step.model.register_forward_hook(lambda *_: seen.append(switch.fp32_precision))
    with matmul_tf32(False):
        take_step(0)
        assert (seen, switch.fp32_precision) == (["tf32"], "ieee")


def test_capacities_are_few_and_hold_their_batches():
    take_step = make_step(StaticStep, size=3000)
    take_step(0)
    assert len(set(take_step.capacities)) <= 6
    for indices, (passages, questions) in zip(take_step._batches, take_step.capacities):
        batch = take_step.corpus.batch(indices.clip(min=0))
        assert batch.passage_lengths.sum() <= passages
        assert batch.question_lengths.sum() <= questions


def test_an_epoch_takes_every_question_once_in_a_new_order():
    take_step = make_step(PlainStep)
    orders = []
    for step in (0, take_step.steps_per_epoch):
        take_step(step)
        orders.append([index for index in take_step._batches.flatten().tolist() if index >= 0])
    assert sorted(orders[0]) == sorted(orders[1]) == list(range(42))
    assert orders[0] != orders[1]


class Tape(TorchDispatchMode):
    """Notes what a CUDA graph would freeze: each operator, its shapes and its host values."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        def frozen(value):
            return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else value

        self.calls.append((operator, repr(tree_map(frozen, (args, kwargs)))))
        return operator(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", models.NAMES)
def test_batches_of_one_capacity_run_the_same_operators(name):
    take_step = make_step(StaticStep, name, dropout=0.1)
    take_step(0)
    capacity = tuple(map(max, zip(*take_step.capacities)))
    tapes = []
    for position in (1, 2):  # a full batch and the short last one
        take_step._prepare(position)
        take_step.optimizer.rate.fill_(0.001 * position)
        with Tape() as tape:
            take_step._learn(take_step._batch, capacity)
        tapes.append(tape.calls)
    assert tapes[0] == tapes[1]


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize("name", models.NAMES)
def test_a_static_step_reads_no_value_on_the_host_and_uses_no_atomics(name, monkeypatch):
    # Meta tensors have no values, so any read raises. torch has no Adam or autocast for them.
    monkeypatch.setattr("iterqa_fast.training.optimizer.adam", lambda *_, **__: None)
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())
    take_step = make_step(StaticStep, name, device="meta", precision="float16", tokens=6)
    with Tape() as tape:
        take_step(0)
    assert not WITH_ATOMICS & {operator.overloadpacket.__name__ for operator, _ in tape.calls}
    with pytest.raises(NotImplementedError):
        take_step.totals.tolist()


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize(("lengths_on", "uploads"), [("meta", 0), ("cpu", 2)])
def test_only_lengths_on_the_device_spare_the_upload_that_no_graph_can_hold(lengths_on, uploads):
    model = models.build("iterative", torch.zeros(5, 3), hidden_size=2).to("meta")
    ids, lengths = torch.ones(2, 2, device="meta").long(), torch.tensor([2, 1], device=lengths_on)
    found = []

    class Uploads(TorchDispatchMode):
        def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
            result = operator(*args, **(kwargs or {}))
            if operator is torch.ops.aten._to_copy.default and args[0].device != result.device:
                found.append(result)
            return result

    with Uploads():
        model(ids, lengths, ids, lengths)
    assert len(found) == uploads


class Rehearsing(StaticStep):
    """Warms up as a capture does: alone before each step, and among ranks at different steps."""

    def _prepare(self, position):
        super()._prepare(position)
        if position % self.ranks.count == self.ranks.rank:
            GraphedStep._warm_up(self, self.capacities[position])


def test_batches_cut_ahead_are_the_planned_ones_from_any_step():
    take_step = make_step(StaticStep, size=75, batch_size=2)
    take_step._plan_epoch(0)
    for position in (3, 34, 35, 36, 0):
        take_step._prepare(position)
        planned = take_step.corpus.batch(take_step._batches[position], take_step._widths)
        assert all(map(torch.equal, take_step._batch, planned))


@pytest.mark.parametrize("name", ["iterative", "iterative-max"])
def test_warming_up_for_a_capture_leaves_the_training_as_it_was(name):
    options = {"name": name, "dropout": 0.2, "average_decay": 0.9}
    static, rehearsing = make_step(StaticStep, **options), make_step(Rehearsing, **options)
    assert_same_tensors(history(rehearsing, 4), history(static, 4))
    assert_same_tensors(rehearsing.optimizer.state(), static.optimizer.state())


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("precision", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("name", models.NAMES)
def test_graph_replay_gives_the_eager_losses(name, precision):
    options = {"device": "cuda", "dropout": 0.1, "precision": precision}
    eager, graphed = (history(make_step(k, name, **options)) for k in (StaticStep, GraphedStep))
    assert_same_tensors(graphed, eager, 1e-4)


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("name", ["iterative", "iterative-max"])
def test_a_gpu_run_resumes_to_the_same_bits(name):
    whole, resumed = (make_step(GraphedStep, name, device="cuda", full_size=True) for _ in range(2))
    history(whole, 2)
    resumed.optimizer.restore(whole.optimizer.state())
    for take_step in (whole, resumed):
        for step in range(2, 6):
            take_step(step)
    assert_same_tensors(resumed.optimizer.state(), whole.optimizer.state())


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize("kind", [StaticStep, GraphedStep])
def test_a_gpu_step_never_waits_for_the_device(kind):
    take_step = make_step(kind, device="cuda")
    history(take_step, take_step.steps_per_epoch)
    torch.cuda.set_sync_debug_mode("error")
    try:
        take_step(1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert take_step.totals[0] > 0
