"""The CUDA back end's wide LSTM and GRU, which launch once for each step."""

import pytest
import torch

from iterqa_fast.ops import layout
from iterqa_kernels import native
from iterqa_kernels.cuda import recurrence as kernels
from tests.ops import test_recurrence
from tests.ops.test_recurrence import problem, run
from tests.targets import TARGETS, check, check_16_bit, evaluate

pytestmark = pytest.mark.parametrize(
    "target",
    [pytest.param(t, marks=t.marks, id=t.id) for t in TARGETS if t.backend == "cuda"],
    indirect=True,
)


@pytest.mark.parametrize("hidden", [153, 200, 256, 300, 512])
def test_wide_hidden_sizes(target, cell, hidden):
    check(target, cell, run, problem([2, 0, 3], 3, hidden=hidden, cell=cell))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_wide_16_bit(target, cell, dtype):
    check_16_bit(target, cell, run, problem([4, 1], 4, 24, 153, cell=cell), dtype)


def test_wide_layers_multiply_whole_tiles(target, cell):
    """The steps have 17, 9, 8, 5, 4 and 1 sequences, each on the edge of a count."""
    lengths = torch.tensor([6, 5, 5, 5, 4, 3, 3, 3, 2, *[1] * 8])[torch.randperm(17)].tolist()
    hidden = 153 if target.simulated else 512
    check(target, cell, run, problem(lengths, 6, hidden=hidden, directions=1, cell=cell))


@pytest.fixture
def _every_layer_is_wide(monkeypatch):
    """The wide kernels take small layers too, which the emulator runs far more quickly."""
    entries, call = set(), native.Library.call

    def recorded(library, entry, packed):
        entries.add(entry)
        call(library, entry, packed)

    monkeypatch.setattr(kernels, "is_wide", lambda *sizes: True)
    monkeypatch.setattr(native.Library, "call", recorded)
    yield
    assert "wide_forward" in entries


@pytest.mark.usefixtures("_every_layer_is_wide")
class TestSmallLayersOnTheWideKernels:
    @pytest.mark.parametrize("hidden", [1, 17])
    def test_hidden_sizes(self, target, cell, hidden):
        check(target, cell, run, problem([3, 2], 3, hidden=hidden, cell=cell))

    def test_more_sequences_than_are_sorted_together(self, target, cell):
        check(target, cell, run, problem(torch.randint(0, 3, [259]).tolist(), 2, cell=cell))

    def test_a_sequence_gets_the_same_bits_wherever_it_is_sorted_to(self, target, cell):
        tensors = problem([2] * 18, 3, cell=cell)
        tensors["x"] = tensors["x"].nan_to_num()
        results = []
        for others in (0, 3):
            tensors["lengths"] = torch.tensor([2, *[others] * 17])
            with target.running(cell):
                results.append(evaluate(run_on_device_lengths, tensors, device=target.device))
        for name in ("output 0", "d x"):
            assert torch.equal(results[0][name][0], results[1][name][0])


def run_on_device_lengths(x, lengths, **rest):
    """Then the products round the kernels have the same sizes whatever the lengths."""
    return test_recurrence.run_rows(x, layout.grid(*x.shape[:2], lengths), **rest)


# Every other test of a recurrence holds for the wide kernels too.
for name, test in vars(test_recurrence).items():
    if name.startswith("test_") and "hidden_sizes" not in name:
        setattr(TestSmallLayersOnTheWideKernels, name, staticmethod(test))
