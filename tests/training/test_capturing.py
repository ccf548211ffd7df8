"""Which users' models train under a CUDA graph. Without a GPU, mocks stand in for its refusals."""

import contextlib
import copy
import random
from unittest import mock

import pytest
import torch
from torch import nn

from iterqa_fast.data import Corpus
from iterqa_fast.data.demo import demo_task
from iterqa_fast.models.blueprints import find
from iterqa_fast.runs.settings import Settings
from iterqa_fast.training import steps
from iterqa_fast.training.capturing import graph_obstacle
from iterqa_fast.training.ranks import Ranks
from iterqa_fast.training.steps import GraphedStep, PlainStep, StaticStep, step_class
from tests.commands import assert_same_tensors
from tests.training.stock_reader import Mine
from tests.training.test_steps import history, needs_gpu


class Habitual(nn.Module):
    def __init__(self, word_vectors, habit=""):
        super().__init__()
        self.register_buffer("words", nn.functional.pad(word_vectors, (0, 0, 0, 1)))
        self.register_buffer("calls_on_device", torch.zeros(()))
        self.output = nn.Linear(word_vectors.shape[1], 2)
        self.habit, self.calls = habit, 0

    def forward(self, passage_ids, passage_lengths, question_ids, question_lengths):
        self.calls_on_device += 1
        self.calls += self.habit == "counts"
        if self.habit == "draws":
            random.random()
        if self.habit == "waits" and torch.cuda.get_sync_debug_mode() == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        return self.output(self.words[passage_ids]).unbind(2)


def model_and_corpus(kind=Habitual, **options):
    task = demo_task(42, 0)
    torch.manual_seed(0)
    return find(kind).build(task.vectors.matrix, options), Corpus.encode(task.train, task.vectors)


@pytest.fixture
def cuda():
    fake = mock.MagicMock(**{"get_sync_debug_mode.return_value": 0})
    fake.set_sync_debug_mode = lambda mode: fake.get_sync_debug_mode.configure_mock(
        return_value=mode
    )
    names = "get_sync_debug_mode set_sync_debug_mode default_generators current_device Stream"
    names += " current_stream stream CUDAGraph graph"
    with mock.patch.multiple(torch.cuda, **{name: getattr(fake, name) for name in names.split()}):
        yield fake


@pytest.mark.parametrize(
    ("habit", "reason"),
    [("", None), ("waits", "waits for the GPU"), ("draws", "freeze"), ("counts", "freeze")],
)
def test_an_obstacle_is_found_before_any_capture(habit, reason, cuda):
    model, corpus = model_and_corpus(habit=habit)
    before = copy.deepcopy(model.state_dict())
    obstacle = graph_obstacle(model, corpus.batch([0, 1]).inputs)
    assert obstacle is None if reason is None else reason in obstacle
    assert cuda.graph.called == (reason is None)
    assert cuda.get_sync_debug_mode() == 0
    assert_same_tensors(model.state_dict(), before)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_a_failed_capture_is_an_obstacle_and_gives_the_generator_back(cuda):
    model, corpus = model_and_corpus()
    cuda.graph.return_value.__exit__.side_effect = RuntimeError("not permitted\nSearch for it")
    assert graph_obstacle(model, corpus.batch([0]).inputs) == "its capture failed (not permitted)"
    generator = cuda.default_generators[0]
    generator.graphsafe_set_state.assert_called_once_with(generator.clone_state())


def test_an_obstacle_brings_plain_steps_and_a_notice(monkeypatch):
    model, corpus = model_and_corpus()
    gpu = torch.device("cuda")
    monkeypatch.setattr(torch.Tensor, "to", lambda tensor, _: tensor)
    monkeypatch.setattr(steps, "graph_obstacle", mock.Mock(side_effect=[None, "it waits"]))
    assert step_class(model, corpus, gpu, graphs=False) is PlainStep
    assert step_class(model, corpus, gpu, graphs=True) is GraphedStep
    with pytest.warns(match="Habitual trains without CUDA graphs: it waits"):
        assert step_class(model, corpus, gpu, graphs=True) is PlainStep


def take_steps(kind, model, corpus, device):
    return kind(model.to(device), corpus, Settings("", batch_size=16), Ranks(device))


def test_static_shapes_give_the_plain_losses_and_need_one_graph():
    cpu = torch.device("cpu")
    plain, static = (take_steps(k, *model_and_corpus(), cpu) for k in (PlainStep, StaticStep))
    assert_same_tensors(history(static), history(plain), 1e-4)
    assert len(set(static.capacities)) == 1


@pytest.mark.gpu
@needs_gpu
@pytest.mark.parametrize(("own", "expected"), [(Habitual, GraphedStep), (Mine, PlainStep)])
def test_a_gpu_captures_what_it_can_and_trains_the_rest(own, expected):
    gpu = torch.device("cuda", torch.cuda.current_device())
    pairs = [model_and_corpus(own) for _ in range(2)]
    for model, corpus in pairs:
        torch.manual_seed(0)
        model.to(gpu).try_out(corpus.to(gpu).batch([0, 1]).inputs)
    notice = pytest.warns(match="waits for") if own is Mine else contextlib.nullcontext()
    with notice:
        assert step_class(*pairs[0], gpu, graphs=True) is expected
    chosen, plain = (take_steps(k, *pair, gpu) for k, pair in zip((expected, PlainStep), pairs))
    assert_same_tensors(history(chosen), history(plain), 1e-3)
