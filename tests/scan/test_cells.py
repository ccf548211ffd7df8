"""Cells as people write them fuse, and give the float64 loop's outputs and gradients."""

import pytest
import torch

from bench.cells import CELLS
from tests.targets import assert_close, check, reference, targets_of

from .cells import FUSED
from .helpers import Problem


@targets_of("scan", slow="interpreted")
@pytest.mark.parametrize("name", FUSED)
def test_a_cell_fuses(target, name):
    reverse = list(FUSED).index(name) % 2 == 1
    problem = Problem(FUSED[name], (2, 0, 1) if target.simulated else (4, 0, 2, 5), reverse=reverse)
    check(target, "scan", problem.function, problem.inputs)


@targets_of("scan", but="interpreted")
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize(("batch", "n"), [(1, 3), (1, 1), (5, 5)])
def test_sizes_that_are_one_or_alike_confuse_no_axes(target, name, batch, n):
    problem = Problem(FUSED[name], [5] * batch, 5, sizes=(5, 5), n=n)
    check(target, "scan", problem.function, problem.inputs)


@targets_of("scan")
@pytest.mark.parametrize("name", CELLS)
def test_the_timed_cells_at_their_timed_width(target, name):
    lengths = (2,) if target.simulated else (300, 9, 17, 131, 1, 22, 13, 5)
    problem = Problem(CELLS[name], lengths, max(lengths), sizes=(200, 100), n=19)
    check(target, "scan", problem.function, problem.inputs)


@targets_of("scan", but="interpreted")
@pytest.mark.parametrize("name", FUSED)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(target, name, mode):
    problem = Problem(FUSED[name], (2, 1))
    want = reference(problem.function, problem.inputs)
    with target.running("scan"), mode():
        outputs = problem.function(**{k: x.to(target.device) for k, x in problem.inputs.items()})
    got = {f"output {k}": y for k, y in enumerate(outputs)}
    assert_close(got, {key: want[key] for key in got})
