"""The race check can fail: it does when a barrier is taken out of one of our own kernels."""

import copy
import re

import pytest

from . import calls, interpreter
from .cases import BF16, F16, F32, cuda, triton
from .errors import RaceError

pytestmark = pytest.mark.ptx


def races_without(launch, place):
    """Runs a launch that jumps over one instruction, and puts its tensors back as they were."""
    kernel = copy.copy(launch.kernel)
    kernel.instructions = code = list(kernel.instructions)
    code[place] = code[place]._replace(name="bra", modifiers=frozenset(), operands=[place + 1])
    storages = [tensor.untyped_storage() for tensor in launch.tensors]
    copies = [storage.clone() for storage in storages]
    try:
        interpreter.run(launch._replace(kernel=kernel))
    except RaceError:
        return True
    finally:
        for storage, before in zip(storages, copies):
            storage.copy_(before)
    return False


def remove_each_barrier(case):
    """Each kernel with barriers -> whether its last launch races without each one in turn."""
    outcomes = {}

    def execute(launch):
        code = launch.kernel.instructions
        places = [k for k, found in enumerate(code) if found.text.startswith("bar.sync")]
        if places:
            outcomes[launch.name] = [races_without(launch, place) for place in places]
        interpreter.run(launch)

    case.run(execute)
    return outcomes


@pytest.mark.parametrize(
    "case",
    [
        cuda("sm_90", F32, calls.lstm, 50, "ragged", (3, 0, 4)),
        triton("sm_90", F32, calls.lstm, 50, "ragged", (3, 0, 4)),
        pytest.param(cuda("sm_90", F32, calls.match_lstm, 20), marks=pytest.mark.slow),
        pytest.param(cuda("sm_90", F32, calls.gru, 153, "one_direction"), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_recurrence_races_without_any_one_of_its_barriers(process_for, case):
    outcomes = process_for[case.backend](remove_each_barrier, case)
    passes = [races for name, races in outcomes.items() if re.search("forward|backward", name)]
    assert len(passes) == 2, outcomes
    assert all(map(all, passes)), outcomes


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "kernels"),
    [
        (cuda("sm_90", F32, calls.coattention, 8, (40,), (3,)), 2),
        (triton("sm_80", BF16, calls.joined_attention, 24), 4),
        (triton("sm_80", F16, calls.best_spans, 140), 1),
    ],
    ids=str,
)
def test_the_other_kernels_race_too(process_for, case, kernels):
    """Not without every barrier: some guard a path that the case does not take, or come twice."""
    outcomes = process_for[case.backend](remove_each_barrier, case)
    assert len(outcomes) == kernels
    assert all(map(any, outcomes.values())), outcomes
