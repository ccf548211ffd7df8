import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops._dispatch import probes
from iterqa_fast.ops.newton_schulz import NewtonSchulz
from tests.targets import TOLERANCE, assert_close, targets_of


def by_singular_values(x):
    """The definition, in float64."""
    u, s, v = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm().clamp(min=1e-12)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ v


def assert_right(results, matrices):
    """A 16-bit result is rounded once."""
    want = dict(enumerate(map(by_singular_values, matrices)))
    assert_close(dict(enumerate(results)), want, max(TOLERANCE, torch.finfo(matrices[0].dtype).eps))


def check(target, matrices):
    moved = [x.to(target.device) for x in matrices]
    with target.running("newton_schulz"):
        assert_right(NewtonSchulz(moved)(moved), matrices)


def test_plain_pytorch_keeps_the_order_of_mixed_shapes():
    matrices = [torch.randn(shape) for shape in [(6, 20), (20, 6), (9, 9), (6, 20)]]
    with iq.use_backend("reference"):
        assert_right(NewtonSchulz(matrices)(matrices), matrices)


@targets_of("newton_schulz")
def test_shapes_of_all_kinds_in_one_call(target):
    """The second is too long for the kernel."""
    check(target, [torch.randn(shape) for shape in [(33, 70), (3, 1025), (20, 6), (9, 9)]])


@targets_of("newton_schulz")
def test_each_matrix_has_its_own_norm(target):
    check(target, [scale * torch.randn(4, 7) for scale in (1e-14, 1e-11, 0, 1e12)])


@targets_of("newton_schulz")
def test_16_bit(target):
    check(target, [torch.randn(5, 8).bfloat16()])


@pytest.mark.slow
@targets_of("newton_schulz")
def test_the_largest_sides(target):
    check(target, [torch.randn(256, 256)])
    check(target, [torch.randn(3, 1024)])


@pytest.mark.slow
@targets_of("newton_schulz")
def test_the_probe_passes(target):
    assert (
        probes.error("newton_schulz", target.backend, torch.device(target.device)) < TOLERANCE / 2
    )
