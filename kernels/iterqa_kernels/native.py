"""Loads the two native libraries, and turns a call into the struct that they take."""

import ctypes
import functools
import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch  # before any library, so that it shares torch's OpenMP threads
from torch import Tensor

_DTYPES = {
    torch.float32: 0,
    torch.bfloat16: 1,
    torch.float16: 2,
    torch.int64: 3,
    torch.int32: 4,
    torch.bool: 5,
}
_pack_tensor = struct.Struct("5q").pack
_PACK_SCALAR = {
    kind: struct.Struct(code).pack for kind, code in ((int, "q"), (bool, "q"), (float, "d"))
}
_ABSENT = _pack_tensor(0, 0, 0, 0, 0)
_SCRATCH_SLOTS = 4
_COMPILERS = {"cpu": "a C++ compiler", "cuda": "nvcc"}


def _append(parts: list[bytes], values: Sequence[Any]) -> None:
    for value in values:
        if value is None:
            parts.append(_ABSENT)
        elif pack := _PACK_SCALAR.get(type(value)):
            parts.append(pack(value))
        elif isinstance(value, tuple):
            _append(parts, value)
        elif isinstance(value, Tensor):
            shape = value.shape
            cols, stride = (shape[1], value.stride()[0]) if len(shape) == 2 else (1, 1)
            parts.append(
                _pack_tensor(value.data_ptr(), shape[0], cols, stride, _DTYPES[value.dtype])
            )
        else:  # one of numpy's integers
            parts.append(_PACK_SCALAR[int](value))


class Library:
    """A shared library with the C ABI of csrc/include/iterqa.h."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.symbols = ctypes.CDLL(str(path))

    def run(
        self,
        entry: str,
        call: tuple[Any, ...],
        scratch: Sequence[Tensor | None] = (),
        *,
        threads: int = 0,
        isa: int = 0,
        device: int = 0,
        stream: int = 0,
    ) -> None:
        """Call `iq_<entry>`, and raise the failure that it reports."""
        parts = [struct.pack("4q", threads, isa, device, stream)]
        _append(parts, scratch)
        parts.append(_ABSENT * (_SCRATCH_SLOTS - len(scratch)))
        _append(parts, call)
        function = getattr(self.symbols, "iq_" + entry)
        function.restype = ctypes.c_char_p
        failure = function(b"".join(parts))
        if failure:
            raise RuntimeError(f"{entry} failed: {failure.decode()}")


@functools.cache
def load(name: str) -> Library | str:
    """The "cpu" or the "cuda" library, or the reason why it is missing."""
    path = Path(__file__).with_name(f"libiterqa_{name}.so")
    if not path.exists():
        return f"its library was not built; install {_COMPILERS[name]}, then reinstall iterqa_fast"
    try:
        return Library(path)
    except OSError as error:
        return f"its library does not load: {error}"
