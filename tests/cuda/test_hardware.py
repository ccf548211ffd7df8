"""What only a GPU can show, for both GPU back ends: streams, devices, threads and graphs."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from iterqa_fast.ops._dispatch.backends import KERNELS
from tests.cuda.cases import CELLS, OPS, STEPS, assert_same_bits, case, exact, moved, step
from tests.ops import test_attention, test_match_lstm, test_recurrence
from tests.targets import NEEDS_GPU, assert_close

pytestmark = list(NEEDS_GPU)


def kernels_of(*ops):
    kernels = [(backend, op) for op in ops for backend in KERNELS[op] if backend != "cpu"]
    return pytest.mark.parametrize(("backend", "op"), kernels)


every_kernel = kernels_of(*OPS, "span_loss")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@pytest.fixture(autouse=True)
def _triton_needs_ampere(backend):
    if backend == "triton" and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton needs compute capability 8.0")


def fill(buffers, inputs):
    for name, x in inputs.items():
        buffers[name].copy_(x)


def full_size(op):
    """More blocks than a GPU runs at once, and weights that need the opt-in to shared memory."""
    p_lengths, q_lengths = torch.randint(1, 100, [150]).tolist(), (1 + torch.arange(150) % 30)
    if op in CELLS:
        hidden = 120 if torch.cuda.get_device_capability() >= (8, 0) else 100
        return test_recurrence.run, test_recurrence.problem(p_lengths, 100, 40, hidden, cell=op)
    if op == "attention":
        return test_attention.general, test_attention.problem(
            p_lengths, q_lengths.tolist(), 600, general=True
        )
    if op == "match_lstm":
        return test_match_lstm.run, test_match_lstm.problem(p_lengths, q_lengths.tolist(), 96, 40)
    return case(op)


@every_kernel
def test_a_side_stream(backend, op):
    """The inputs arrive late on the side stream, so a launch on any other reads the old ones."""
    function, inputs = case(op)
    late, buffers = moved(inputs, "cuda"), moved(case(op, (3, 3))[1], "cuda")
    stream = torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(backend, op, function, buffers)  # loading a kernel may wait for the whole device
        torch.cuda._sleep(500_000_000)
        fill(buffers, late)
        got = step(backend, op, function, buffers)
    stream.synchronize()
    assert_close(got, exact(op, function, inputs))


@needs_two_gpus
@every_kernel
def test_a_device_that_is_not_the_current_one(backend, op):
    function, inputs = full_size(op)
    with torch.cuda.device(0):
        want = step(backend, op, function, moved(inputs, "cuda:0"))
        got = step(backend, op, function, moved(inputs, "cuda:1"))
        assert torch.cuda.current_device() == 0
    assert {x.device.index for x in got.values()} == {1}
    assert_close(got, want)


@every_kernel
def test_two_threads_on_their_own_streams(backend, op):
    def work(function, inputs):
        stream = torch.cuda.Stream()
        with torch.cuda.stream(stream):
            on_gpu = moved(inputs, "cuda")
            results = [step(backend, op, function, on_gpu) for _ in range(20)]
        stream.synchronize()
        return results

    cases = [case(op), case(op, (5, 33))]
    with ThreadPoolExecutor(2) as pool:
        futures = [pool.submit(work, *each) for each in cases]
    for each, future in zip(cases, futures):
        want = exact(op, *each)
        for got in future.result():
            assert_close(got, want)


@every_kernel
def test_a_graph_replays_with_new_lengths(backend, op):
    """The capture itself fails if anything waits for the GPU."""
    function, inputs = case(op, (4, 9))
    buffers, graph, stream = moved(inputs, "cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(backend, op, function, buffers)
    with torch.cuda.graph(graph, stream=stream):
        got = step(backend, op, function, buffers)
    for lengths in [(STEPS, 2), (1, STEPS - 1)]:
        inputs = case(op, lengths)[1]
        fill(buffers, inputs)
        graph.replay()
        assert_close(got, exact(op, function, inputs))


@kernels_of(*CELLS, "match_lstm")
def test_lengths_on_the_host(backend, op):
    """They keep padding out of the products, which takes other paths than lengths on the GPU."""
    function, inputs = full_size(op)
    on_host = {name: x for name, x in inputs.items() if name.endswith("lengths")}
    assert on_host
    got = step(backend, op, function, moved(inputs, "cuda") | on_host)
    assert_close(got, exact(op, function, inputs))


@every_kernel
def test_repeats_give_the_same_bits(backend, op):
    function, inputs = full_size(op)
    inputs = moved(inputs, "cuda")
    first = step(backend, op, function, inputs)
    for _ in range(10):
        assert_same_bits(step(backend, op, function, inputs), first)


@pytest.mark.parametrize(("backend", "op"), [("cuda", cell) for cell in CELLS])
@pytest.mark.parametrize(
    "test",
    [
        test_a_side_stream,
        test_two_threads_on_their_own_streams,
        test_a_graph_replays_with_new_lengths,
        test_lengths_on_the_host,
        test_repeats_give_the_same_bits,
    ],
)
def test_the_same_holds_for_the_wide_kernels(backend, op, test, monkeypatch):
    monkeypatch.setattr("iterqa_kernels.cuda.recurrence.is_wide", lambda *sizes: True)
    test(backend, op)
