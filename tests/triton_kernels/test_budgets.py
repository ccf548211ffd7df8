"""What the compiler makes of the Triton kernels, through their own launchers and without a GPU."""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor

import pytest

from tests.triton_kernels.cases import compile_case

pytestmark = [
    pytest.mark.compiled,
    pytest.mark.skipif(sys.platform != "linux", reason="Triton runs on Linux alone"),
]

SHARED_LIMIT = 48 * 1024  # what every device gives unasked; sm_86 and sm_89 stop at 99 KB
REGISTER_FILE = 65536

QUICK = [
    (90, "lstm", 50, "float32"),
    (80, "compact_gru", 128, "bfloat16"),
    (90, "coattention", 100, "float32"),
    (80, "joined_attention", 100, "tf32"),
    (90, "spans", 15, "float32"),
    (90, "embedding", 100, "float32"),
    (90, "pointwise", 128, "float32"),
]
SLOW = [
    (80, "lstm", 50, "float16"),
    (90, "lstm", 128, "float32"),
    (80, "packed_lstm", 128, "bfloat16"),
    (90, "compact_lstm", 128, "float16"),
    (90, "compact_lstm", 64, "float32"),
    (90, "gru", 128, "float32"),
    (80, "gru", 80, "float16"),
    (90, "packed_gru", 64, "bfloat16"),
    (80, "packed_gru", 120, "float32"),
    (89, "gru_inference", 100, "float16"),
    (80, "lstm", 100, "float32"),
    (90, "packed_lstm", 64, "bfloat16"),
    (90, "packed_lstm", 120, "float16"),
    (80, "packed_lstm", 1, "float32"),
    (90, "lstm_inference", 80, "bfloat16"),
    (86, "lstm_inference", 17, "tf32"),
    (80, "coattention", 100, "float32"),
    (90, "coattention", 100, "bfloat16"),
    (90, "coattention", 600, "float32"),
    (80, "coattention", 600, "float16"),
    (90, "coattention", 1, "tf32"),
    (90, "joined_attention", 240, "float16"),
    (80, "general_attention", 200, "float32"),
    (90, "general_attention", 127, "float16"),
    (90, "general_attention", 301, "bfloat16"),
    (89, "joined_attention", 1024, "bfloat16"),
    (80, "spans", 15, "bfloat16"),
    (80, "embedding", 301, "float32"),
    (80, "pointwise", 301, "bfloat16"),
    (90, "pairing", 100, "float32"),
    (80, "pairing", 301, "float32"),
    (90, "orthogonalising", 128, "float32"),
    (80, "orthogonalising", 253, "tf32"),
    (90, "match_lstm", 120, "float32"),
    (90, "normalised_cell", 100, "float32"),
    (80, "gated_cell", 100, "float32"),
]


def new_process():
    """This process's Triton may be the interpreter, which cannot compile."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


@pytest.fixture(scope="module")
def compiled():
    with new_process() as pool:
        yield lambda *case: pool.submit(compile_case, *case).result()


@pytest.mark.parametrize(
    ("capability", "case", "size", "precision"),
    [*QUICK, *(pytest.param(*case, marks=pytest.mark.slow) for case in SLOW)],
)
def test_budgets(compiled, capability, case, size, precision):
    kernels, launches = compiled(capability, case, size, precision)
    assert launches >= len(kernels) >= 1
    for kernel in kernels:
        assert kernel["stack"] == 0, kernel
        assert kernel["registers"] * kernel["threads"] <= REGISTER_FILE, kernel
        assert kernel["shared"] <= SHARED_LIMIT, kernel
        assert not kernel["atomics"], kernel
        multiplies = "attention" in case and kernel["name"] in ("attend_kernel", "gradient_kernel")
        assert kernel["tf32"] == (multiplies and precision == "tf32"), kernel
        assert kernel["tensor_cores"] == (multiplies and precision != "float32"), kernel


@pytest.mark.parametrize("cell", ["lstm", "gru"])
def test_a_step_keeps_the_weights_in_registers(compiled, cell):
    kernels = compiled(90, cell, 50, "float32")[0]
    assert not any(kernel["stack"] for kernel in kernels)
    loops = {kernel["name"]: kernel["loop"] for kernel in kernels}
    for name, loads in [("forward_kernel", 1), ("backward_kernel", 3)]:
        loop = loops[name]
        assert loop["LDG"] <= loads, loop
        assert loop["BAR"] <= 2, loop
        assert 48 <= loop["FFMA"] <= 70, loop  # 52 columns, in four chains that start with FMUL
        assert loop.total() <= 260, loop


@pytest.mark.parametrize(
    ("case", "size", "count", "per_call"),
    [
        ("lstm", 50, 4, 4),
        ("coattention", 100, 4, 4),
        ("spans", 15, 4, 4),
        ("embedding", 100, 1, 1),
        ("pointwise", 128, 3, 4),
        pytest.param("pairing", 100, 1, 1, marks=pytest.mark.slow),
        pytest.param("orthogonalising", 128, 7, 15, marks=pytest.mark.slow),
    ],
)
def test_no_length_or_batch_size_compiles_again(compiled, case, size, count, per_call):
    shapes = [(1, 1, 1), (64, 16, 16), (1, 400, 100), (32, 17, 1), (7, 131, 11), (16, 1, 33)]
    kernels, launches = compiled(90, case, size, "float32", shapes)
    assert len(kernels) == count
    assert launches == per_call * len(shapes)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "most"), [("match_lstm", 2), ("gated_cell", 4)])
def test_generated_kernels_do_not_depend_on_the_sizes(compiled, case, most):
    """A question of one token is a row, so a user's cell then has another program."""
    shapes = [(1, 1, 1), (64, 16, 16), (1, 400, 100), (32, 17, 1), (7, 131, 11), (16, 1, 33)]
    kernels, launches = compiled(90, case, 75, "float32", shapes)
    assert len(kernels) <= most
    assert launches == 2 * len(shapes)
