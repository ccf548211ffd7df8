"""Dropout in which the rows of one owner share a mask. Backward is the same call.

    y[r, d] = x[r, d] / (1 - rate) if hash(seed, owners[r], d) >= rate * 2³², or else x[r, d] * 0

The hash is that of the CPU kernel, which iterqa_fast/reference/dropout.py spells out. No mask is
stored or gathered. A program owns one tile.

Limits: none on the sizes.
"""

import torch
import triton
import triton.language as tl

from ..contract import DropoutCall
from .launch import device_refusal, launch
from .pointwise import grid, tile
from .tiles import Matrix, load, matrix, store


@triton.jit
def _keys(seed: tl.tensor, owners: tl.tensor) -> tl.tensor:
    """The output function of SplitMix64."""
    z = seed.to(tl.uint64) + owners.to(tl.uint64) * 0x9E3779B97F4A7C15
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return z ^ (z >> 31)


@triton.jit
def _hashes(keys: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """MurmurHash3's 32-bit finaliser, with half of the key let in before each multiplication."""
    z = keys.to(tl.uint32)[:, None] + columns.to(tl.uint32)[None, :]
    z = (z ^ (z >> 16)) * 0x85EBCA6B + (keys >> 32).to(tl.uint32)[:, None]
    z = (z ^ (z >> 13)) * 0xC2B2AE35
    return z ^ (z >> 16)


@triton.jit
def drop_kernel(
    x: Matrix,
    y: Matrix,
    count: tl.tensor,
    seed: tl.tensor,
    owners: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
) -> None:
    rows, columns = tile()
    exists = rows < count
    keys = _keys(tl.load(seed), tl.load(owners + rows, exists, 0))
    gains = tl.where(_hashes(keys, columns) >= tl.cast(threshold, tl.uint32), gain, 0.0)
    store(y, rows, exists, columns, load(x, rows, exists, columns).to(tl.float32) * gains)


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return device_refusal(device)


def forward(call: DropoutCall) -> None:
    (rate, seed, owners), (x,), (y,) = call.spec, call.inputs, call.outputs
    threshold, gain = int(rate * 2**32), 1 / (1 - rate)
    launch(drop_kernel, grid(x), x, matrix(x), matrix(y), len(x), seed, owners, threshold, gain)
