"""The CPU library, and the instruction set and threads on which it runs."""

import functools
import os
import platform
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .. import native

_BASELINE = "neon" if platform.machine() in ("aarch64", "arm64") else "baseline"
_NAMES = (_BASELINE, "avx2", "avx512")


def _library() -> native.Library:
    library = native.load("cpu")
    if isinstance(library, str):
        raise RuntimeError(f"the CPU back end is missing: {library}")
    return library


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """Those that this processor has, the best last."""
    return _NAMES[: _library().symbols.iq_best_isa() + 1]


def instruction_set() -> str:
    """The best one, unless ITERQA_CPU_ISA names another."""
    available = instruction_sets()
    name = os.environ.get("ITERQA_CPU_ISA") or available[-1]
    if name not in available:
        raise ValueError(f"ITERQA_CPU_ISA must be one of {', '.join(available)}; got {name!r}")
    return name


def has_fast_bfloat16() -> bool:
    """Whether products are quicker in bfloat16, on this processor and instruction set."""
    return bool(_library().symbols.iq_has_fast_bfloat16(_NAMES.index(instruction_set())))


def refusal(device: torch.device, dtype: torch.dtype, *sizes: int) -> str | None:
    if device.type != "cpu":
        return f"it needs CPU tensors, and these are on {device}"
    library = native.load("cpu")
    if isinstance(library, str):
        return library
    instruction_set()  # raises if the variable is wrong
    return None


def run(entry: str, call: tuple[Any, ...], scratch: Sequence[Tensor] = ()) -> None:
    isa = _NAMES.index(instruction_set())
    _library().run(entry, call, scratch, threads=torch.get_num_threads(), isa=isa)


def scratch_like(saved: Tensor, directions: int) -> Tensor:
    """Each direction's rows are an odd number of cache lines long, with a vector to spare."""
    rows, width = saved.shape
    return saved.new_empty(rows, directions * ((width // directions + 31) // 16 | 1) * 16)
