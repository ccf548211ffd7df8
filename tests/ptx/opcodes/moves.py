"""Moves between registers, and between registers and memory."""

import numpy as np

from ..formats import BITS, WIDTHS, decode
from ..threads import listed
from .table import opcode


@opcode("mov")
@opcode("cvta", "to global")  # a generic address is a global one as it stands
def move(threads, instruction, target, source):
    """Either side may be a list, of the parts that make up the other, the lowest first."""
    width = WIDTHS[instruction.types[0]]
    if type(source) is list or type(target) is list:
        source_width, target_width = width // len(listed(source)), width // len(listed(target))
        bits = threads.read_vector(source, f"b{source_width}")
        threads.write_vector(target, f"b{target_width}", bits.view(BITS[target_width]))
    else:
        (kind,) = instruction.types
        threads.write(target, kind, threads.read(source, kind))


def _space(instruction):
    return next(iter(instruction.modifiers & {"param", "shared"}), "global")


@opcode("ld", "param shared global nc v2 v4")
def load(threads, instruction, targets, address):
    (kind,) = instruction.types
    size = WIDTHS[kind] // 8 * len(listed(targets))
    addresses = threads.address(address)
    data = threads.memory.load(_space(instruction), addresses, size, threads, threads.active)
    threads.write_vector(targets, kind, decode(data.view(BITS[WIDTHS[kind]]), kind))


@opcode("st", "shared global v2 v4")
def store(threads, instruction, address, sources):
    data = threads.read_vector(sources, instruction.types[0]).view(np.uint8)
    addresses = threads.address(address)
    threads.memory.store(_space(instruction), addresses, data, threads, threads.active)
