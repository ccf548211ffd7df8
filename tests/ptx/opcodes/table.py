"""Which opcodes are known, each with the modifiers that its function takes into account."""

from collections.abc import Callable
from typing import NamedTuple

from ..errors import UnsupportedError


class Opcode(NamedTuple):
    modifiers: frozenset[str]
    execute: Callable | None  # takes the threads, the instruction, and its operands
    joins_warp: bool = False


# Those without a function decide where threads go next, which is the scheduler's job.
_OPCODES = {
    "bra": [Opcode(frozenset(["uni"]), None)],
    "bar": [Opcode(frozenset(["sync"]), None)],
    "ret": [Opcode(frozenset(), None)],
    "trap": [Opcode(frozenset(), None)],
}


def opcode(name, modifiers="", joins_warp=False):
    """Registers a function for the instructions of this name that have no other modifiers."""

    def register(execute):
        known = Opcode(frozenset(modifiers.split()), execute, joins_warp)
        _OPCODES.setdefault(name, []).append(known)
        return execute

    return register


def find(instruction):
    for known in _OPCODES.get(instruction.name, []):
        if instruction.modifiers <= known.modifiers:
            return known
    raise UnsupportedError(f"unknown opcode: {instruction.text}")
