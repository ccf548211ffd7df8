"""Dropout whose mask is a hash of a seed, the row and the column, so that it is never stored.

The hashes are defined on unsigned integers. Here int64 holds their bits, and wraps round alike.
"""

import torch
from torch import Tensor

_LOW_HALF = 0xFFFFFFFF


def _signed(bits: int) -> int:
    return bits - 2**64 if bits >= 2**63 else bits


def _folded(z: Tensor, shift: int) -> Tensor:
    """z ^ (z >> shift), shifting zeros in."""
    return z ^ ((z >> shift) & (2 ** (64 - shift) - 1))


def _row_keys(seed: Tensor, rows: Tensor) -> Tensor:
    """The output function of SplitMix64."""
    z = seed + rows * _signed(0x9E3779B97F4A7C15)
    z = _folded(z, 30) * _signed(0xBF58476D1CE4E5B9)
    z = _folded(z, 27) * _signed(0x94D049BB133111EB)
    return _folded(z, 31)


def _hashes(keys: Tensor, columns: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser, with half of the key let in before each multiplication."""
    z = (columns + keys) & _LOW_HALF
    z = (_folded(z, 16) * 0x85EBCA6B + (keys >> 32)) & _LOW_HALF
    z = (_folded(z, 13) * 0xC2B2AE35) & _LOW_HALF
    return _folded(z, 16)


def dropout(x: Tensor, rate: float, seed: Tensor, owners: Tensor | None = None) -> Tensor:
    """x [..., D], an int64 seed [1] -> x / (1 - rate), or x * 0 with probability `rate`.

    Given each row's owner, [R], the rows of one owner share a mask.
    """
    rows, columns = (torch.arange(n, device=x.device) for n in (x.shape[:-1].numel(), x.shape[-1]))
    keys = _row_keys(seed, rows if owners is None else owners)
    kept = _hashes(keys[:, None], columns) >= int(rate * 2**32)
    return x * kept.view(x.shape) * (1 / (1 - rate))
