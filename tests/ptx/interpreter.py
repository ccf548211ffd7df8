"""Runs a launch: follows each thread's branches, and holds threads where they must meet."""

import math
from typing import NamedTuple

import numpy as np

from . import opcodes
from .errors import KernelError, UnsupportedError
from .memory import Memory
from .parser import Kernel
from .threads import LANES, Threads

_THREADS_AT_ONCE = 4096  # enough to hide Python's cost, and few enough for the CPU's caches


class Launch(NamedTuple):
    name: str  # as the source has it
    kernel: Kernel
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared_bytes: int
    arguments: list[bytes]  # one for each of the kernel's parameters
    tensors: list  # all that the kernel may touch


def run(launch):
    kernel, block_size = launch.kernel, launch.block[0]
    if block_size != math.prod(launch.block) or block_size % LANES:
        raise UnsupportedError(f"a block must be whole warps in one dimension; got {launch.block}")
    if not kernel.min_threads <= block_size <= kernel.max_threads:
        raise KernelError(f"{launch.name} was not compiled for blocks of {block_size} threads")
    code = [(instruction, opcodes.find(instruction)) for instruction in kernel.instructions]
    memory = Memory(launch)
    blocks, at_once = range(math.prod(launch.grid)), _THREADS_AT_ONCE // block_size
    for first in blocks[::at_once]:
        some = blocks[first : first + at_once]
        memory.start_blocks(len(some))
        try:
            with np.errstate(all="ignore"):  # overflow and NaN are as silent as on a GPU
                _Scheduler(code, Threads(launch.grid, block_size, some, memory)).run()
        except KernelError as error:
            error.add_note(f"of {launch.name}, with {launch.grid} blocks of {block_size} threads")
            raise


class _Places(dict):
    """A place in the code -> the mask of the threads that stand there."""

    def add(self, place, mask):
        if mask.any():
            self[place] = self[place] | mask if place in self else mask


class _Scheduler:
    """The threads that are furthest behind run first, so those that a branch parted join again."""

    def __init__(self, code, threads):
        self.code, self.threads = code, threads
        self.ready, self.awaiting_warp, self.awaiting_block = _Places(), _Places(), _Places()
        self.ready.add(0, np.ones(threads.count, bool))

    def run(self):
        while self.ready:
            place = min(self.ready)
            self._advance(place, self.ready.pop(place))
            if not self.ready:
                self._pass_barriers()

    def _advance(self, start, mask):
        """Runs threads up to their next branch or wait, or until they catch up with others."""
        self.threads.activate(mask)
        are_whole_warps = self.threads.are_whole_warps()
        for place in range(start, len(self.code)):
            instruction, opcode = self.code[place]
            if place in self.ready:
                return self.ready.add(place, mask)
            if opcode.joins_warp and not are_whole_warps:
                return self._await_warp(place, mask)
            try:
                if opcode.execute is None:
                    return self._steer(place, instruction, mask)
                self._execute(instruction, opcode, mask)
            except KernelError as error:
                error.add_note(f"in `{instruction.text}`")
                raise
        return None

    def _enabled(self, instruction, mask):
        if instruction.guard is None:
            return mask
        return mask & (self.threads.register(instruction.guard) != instruction.negated)

    def _execute(self, instruction, opcode, mask):
        if instruction.guard is None:
            opcode.execute(self.threads, instruction, *instruction.operands)
        elif (enabled := self._enabled(instruction, mask)).any():
            self.threads.activate(enabled)
            if opcode.joins_warp and not self.threads.are_whole_warps():
                raise KernelError("a predicate turns off a part of a warp")
            opcode.execute(self.threads, instruction, *instruction.operands)
            self.threads.activate(mask)

    def _steer(self, place, instruction, mask):
        enabled = self._enabled(instruction, mask)
        self.ready.add(place + 1, mask & ~enabled)
        match instruction.name, instruction.operands:
            case "bra", [target]:
                self.ready.add(target, enabled)
            case "bar", [0]:
                self.awaiting_block.add(place, enabled)
            case "trap", [] if enabled.any():
                raise KernelError("a trap")
            case "ret" | "trap", []:
                pass
            case _:
                raise UnsupportedError(f"unknown operands: {instruction.text}")

    def _await_warp(self, place, mask):
        arrived = mask | self.awaiting_warp.pop(place, False)
        complete = arrived.reshape(-1, LANES).all(1).repeat(LANES)
        self.ready.add(place, complete)
        self.awaiting_warp.add(place, arrived & ~complete)

    def _pass_barriers(self):
        """No thread can run, so each block must have ended, or stand at one barrier as a whole."""
        for place in self.awaiting_warp:
            raise KernelError(f"only a part of a warp reaches `{self.code[place][0].text}`")
        for place, mask in self.awaiting_block.items():
            blocks = mask.reshape(-1, self.threads.block_size)
            if (blocks.any(1) != blocks.all(1)).any():
                raise KernelError("only a part of a block reaches a barrier")
            self.ready.add(place + 1, mask)
        self.awaiting_block.clear()
        self.threads.memory.pass_barrier()
