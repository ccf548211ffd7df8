"""The compiled kernels give the reference's results, with no stray access and no race."""

import copy
import functools

import pytest

from . import calls, interpreter, on_cuda, on_triton
from .cases import DTYPES, F32, QUICK, SLOW, cuda

pytestmark = pytest.mark.ptx


@pytest.fixture(scope="module")
def kernels_of(process_for):
    """Runs a case, unless it has passed already, and returns the kernels that it launched."""
    return functools.cache(lambda case: process_for[case.backend](case.run))


@pytest.mark.parametrize(
    "case", [*QUICK, *(pytest.param(case, marks=pytest.mark.slow) for case in SLOW)], ids=str
)
def test_case(kernels_of, case):
    assert kernels_of(case)


def test_the_results_come_from_the_ptx():
    def with_differences_for_sums(launch):
        kernel = copy.copy(launch.kernel)
        kernel.instructions = [
            found._replace(name="sub") if found.text.startswith("add.f32") else found
            for found in kernel.instructions
        ]
        interpreter.run(launch._replace(kernel=kernel))

    with pytest.raises(AssertionError, match="output 0"):
        cuda("sm_90", F32, calls.lstm, 6).run(with_differences_for_sums)


@pytest.fixture(scope="module")
def launched(kernels_of):
    """The kernels of all the cases that have these fields."""

    def by_cases_with(**fields):
        cases = [case for case in QUICK + SLOW if fields.items() <= case._asdict().items()]
        return set().union(*map(kernels_of, cases))

    return by_cases_with


@pytest.mark.slow
def test_every_kernel_of_the_cuda_library_runs(launched):
    assert launched(backend="cuda", card="sm_90") == on_cuda.kernels("sm_90").keys()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_cuda_kernel_runs_on_a_t4_in_some_size(launched, dtype):
    def templates(names):
        return {name.partition("<")[0] for name in names}

    on_a_t4 = launched(backend="cuda", card="sm_75", dtype=dtype)
    assert templates(on_a_t4) == templates(on_cuda.kernels("sm_75"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields",
    [*({"dtype": dtype} for dtype in DTYPES), *({"card": card} for card in on_triton.CARDS)],
    ids=lambda fields: str(*fields.values()),
)
def test_every_triton_kernel_runs(launched, process_for, fields):
    assert launched(backend="triton", **fields) == process_for["triton"](on_triton.kernels)
