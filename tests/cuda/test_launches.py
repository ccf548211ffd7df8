"""What the host code does round the kernels: how often it launches, where, and on which stream."""

import contextlib
from unittest import mock

import pytest
import torch

from iterqa_kernels.cuda import runtime
from tests import emulator
from tests.cuda.cases import case, step

pytestmark = pytest.mark.emulated


@pytest.mark.parametrize(
    ("op", "launches", "products"),
    [("lstm", 4, 3), ("gru", 4, 3), ("attention", 2, 0), ("match_lstm", 6, 6)],
)
def test_launches_of_a_forward_and_backward_pass(op, launches, products):
    with (
        emulator.activate(device=1, stream=0x7F0000001000) as gpu,
        mock.patch.object(torch, "mm", wraps=torch.mm) as mm,
    ):
        step("cuda", op, *case(op, (3, 2)))
        assert (gpu.launches, gpu.last_device, gpu.last_stream) == (launches, 1, 0x7F0000001000)
    assert mm.call_count == products


@pytest.mark.parametrize(("current", "guarded"), [(0, {1: 1}), (1, {})])
def test_a_call_takes_its_tensors_device_and_that_devices_stream(gpu, current, guarded):
    launches_in_guard = {}

    @contextlib.contextmanager
    def guard(index):
        before = gpu.launches
        yield
        launches_in_guard[index] = gpu.launches - before

    real = runtime.Runtime()
    with (
        mock.patch.object(real, "library", emulator.library),
        mock.patch.object(torch.cuda, "device", guard),
        mock.patch.object(torch.cuda, "current_device", return_value=current),
        mock.patch.object(torch.cuda, "current_stream", lambda i: mock.Mock(cuda_stream=70 + i)),
    ):
        real.run(torch.device("cuda", 1), "rotate", torch.zeros(32), 0, 1, 32, 128, True)
    assert (launches_in_guard, gpu.last_device, gpu.last_stream) == (guarded, 1, 71)


def test_a_device_that_does_not_exist_is_a_reason():
    with emulator.activate(device=2):
        assert runtime.active.refusal("recurrence", torch.device("cpu"), 50) == "no device 2"
