"""PTX's types, between a register's bits and the values that numpy computes with."""

import numpy as np
import torch

# How each type is stored. A predicate is a bool, and counts as one bit wide.
WIDTHS = {f"{letter}{width}": width for letter in "bus" for width in (8, 16, 32, 64)}
WIDTHS |= {"pred": 1, "f16": 16, "bf16": 16, "f16x2": 32, "bf16x2": 32, "f32": 32, "tf32": 32}
WIDTHS |= {"s16x2": 32}
BITS = {1: np.bool_, 8: np.uint8, 16: np.uint16, 32: np.uint32, 64: np.uint64}

_FLOATS = {"f16": np.float16, "f16x2": np.float16, "f32": np.float32}
_SIGNED = {"s8": np.int8, "s16": np.int16, "s32": np.int32, "s64": np.int64}
_TF32_BITS = 0xFFFFE000  # a tensor core ignores the rest of a float32


def decode(bits, kind):
    """The values in the low bits of a register. A type such as f16x2 gives two for each thread."""
    bits = bits.astype(BITS[WIDTHS[kind]], copy=False)
    if kind in _SIGNED:
        return bits.view(_SIGNED[kind])
    if kind in _FLOATS:
        return bits.view(_FLOATS[kind])
    if kind in ("bf16", "bf16x2"):
        return (bits.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
    if kind == "s16x2":
        return bits.view(np.int16)
    if kind == "tf32":
        return (bits & _TF32_BITS).view(np.float32)
    return bits


def encode(values, kind):
    """Floats round to nearest even and integers wrap. Signed ones extend their sign when stored."""
    bits = BITS[WIDTHS[kind]]
    if kind in _SIGNED:
        return values.astype(_SIGNED[kind], copy=False)
    if kind in _FLOATS:
        return values.astype(_FLOATS[kind], copy=False).view(bits)
    if kind in ("bf16", "bf16x2"):
        rounded = torch.from_numpy(values.astype(np.float32)).bfloat16()
        return rounded.view(torch.int16).numpy().view(bits)
    if kind == "s16x2":
        return values.astype(np.int16, copy=False).view(bits)
    return values.astype(bits, copy=False)
