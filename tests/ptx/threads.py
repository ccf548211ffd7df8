"""The registers of some blocks' threads, and which of the threads execute the next instruction."""

import numpy as np

from . import formats
from .parser import SPECIAL_REGISTERS, Register

LANES = 32


class Threads:
    """Thread t of the k-th of `blocks` has the index k * block_size + t in every array."""

    def __init__(self, grid, block_size, blocks, memory):
        self.count, self.block_size, self.memory = len(blocks) * block_size, block_size, memory
        self.first_block = blocks.start
        special = {
            "tid": (np.tile(np.arange(block_size), len(blocks)), 0, 0),
            "ntid": (block_size, 1, 1),
            "ctaid": np.unravel_index(np.repeat(blocks, block_size), grid, order="F"),
            "nctaid": grid,
        }
        self._registers = {
            SPECIAL_REGISTERS[f"%{kind}.{axis}"]: np.full(self.count, value, np.uint32)
            for kind, values in special.items()
            for axis, value in zip("xyz", values)
        }

    def activate(self, mask):
        """Reads and writes now concern the threads of this mask, which has at least one."""
        self.active = np.flatnonzero(mask)
        first, last = self.active[0], self.active[-1]
        is_one_run = last - first + 1 == len(self.active)
        self._selection = slice(first, last + 1) if is_one_run else self.active

    def are_whole_warps(self):
        firsts, lasts = self.active[::LANES], self.active[LANES - 1 :: LANES]
        return np.array_equal(firsts // LANES * LANES + LANES - 1, lasts)

    def register(self, register):
        """Of all threads. Until it is written its bits are ones, which is NaN in every format."""
        if register not in self._registers:
            self._registers[register] = ~np.zeros(self.count, formats.BITS[register.width])
        return self._registers[register]

    def read(self, operand, kind):
        """Each active thread's value. The array may be the register itself, so do not change it."""
        if type(operand) is Register:
            return formats.decode(self.register(operand)[self._selection], kind)
        return formats.decode(np.full(len(self.active), operand % 2**64, np.uint64), kind)

    def write(self, register, kind, values):
        self.register(register)[self._selection] = formats.encode(values, kind)

    def read_vector(self, operands, kind):
        """[active threads, len(operands)]"""
        return np.stack([self.read(operand, kind) for operand in listed(operands)], axis=1)

    def write_vector(self, registers, kind, values):
        for register, column in zip(listed(registers), values.T, strict=True):
            self.write(register, kind, column)

    def address(self, address):
        """The sum wraps at the width of its register, which for shared memory is 32 bits."""
        width = address.base.width if type(address.base) is Register else 64
        total = self.read(address.base, f"u{width}") + address.offset % 2**width
        return total.astype(np.int64)


def listed(operand):
    return operand if type(operand) is list else [operand]
