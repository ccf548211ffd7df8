import pytest
import torch

from iterqa_fast.ops._dispatch import probes
from iterqa_fast.ops.interaction import interaction
from tests import targets

pytestmark = targets.targets_of("interaction")


def problem(upper, lower, width):
    rows = {"x": upper + (lower or 0), "upper": upper, "lower": lower}
    return {name: torch.randn(count, width) for name, count in rows.items() if count is not None}


def run(**inputs):
    return [interaction(**inputs)]


@pytest.mark.parametrize("sizes", [(11, 6, 131), (9, None, 4), (0, 3, 1), (8, 0, 5), (0, 0, 2)])
def test_against_float64(target, sizes):
    targets.check(target, "interaction", run, problem(*sizes))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit(target, dtype):
    targets.check_16_bit(target, "interaction", run, problem(5, 4, 24), dtype)


@pytest.mark.parametrize("frozen", ["x", "upper", "lower"])
def test_strided_inputs_of_which_one_needs_no_gradient(target, frozen):
    def sliced(**inputs):
        inputs[frozen] = inputs[frozen].detach()
        return run(**{name: x[:, 1:] for name, x in inputs.items()})

    targets.check(target, "interaction", sliced, problem(3, 2, 6))


def test_blocks_that_do_not_add_up_never_reach_the_kernel(target):
    x, upper, lower = (x.to(target.device) for x in problem(3, 2, 4).values())
    with pytest.raises(RuntimeError, match="lower must be"), target.running("interaction"):
        interaction(x, upper, lower[1:])


def test_the_probe_passes(target):
    assert probes.error("interaction", target.backend, torch.device(target.device)) < 1e-6
