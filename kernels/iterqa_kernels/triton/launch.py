"""Compiles and launches kernels, with a plain rule for what is a compile-time constant.

Triton specialises a kernel on each integer that is 1 or a multiple of 16 and on each pointer's
alignment, and `do_not_specialize` does not reach into tuples. So `launch` compiles for stand-in
arguments that have none of these properties, and runs the result on the real ones:

    bool, str, None, Const    compile-time constants
    int                       a 64-bit argument
    float                     a float32 argument
    Tensor                    a pointer, of which only the dtype is known
    named tuple               any of these
"""

import collections
import functools
import os
import shutil
import threading
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED: bool = triton.knobs.runtime.interpret

# No loop here is long enough for software pipelining to repay its registers.
_OPTIONS = {"num_stages": 1, "enable_fp_fusion": True}

_compiled: dict[tuple[Any, ...], Any] = {}
_compiling = threading.Lock()


class Const(int):
    """An integer that is compiled in: a width or a tile size, never a length or a count."""


class _AnyPointer:
    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype

    def data_ptr(self) -> int:
        return 1


def _constant(value: Any) -> Any:
    if isinstance(value, Const):
        return tl.constexpr(int(value))
    return tl.constexpr(value) if isinstance(value, bool | str) else value


def _interpreted(value: Any) -> Any:
    if isinstance(value, tuple):
        return type(value)(*map(_interpreted, value))
    return _constant(value)


@functools.cache
def _sealed(fields: tuple[str, ...]) -> Any:
    """A tuple type with one more field, which holds a constant.

    Triton 3.6 forgets the constants of an inner tuple unless the outer one ends with a constant.
    """
    return collections.namedtuple("Sealed", [*fields, "seal"])


def _stand_in(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _AnyPointer(value.dtype)
    if isinstance(value, tuple):
        fields: Any = value
        return _sealed(fields._fields)(*map(_stand_in, value), tl.constexpr(0))
    return 2**32 + 1 if type(value) is int else _constant(value)


def _prepare(values: tuple[Any, ...], key: list[Any]) -> list[Any]:
    """The values with their tuples sealed. Appends to `key` all that the code depends on."""
    prepared = []
    for value in values:
        kind = type(value)
        if kind is int or kind is float:
            key.append(kind)
        elif value is None or kind is Const or kind is bool or kind is str:
            key.append(value)
        elif isinstance(value, tuple):
            key.append(kind)
            value = (*_prepare(value, key), 0)
        else:
            key.append(value.dtype)
        prepared.append(value)
    return prepared


def launch(
    kernel: Any,
    grid: tuple[int, int],
    like: Tensor,
    *args: Any,
    warps: int = 4,
    registers: int = 255,
) -> None:
    """Run a kernel on the device of `like`, in that device's current stream.

    `registers` is each thread's allowance. Without one, ptxas may spill to raise the occupancy.
    """
    if 0 in grid:
        return
    if INTERPRETED:
        with np.errstate(all="ignore"):  # infinities are as silent as on a GPU
            kernel[grid](*map(_interpreted, args))
        return
    device = like.get_device()
    description = [kernel.fn, device, warps, registers]
    prepared = _prepare(args, description)
    key = tuple(description)
    with torch.cuda.device(device):
        if key not in _compiled:
            with _compiling:
                options = {"num_warps": warps, "maxnreg": registers, **_OPTIONS}
                compiled = kernel.warmup(*map(_stand_in, args), grid=grid, **options)
                compiled[1, 1, 1]  # loads the binary, which two threads must not do at once
                _compiled[key] = compiled
        _compiled[key][*grid, 1](*prepared)


def cdiv(count: int, block: int) -> int:
    return -(-count // block)


def power_of_two(size: int, least: int) -> Const:
    return Const(max(least, 1 << (size - 1).bit_length()))


@functools.cache
def device_refusal(device: torch.device) -> str | None:
    """Why no Triton kernel can run on a device, or None."""
    if INTERPRETED and device.type in ("cpu", "cuda"):
        return None
    if device.type != "cuda":
        return f"it takes CUDA tensors, or CPU tensors under TRITON_INTERPRET=1; got {device.type}"
    if not torch.cuda.is_available():
        return "torch sees no GPU"
    if torch.version.hip:
        return "its kernels are written for NVIDIA GPUs"
    major, minor = torch.cuda.get_device_capability(device)
    if major < 8:
        return f"it needs compute capability 8.0 or more; {device} has {major}.{minor}"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton needs a C compiler for its launcher; install gcc or set CC"
    return None
