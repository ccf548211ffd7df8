"""The instructions that our kernels compile to, as NVIDIA's PTX ISA defines them."""

from . import arithmetic, moves, warp
from .table import find

__all__ = ["arithmetic", "find", "moves", "warp"]
