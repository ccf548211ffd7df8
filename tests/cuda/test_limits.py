"""The edges of the CUDA back end's own buckets, tiles and limits."""

from unittest import mock

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.ops import cells, crossover, layout
from iterqa_fast.ops._dispatch import backends
from iterqa_kernels import contract
from iterqa_kernels.cuda import runtime
from iterqa_kernels.cuda.recurrence import is_wide
from tests import emulator
from tests.cuda.cases import CELLS, EMULATED
from tests.ops import test_attention as attention
from tests.ops import test_match_lstm as match_lstm
from tests.ops import test_recurrence as recurrence
from tests.targets import check, check_16_bit

pytestmark = [pytest.mark.emulated, pytest.mark.usefixtures("gpu")]

HALVES = [torch.bfloat16, torch.float16]


def refusal(op, *sizes):
    if op in CELLS:
        sizes = (*sizes, getattr(contract, op.upper()))
    return backends.refusal("cuda", op, torch.device("cpu"), torch.float32, *sizes)


@pytest.mark.parametrize(
    ("cell", "hidden"),
    [
        *[("lstm", hidden) for hidden in (32, 33, 52, 53, 65, 81, 101, 121, 152)],
        *[("gru", hidden) for hidden in (52, 53, 81, 101, 152)],
    ],
)
def test_recurrence_buckets(cell, hidden):
    check(EMULATED, cell, recurrence.run, recurrence.problem([5], 5, hidden=hidden, cell=cell))


@pytest.mark.parametrize("hidden", [32, 33, 64, 65, 96, 97, 121])
def test_match_lstm_buckets(hidden):
    check(EMULATED, "match_lstm", match_lstm.run, match_lstm.problem([3], [5], hidden))


@pytest.mark.parametrize("dtype", HALVES)
def test_16_bit_at_the_largest_sizes(dtype):
    for cell in CELLS:
        inputs = recurrence.problem([6], 6, 24, 152, cell=cell)
        check_16_bit(EMULATED, cell, recurrence.run, inputs, dtype)
    check_16_bit(
        EMULATED, "match_lstm", match_lstm.run, match_lstm.problem([4], [100], 128, 24), dtype
    )
    for width in (599, 600):
        inputs = attention.problem([9], [17], width)
        check_16_bit(EMULATED, "attention", iq.ops.coattention, inputs, dtype)


def test_a_recurrence_walks_past_the_250_rows_that_it_plans_at_a_time():
    check(EMULATED, "lstm", recurrence.run, recurrence.problem([250, 251, 503], 503))


def test_so_does_the_loop_that_fetches_nothing_ahead():
    inputs = recurrence.problem([252], 252, hidden=129, directions=1, cell="gru")
    check(EMULATED, "gru", recurrence.run, inputs)


def test_match_lstm_walks_past_them_too():
    check(EMULATED, "match_lstm", match_lstm.run, match_lstm.problem([253], [2]))


def test_the_longest_question():
    check(EMULATED, "match_lstm", match_lstm.run, match_lstm.problem([2], [512]))


@pytest.mark.parametrize("width", [128, 129, 132, 1023, 1024])
def test_attention_panels(width):
    check(EMULATED, "attention", iq.ops.coattention, attention.problem([35], [5], width))


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
@pytest.mark.parametrize(("offset", "stride"), [(1, 8), (2, 8), (0, 10)])
def test_attention_on_rows_that_a_vector_load_cannot_read(dtype, offset, stride):
    def shifted(p, **rest):
        rows = torch.nn.functional.pad(p, (0, stride - 8)).flatten()
        rows = torch.nn.functional.pad(rows, (offset, 0))[offset:]
        return iq.ops.coattention(rows.view(1, 9, stride)[..., :8], **rest)

    check_16_bit(EMULATED, "attention", shifted, attention.problem([9], [5], 8), dtype)


@pytest.mark.parametrize(
    ("op", "sizes", "reason"),
    [
        ("lstm", [513], "hidden sizes up to 512; got 513"),
        ("gru", [513], "hidden sizes up to 512; got 513"),
        ("attention", [1025], "widths up to 1024; got 1025"),
        ("match_lstm", [129, 10], "hidden sizes up to 128; got 129"),
        ("match_lstm", [10, 513], "questions of up to 512 tokens; got 513"),
    ],
)
def test_sizes_past_the_limits_are_refused(op, sizes, reason):
    assert reason in refusal(op, *sizes)


