"""A training step along the path that it takes on a GPU, but on CPU tensors.

The CUDA kernels run in the emulator, and Triton's in its interpreter. docs/gpu.md gives the counts.
"""

import collections
import contextlib
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_all_only, tree_map_only

import iterqa_fast as iq
from iterqa_fast.models import tables
from iterqa_fast.ops import layout, spans
from iterqa_fast.ops._dispatch import checks, compat
from iterqa_fast.ops._dispatch.op import Op
from iterqa_fast.training.steps import PlainStep, StaticStep
from tests import emulator
from tests.commands import assert_same_tensors
from tests.targets import INTERPRETED
from tests.training.test_steps import WITH_ATOMICS, history, make_step
from tests.triton_kernels.interpreter import quickened

pytestmark = [pytest.mark.emulated, *INTERPRETED]

# Every other operator that is no view counts as one launch.
LAUNCHES = {
    **dict.fromkeys(["empty", "new_empty", "empty_like", "new_empty_strided"], 0),
    **dict.fromkeys(["_unsafe_view", "promote_types"], 0),
    # These fill or copy a tensor, and then write into it.
    **dict.fromkeys(["slice_backward", "select_backward", "unfold_backward", "constant_pad_nd"], 2),
    **dict.fromkeys(["baddbmm", "scatter", "index_copy", "index_put", "masked_fill"], 2),
    "cumsum": 2,  # a scan prepares its state first
    "_thnn_fused_lstm_cell_backward_impl": 2,  # the gates, and the sum for the biases
    "_foreach_norm": 3,  # zeros, the partial sums, and their roots
}


class Counter(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        name = operator.overloadpacket.__name__
        if not operator.is_view:
            self.counts[name] += LAUNCHES.get(name, 1)
        if name.startswith("_foreach"):  # or else it would launch once for each tensor
            assert tree_all_only(torch.Tensor, torch.Tensor.is_contiguous, args), name
        if name.startswith("_thnn"):  # It has no kernel for a CPU, and a count needs no values.
            shapes = operator(*tree_map_only(torch.Tensor, lambda x: x.to("meta"), args))
            return tree_map_only(torch.Tensor, lambda x: torch.zeros_like(x, device="cpu"), shapes)
        return operator(*args, **(kwargs or {}))


def fused_cell(cell, x, state):
    """What `nn.LSTMCell` calls on a GPU."""
    products = x @ cell.weight_ih.T, state[0] @ cell.weight_hh.T
    return torch.ops.aten._thnn_fused_lstm_cell(*products, state[1], cell.bias_ih, cell.bias_hh)[:2]


def fused_dropout(x, rate):
    """What `F.dropout` calls on a GPU."""
    return torch.native_dropout(x, rate, True)[0]


@contextlib.contextmanager
def as_on_a_gpu(backend):
    """The host reads no lengths, the models take a GPU's ways, and a dispatch mode changes none."""
    with contextlib.ExitStack() as stack:
        for module in (checks, layout, spans):
            stack.enter_context(mock.patch.object(module, "readable", return_value=False))
        stack.enter_context(mock.patch.object(compat, "_count_modes", return_value=0))
        stack.enter_context(mock.patch.object(tables, "sums_with_atomics", return_value=True))
        stack.enter_context(iq.use_backend(backend))
        yield stack.enter_context(emulator.activate())


def count_launches(name, backend, precision):
    """Of the part that a CUDA graph holds: the CUDA kernels, Triton's, and torch's operators."""
    from triton.runtime.interpreter import InterpretedFunction

    launched, run = [], InterpretedFunction.run

    def uncounted(function):
        def call(*arguments, **options):
            counts = counter.counts.copy()
            function(*arguments, **options)
            counter.counts = counts

        return call

    def note_launch(kernel, *arguments, **options):
        """Of Triton's kernels, only the layouts have results that a later one must not lack."""
        launched.append(kernel)
        if kernel.fn.__name__ in ("embed_kernel", "pair_kernel"):
            uncounted(run)(kernel, *arguments, **options)  # the interpreter has its own operators

    with (
        as_on_a_gpu(backend) as gpu,
        quickened(),
        mock.patch.object(InterpretedFunction, "run", note_launch),
        mock.patch.object(Op, "_remember", uncounted(Op._remember)),  # it copies only on the host
        mock.patch.object(torch.nn.LSTMCell, "forward", fused_cell),
        mock.patch.object(torch.nn.functional, "dropout", fused_dropout),
    ):
        options = {"batch_size": 2, "size": 4, "precision": precision}
        take_step = make_step(StaticStep, name, full_size=True, **options)
        take_step._plan_epoch(0)
        take_step._prepare(0)
        with Counter() as counter:
            take_step._execute(0)
        return gpu.launches, len(launched), +counter.counts


@pytest.mark.parametrize(
    ("name", "backend", "precision", "ours", "products", "others"),
    [
        ("iterative", "cuda", "float32", 28, 16, 16),
        ("iterative", "cuda", "bfloat16", 28, 16, 22),
        ("iterative", "triton", "float32", 31, 16, 16),
        ("iterative-max", "cuda", "float32", 58, 41, 101),
    ],
)
def test_launches_of_a_training_step(name, backend, precision, ours, products, others):
    cuda, triton, operators = count_launches(name, backend, precision)
    assert bool(cuda) == (backend == "cuda")
    multiplied = sum(
        operators.pop(kind, 0) for kind in ("mm", "addmm", "addmm_", "bmm", "baddbmm_")
    )
    assert (cuda + triton, multiplied) == (ours, products)
    assert operators.total() <= others, operators
    assert not WITH_ATOMICS & set(operators)


@pytest.mark.parametrize(
    ("name", "steps"),
    [
        ("iterative", 2),
        pytest.param("iterative-max", 2, marks=pytest.mark.slow),
        pytest.param("iterative", 20, marks=pytest.mark.slow),
    ],
)
def test_the_gpu_path_gives_the_cpu_kernels_losses(name, steps):
    options = {"name": name, "batch_size": 2, "size": 60, "tokens": 20}
    with iq.use_backend("cpu"):
        expected = history(make_step(PlainStep, **options), steps)
    with as_on_a_gpu("cuda"), quickened(), iq.ops.record_backends() as used:
        got = history(make_step(StaticStep, **options), steps)
    on_cuda, on_triton = {"cuda"}, {"triton"}
    in_max = ["pair", "interaction", "newton_schulz"] if name == "iterative-max" else []
    assert used == {
        **dict.fromkeys(["lstm", "attention"], on_cuda),
        **dict.fromkeys(["embed", "span_loss", *in_max], on_triton),
    }
    assert_same_tensors(got, expected, 1e-4)
