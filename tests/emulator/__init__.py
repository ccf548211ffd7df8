"""Runs the CUDA back end on the CPU: the same kernel source, host code and Python."""

import contextlib
import ctypes
import functools
import shutil
from unittest import mock

import pytest
import torch

from iterqa_kernels import native
from iterqa_kernels.cuda import runtime

from . import build

SHARED_LIMITS = {"sm_75": 64 * 1024, "sm_80": 163 * 1024, "sm_86": 99 * 1024, "sm_90": 227 * 1024}


class Gpu(ctypes.Structure):
    """The emulated GPU's settings, and what it has seen."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in (
            *("reverse", "architecture", "shared_limit", "devices"),
            *("launches", "last_device", "last_stream", "divert"),
        )
    )


@functools.cache
def library():
    if not shutil.which(build.COMPILER):
        pytest.skip(f"the emulator needs {build.COMPILER}")
    return native.Library(build.library())


class _EmulatedRuntime(runtime.Runtime):
    device_type = "cpu"

    def __init__(self, device, stream):
        super().__init__()
        self.device, self._stream = device, stream

    def library(self):
        return library()

    def is_usable(self):
        return True

    def current_index(self):
        return self.device

    def stream(self, index):
        return self._stream


@contextlib.contextmanager
def activate(*, reverse=False, architecture="sm_90", compiled_for=None, device=0, stream=0):
    """Make the "cuda" back end take CPU tensors. Yields the `Gpu`, one of two devices.

    `reverse` runs blocks, warps and lanes in reverse order.
    `compiled_for` is 75 or 80, the virtual architecture of the code; by default, setup.py's choice.
    """
    find = library().symbols.emulated_gpu
    find.restype = ctypes.POINTER(Gpu)
    pointer = find()
    previous = Gpu.from_buffer_copy(pointer.contents)
    compiled_for = compiled_for or (75 if architecture == "sm_75" else 80)
    pointer[0] = Gpu(reverse, compiled_for, SHARED_LIMITS[architecture], devices=2)
    library().symbols.forget_opt_ins()
    try:
        with (
            mock.patch.object(runtime, "active", _EmulatedRuntime(device, stream)),
            # torch.mm stands in for cuBLAS. On AMX, oneDNN's lets a row's NaN reach the row before.
            torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
        ):
            yield pointer.contents
    finally:
        pointer[0] = previous
