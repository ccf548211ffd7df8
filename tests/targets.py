"""The back ends under test, and their comparison with the float64 reference."""

import contextlib
import os
import sys
from dataclasses import dataclass
from unittest import mock

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops._dispatch.backends import KERNELS

TOLERANCE = 2e-5
HAS_GPU = torch.cuda.is_available()
# A sanitizer sees the ends of an allocation, which guard zones would put out of a kernel's reach.
SANITIZED = "PYTORCH_NO_CUDA_MEMORY_CACHING" in os.environ
NEEDS_GPU = (pytest.mark.gpu, pytest.mark.skipif(not HAS_GPU, reason="needs a GPU"))
INTERPRETED = (
    pytest.mark.interpreted,
    pytest.mark.skipif(HAS_GPU or sys.platform != "linux", reason="Triton is not interpreted here"),
)


@dataclass(frozen=True)
class Target:
    id: str
    backend: str
    device: str
    marks: tuple = ()

    @property
    def emulated(self):
        return self.backend == "cuda" and self.device == "cpu"

    @property
    def simulated(self):
        """Whether the kernels run thousands of times slower than they are meant to."""
        return self.backend != "cpu" and self.device == "cpu"

    @contextlib.contextmanager
    def running(self, op):
        """Select this back end, poison new buffers, and prove that it alone served the op."""
        with iq.use_backend(self.backend), iq.ops.record_backends() as used, guarded_buffers():
            yield
        assert used[op] == {self.backend}


TARGETS = [
    Target("cpu", "cpu", "cpu"),
    Target("emulated", "cuda", "cpu", (pytest.mark.emulated,)),
    Target("interpreted", "triton", "cpu", INTERPRETED),
    Target("cuda", "cuda", "cuda", NEEDS_GPU),
    Target("triton", "triton", "cuda", NEEDS_GPU),
]


def targets_of(op, but=None, slow=None):
    """Narrows the `target` fixture to the back ends that have a kernel for the op.

    `but` names a target to leave out, and `slow` one to mark so.
    """
    chosen = [
        pytest.param(t, marks=[*t.marks, *[pytest.mark.slow] * (t.id == slow)], id=t.id)
        for t in TARGETS
        if t.backend in KERNELS[op] and t.id != but
    ]
    return pytest.mark.parametrize("target", chosen, indirect=True)


@contextlib.contextmanager
def guarded_buffers():
    """Buffers from `new_empty` start as NaN, between guard zones that must stay untouched."""
    guard, poison, zones = 0 if SANITIZED else 256, 0xFF, []
    new_empty = torch.Tensor.new_empty

    def guarded(self, *args, **options):
        plain = new_empty(self, *args, **options)
        if plain.nbytes == 0:
            return plain
        raw = torch.full([plain.nbytes + 2 * guard], poison, dtype=torch.uint8, device=plain.device)
        zones.extend([raw[:guard], raw[guard + plain.nbytes :]])
        return plain.set_(raw.untyped_storage(), guard // plain.itemsize, plain.shape)

    with mock.patch.object(torch.Tensor, "new_empty", guarded):
        yield
    assert all((zone == poison).all() for zone in zones), "a kernel wrote outside its buffer"


def relative_error(got, want):
    """The largest difference, over the largest magnitude. NaN anywhere gives infinity."""
    assert got.shape == want.shape
    if want.numel() == 0:
        return 0.0
    got, want = got.detach().double().cpu(), want.detach().double().cpu()
    difference = (got - want).abs().nan_to_num(torch.inf, torch.inf).max().item()
    return difference / (want.abs().max().item() or 1.0)


def assert_close(got, want, tolerance=TOLERANCE):
    """Compare two dicts of tensors."""
    assert got.keys() == want.keys()
    errors = {name: relative_error(got[name], want[name]) for name in want}
    assert all(error < tolerance for error in errors.values()), errors


def evaluate(function, inputs, dtype=torch.float32, device="cpu", seeded=True):
    """Outputs and all input gradients of `function(**inputs)`. Unless `seeded`, of their sum."""
    leaves = {
        name: x.detach().to(device, dtype).requires_grad_()
        if x.is_floating_point()
        else x.to(device)
        for name, x in inputs.items()
    }
    outputs = [y for y in function(**leaves) if y is not None]
    generator = torch.Generator().manual_seed(1)
    # Multiples of 1/16 are the same numbers in every dtype.
    seeds = [
        torch.randint(-32, 33, y.shape, generator=generator).to(y) / 16 if seeded else 1
        for y in outputs
    ]
    wanted = {name: x for name, x in leaves.items() if x.requires_grad}
    total = sum((y * seed).sum() for y, seed in zip(outputs, seeds))
    grads = torch.autograd.grad(total, list(wanted.values()), materialize_grads=True)
    results = {f"output {k}": y.detach() for k, y in enumerate(outputs)}
    return results | {f"d {name}": grad for name, grad in zip(wanted, grads)}


def reference(function, inputs, dtype=torch.float64, seeded=True):
    with iq.use_backend("reference"):
        return evaluate(function, inputs, dtype, seeded=seeded)


def check(target, op, function, inputs):
    """Float32 on the target against float64 on the reference. Returns the target's results."""
    with target.running(op):
        got = evaluate(function, inputs, device=target.device)
    assert_close(got, reference(function, inputs))
    return got


def check_16_bit(target, op, function, inputs, dtype):
    """The error against float64 is at most twice that of the reference in the same dtype."""
    inputs = {name: x.to(dtype) if x.is_floating_point() else x for name, x in inputs.items()}
    with target.running(op):
        got = evaluate(function, inputs, dtype, target.device)
    exact, plain = reference(function, inputs), reference(function, inputs, dtype)
    for name in exact:
        assert got[name].dtype == plain[name].dtype, name
        bound = max(2 * relative_error(plain[name], exact[name]), TOLERANCE)
        assert relative_error(got[name], exact[name]) <= bound, name
    return got


def padded(lengths, steps, *width, scale=1.0):
    """Random rows [B, steps, *width] with NaN as padding, and their mask."""
    mask = torch.arange(steps) < torch.tensor(lengths, dtype=torch.int64)[:, None]
    x = scale * torch.randn(len(lengths), steps, *width)
    x[~mask] = torch.nan
    return x, mask


def far_apart(rows, device):
    """A copy of a few rows [R, D] whose last one starts past element 2³¹ of untouched memory."""
    stride = 2**31 // (len(rows) - 1) + 4
    if device.type == "cuda" and torch.cuda.mem_get_info(device)[1] < 14 * 10**9:
        pytest.skip("needs a GPU of 14 GB")
    memory = torch.empty(stride * (len(rows) - 1) + rows.shape[1], dtype=rows.dtype, device=device)
    return memory.as_strided(rows.shape, (stride, 1)).copy_(rows)