@pytest.mark.parametrize(
    ("architecture", "cell", "limit"),
    [
        *[("sm_80", "lstm", 128), ("sm_80", "gru", 152)],
        *[("sm_86", "lstm", 120), ("sm_86", "gru", 128)],
        *[("sm_75", "lstm", 100), ("sm_75", "gru", 128)],
    ],
)
def test_with_less_shared_memory_a_layer_is_wide_sooner(architecture, cell, limit):
    """A wide layer's launches are those of `test_a_wide_layer_launches_once_a_step`."""
    for hidden, launches in [(limit, 4), (limit + 1, 10)]:
        with emulator.activate(architecture=architecture) as gpu:
            inputs = recurrence.problem([2], 2, hidden=hidden, cell=cell)
            check(EMULATED, cell, recurrence.run, inputs)
            assert gpu.launches == launches


@pytest.mark.parametrize(("architecture", "limit"), [("sm_80", 120), ("sm_86", 96), ("sm_75", 96)])
def test_match_lstm_with_less_shared_memory(architecture, limit):
    has = emulator.SHARED_LIMITS[architecture]
    reason = f"size {limit + 1} needs .* bytes of shared memory, and the GPU has {has}"
    with emulator.activate(architecture=architecture):
        check(EMULATED, "match_lstm", match_lstm.run, match_lstm.problem([2], [35], limit))
        with iq.use_backend("cuda"), pytest.raises(RuntimeError, match=reason):
            match_lstm.run(**match_lstm.problem([2], [35], limit + 1))


@pytest.mark.parametrize(("steps", "state"), [(2, True), (5, False)])
def test_a_wide_layer_launches_once_a_step(gpu, steps, state):
    """Besides, forward has two launches and backward three, or four with an initial state."""
    inputs = recurrence.problem([steps, 1], steps, hidden=153, state=state)
    check(EMULATED, "lstm", recurrence.run, inputs)
    assert gpu.launches == 2 * steps + 5 + state


@pytest.mark.parametrize("cell", CELLS)
def test_a_t4_holds_the_most_that_a_wide_layer_can_have(cell):
    with emulator.activate(architecture="sm_75"):
        inputs = recurrence.problem([2], 2, hidden=512, directions=1, cell=cell)
        check(EMULATED, cell, recurrence.run, inputs)


@pytest.mark.parametrize("architecture", ["sm_75", "sm_86"])
def test_the_widest_attention_fits_every_gpu(architecture):
    def with_values(p, q, **masks):
        return iq.ops.attention(p, q, p_values=2 * p, q_values=2 * q, **masks)

    with emulator.activate(architecture=architecture):
        check(EMULATED, "attention", with_values, attention.problem([5], [3], 1024))


def test_a_newer_gpu_that_runs_the_ptx_for_a_t4_has_its_limits():
    """That PTX lacks the larger kernels, so the GPU's own shared memory is no guide."""
    with emulator.activate(compiled_for=75):
        assert not is_wide(torch.device("cpu"), 100, contract.LSTM)
        assert is_wide(torch.device("cpu"), 101, contract.LSTM)
        assert refusal("match_lstm", 97, 10).endswith("and the GPU has 65536")
        with (
            mock.patch.object(runtime.active, "refusal", return_value=None),
            iq.use_backend("cuda"),
            pytest.raises(RuntimeError, match="without opting in"),
        ):
            recurrence.run(**recurrence.problem([1], 1, hidden=101))


@pytest.mark.parametrize(
    ("architecture", "dtype", "hidden", "batch", "dense", "leaves"),
    [
        ("sm_90", torch.float32, 152, 32, True, False),
        ("sm_90", torch.float32, 153, 32, True, True),
        ("sm_75", torch.float16, 101, 32, True, True),
        ("sm_90", torch.bfloat16, 512, 256, False, False),
        ("sm_90", torch.bfloat16, 50, 255, True, False),
        ("sm_90", torch.bfloat16, 50, 256, True, True),
        # These two fall back instead, and warn.
        ("sm_90", torch.float32, 513, 32, True, False),
        ("sm_90", torch.float64, 153, 256, True, False),
    ],
)
def test_dense_wide_calls_and_large_dense_16_bit_batches_are_left_to_cudnn(
    architecture, dtype, hidden, batch, dense, leaves
):
    layer = (cells.LSTM, torch.device("cuda", 0), dtype, hidden)
    with (
        emulator.activate(architecture=architecture),
        mock.patch.object(runtime.active, "device_type", "cuda"),
    ):
        assert crossover.stock_is_faster(*layer, layout.grid(batch, 9), dense, True) == leaves


def test_the_compiler_takes_whether_a_layer_is_wide_as_a_constant():
    def choice(x):
        layer = (cells.LSTM, torch.device("cuda", 0), x.dtype, 153)
        return x + crossover.stock_is_faster(*layer, layout.grid(2, 9), True, True)

    with mock.patch.object(runtime.active, "device_type", "cuda"):
        assert torch.compile(choice, fullgraph=True, backend="eager")(torch.zeros(())) == 1
