import warnings

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops import layout
from iterqa_fast.ops._dispatch import backends
from iterqa_fast.ops.embed import Texts, embed
from tests.targets import targets_of

VECTORS = torch.arange(35.0).view(7, 5)


def laid_out(device, *both):
    moved = [Texts(ids.to(device), lengths.to(device), rows) for ids, lengths, rows in both]
    return [
        [x.tolist() for x in (rows, at.places, at.layout.lengths, at.layout.starts)]
        for rows, at in embed(VECTORS.to(device), *moved)
    ]


@targets_of("embed")
@pytest.mark.parametrize(
    ("lengths", "steps", "capacity"),
    [
        ([3, 0, 4], 4, 7),
        ([3, 0, 4], 4, None),
        ([70, 1], 70, 300),  # more spare rows than steps
        ([1 << 40, -1, 2], 3, 8),
        ([3, 4], 4, 5),  # too few rows, which nobody can check on a GPU
        ([0], 0, None),
        pytest.param([1, 0, 2] * 44, 2, 140, marks=pytest.mark.slow),
    ],
)
def test_the_kernel_lays_a_batch_out_as_plain_pytorch_does(
    target, monkeypatch, lengths, steps, capacity
):
    monkeypatch.setattr(layout, "readable", lambda _: False)
    batch = len(lengths)
    passages = torch.randint(10, (batch, steps + 2))[:, 2:], torch.tensor(lengths), capacity
    questions = torch.randint(10, (batch, 3)).int(), torch.randint(4, (batch,)), 3 * batch - 1
    with target.running("embed"):
        got = laid_out(target.device, passages, questions)
    with iq.use_backend("reference"):
        assert got == laid_out("cpu", passages, questions)


@pytest.mark.parametrize("backend", ["auto", "cpu"])
def test_on_a_cpu_plain_pytorch_serves_without_a_warning(backend):
    texts = torch.tensor([[1, 9], [2, 3]]), torch.tensor([2, 1]), None
    with warnings.catch_warnings(action="error"), iq.use_backend(backend):
        rows, places, lengths, starts = laid_out("cpu", texts, texts)[0]
    assert rows == VECTORS[[1, 6, 2]].tolist()
    assert (places, lengths, starts) == ([0, 1, 2], [2, 1], [0, 2, 3])


@pytest.mark.parametrize("backend", ["auto", "cuda"])
def test_so_it_does_on_a_gpu_too_old_for_triton(monkeypatch, backend):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (7, 5))
    with warnings.catch_warnings(action="error"), iq.use_backend(backend):
        assert backends.choose("embed", torch.device("cuda"), torch.float32) == "reference"
