"""The emulator refuses what a GPU would, and catches the faults planted in faults.cu."""

import enum

import pytest
import torch

from iterqa_kernels.cuda import runtime
from tests import emulator

pytestmark = pytest.mark.emulated

KB = 1024
Fault = enum.IntEnum(
    "Fault",
    "NONE READS_AHEAD READS_BEHIND BARRIER_IN_BRANCH SHUFFLE_IN_BRANCH MISALIGNED_VECTOR "
    "UNWRITTEN_SHARED",
    start=0,
)


def rotates(fault=Fault.NONE, *, blocks=1, threads=64, shared=256, opt_in=True):
    """Launch the faulty kernel, and say whether its result is right."""
    values = torch.arange(64.0)
    runtime.active.run(values.device, "rotate", values, fault, blocks, threads, shared, opt_in)
    kept = torch.arange(32.0) + (0 if fault == Fault.READS_BEHIND else 32)
    return torch.equal(values, kept.repeat(2))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_sound_kernel_runs_in_either_order(reverse):
    with emulator.activate(reverse=reverse):
        assert rotates()


@pytest.mark.parametrize(
    ("fault", "shows_in_reverse"), [(Fault.READS_AHEAD, False), (Fault.READS_BEHIND, True)]
)
def test_each_race_shows_in_one_order_alone(fault, shows_in_reverse):
    with emulator.activate(reverse=shows_in_reverse):
        assert not rotates(fault)
    with emulator.activate(reverse=not shows_in_reverse):
        assert rotates(fault)


def test_unwritten_shared_memory_spoils_the_result(gpu):
    assert rotates()
    assert not rotates(Fault.UNWRITTEN_SHARED)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"threads": 1056}, "a block of 1056 threads"),
        ({"blocks": 2**31, "opt_in": False}, "a grid of 2147483648 blocks"),
        ({"blocks": 2**32 + 1}, "needs 4294967297 blocks"),
        ({"shared": 48 * KB + 1, "opt_in": False}, "without opting in"),
        ({"shared": 227 * KB + 1}, "shared memory are too many"),
        ({"fault": Fault.MISALIGNED_VECTOR}, r"misaligned address .*faults\.cu:\d+"),
        ({"fault": Fault.BARRIER_IN_BRANCH}, "divergent barrier: thread 0 .* thread 32 "),
        ({"fault": Fault.SHUFFLE_IN_BRANCH}, "divergent barrier: thread 0 .* thread 1 "),
    ],
)
def test_refusals_leave_the_emulator_usable(gpu, options, reason):
    with pytest.raises(RuntimeError, match=reason):
        rotates(**options)
    assert rotates()


def test_opting_in_to_shared_memory_holds_for_one_device(gpu):
    assert rotates(shared=48 * KB, opt_in=False)
    assert rotates(shared=227 * KB)
    assert rotates(shared=227 * KB, opt_in=False)
    runtime.active.device = 1
    with pytest.raises(RuntimeError, match="without opting in"):
        rotates(shared=227 * KB, opt_in=False)
