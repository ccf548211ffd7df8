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
    torch.int8: 6,
}
_pack_tensor = struct.Struct("5q").pack
_pack_integer = struct.Struct("q").pack
_pack_float = struct.Struct("d").pack
_ABSENT = _pack_tensor(0, 0, 0, 0, 0)
_SCRATCH_SLOTS = 4
_COMPILERS = {"cpu": "a C++ compiler", "cuda": "nvcc"}


def _packed(values: Sequence[Any]) -> bytes:
    """The values as a struct's members, with each tuple's own in its place."""
    parts, pending = [], [*reversed(values)]
    while pending:
        value = pending.pop()
        if value is None:
            parts.append(_ABSENT)
        elif isinstance(value, int):  # first, since a failed test for a tensor is slow
            parts.append(_pack_integer(value))
        elif isinstance(value, tuple):
            pending += reversed(value)
        elif isinstance(value, Tensor):
            shape, dtype = value.shape, _DTYPES[value.dtype]
            cols, stride = (shape[1], value.stride()[0]) if len(shape) == 2 else (1, 1)
            parts.append(_pack_tensor(value.data_ptr(), shape[0], cols, stride, dtype))
        else:  # a float, or one of numpy's integers
            parts.append((_pack_float if isinstance(value, float) else _pack_integer)(value))
    return b"".join(parts)


class Library:
    """A shared library with the C ABI of csrc/include/iterqa.h."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.symbols = ctypes.CDLL(str(path))
        self._entry = functools.cache(self._find)

    def _find(self, entry: str) -> Any:
        function = getattr(self.symbols, "iq_" + entry)
        function.restype = ctypes.c_char_p
        return function

    @staticmethod
    def pack(
        call: Sequence[Any],
        scratch: Sequence[Tensor | None] = (),
        *,
        threads: int = 0,
        isa: int = 0,
        device: int = 0,
        stream: int = 0,
    ) -> bytes:
        """An `IqContext`, then the call's values. Its tensors must outlive the result's use."""
        unused = [None] * (_SCRATCH_SLOTS - len(scratch))
        return _packed([threads, isa, device, stream, *scratch, *unused, *call])

    def call(self, entry: str, packed: bytes) -> None:
        """Call `iq_<entry>`, and raise the failure that it reports."""
        if failure := self._entry(entry)(packed):
            raise RuntimeError(f"{entry} failed: {failure.decode()}")

    def run(
        self, entry: str, call: Sequence[Any], scratch: Sequence[Tensor | None] = (), **context: int
    ) -> None:
        self.call(entry, self.pack(call, scratch, **context))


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
