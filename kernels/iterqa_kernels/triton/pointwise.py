"""How a pointwise kernel shares out a matrix: one tile for each program."""

import triton
import triton.language as tl
from torch import Tensor

from .launch import cdiv

_ROWS, _COLUMNS = tl.constexpr(8), tl.constexpr(128)


def grid(x: Tensor) -> tuple[int, int]:
    return cdiv(x.shape[0], _ROWS.value), cdiv(x.shape[1], _COLUMNS.value)


@triton.jit
def tile() -> tuple[tl.tensor, tl.tensor]:
    """This program's rows, in 64 bits, and its columns. Both may reach past the matrix."""
    rows = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)
    return rows, tl.program_id(1) * _COLUMNS + tl.arange(0, _COLUMNS)
