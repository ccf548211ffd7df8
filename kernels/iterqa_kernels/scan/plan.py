"""Gives each of a program's values a place, and lists the instructions that fill them.

A value is computed straight into the output or the join that holds it. States change only at the
end of a step, but for a running sum, which nothing else reads.
"""

import functools
from collections import Counter
from typing import NamedTuple

from .operations import OPERATIONS, Shapes
from .values import Program, Shape, Value, domain


class Buffer(NamedTuple):
    kind: str  # a source's name, "output" or "temporary"
    number: float  # among the inputs, states, outputs or temporaries; or a constant's value


class Place(NamedTuple):
    """Element (i, j) of an instruction lies at offset + i * steps[0] + j * steps[1]."""

    buffer: Buffer
    offset: int  # in the row of this token or sequence
    size: int
    steps: Shape


class Instruction(NamedTuple):
    """An operation over a domain. Where the target's step along an axis is 0, that is reduced."""

    name: str
    domain: Shape
    target: Place
    operands: tuple[Place, ...]


class Plan(NamedTuple):
    instructions: tuple[Instruction, ...]
    temporaries: tuple[int, ...]  # their sizes


def _steps(shape: Shape) -> Shape:
    return shape[1] * (shape[0] > 1), int(shape[1] > 1)


class _Planner:
    def __init__(self, program: Program) -> None:
        self.homes: dict[Value, tuple[Buffer, int]] = {}
        self.temporaries: list[int] = []
        self.instructions: list[Instruction] = []
        values = program.values()
        self._choose_homes(program, values)
        for x in values:
            self._compute(x)
        for number, x in enumerate(program.outputs):
            self._copy(self._place(x), Buffer("output", number))
        self._update_states(program)

    def _choose_homes(self, program: Program, values: tuple[Value, ...]) -> None:
        uses = Counter([*program.outputs, *program.updates])
        uses.update(operand for x in values for operand in x.operands)
        for state, update in zip(program.states, program.updates):
            so_far = update.operands[0] if update.name == "add" else update
            is_sum = so_far.origin[0] is state and so_far.size == update.size
            if is_sum and uses[state] == uses[so_far] == uses[update] == 1:
                self._offer(update, Buffer("state", state.parameter))
        for number, x in enumerate(program.outputs):
            self._offer(x, Buffer("output", number))
        for x in reversed(values):
            if not x.operands:
                self.homes[x] = Buffer(x.name, x.parameter), 0
            elif x.name != "view" and x not in self.homes:
                self.homes[x] = self._temporary(x.size), 0
            if x.name == "join":
                buffer, offset = self.homes[x]
                for part in x.operands:
                    self._offer(part, buffer, offset)
                    offset += part.size

    def _offer(self, x: Value, buffer: Buffer, offset: int = 0) -> None:
        """Let x be computed in that place, if it is computed and has no place yet."""
        base = x.origin[0]
        if base.operands and base.size == x.size:
            self.homes.setdefault(base, (buffer, offset))

    def _temporary(self, size: int) -> Buffer:
        self.temporaries.append(size)
        return Buffer("temporary", len(self.temporaries) - 1)

    def _place(self, x: Value) -> Place:
        base, start = x.origin
        buffer, offset = self.homes[base]
        return Place(buffer, offset + start, x.size, _steps(x.shape))

    def _copy(self, origin: Place, buffer: Buffer, offset: int = 0) -> Place:
        row = (1, origin.size)
        origin = origin._replace(steps=_steps(row))
        target = origin._replace(buffer=buffer, offset=offset)
        if target != origin:
            self.instructions.append(Instruction("copy", row, target, (origin,)))
        return target

    def _compute(self, x: Value) -> None:
        if not x.operands or x.name == "view":
            return
        target, operands, shape = self._place(x), [*map(self._place, x.operands)], x.shape
        if x.name == "join":
            offset = target.offset
            for part in operands:
                offset += self._copy(part, target.buffer, offset).size
            return
        if x.name == "linear":
            shape, operands[0] = x.operands[1].shape, operands[0]._replace(steps=(1, 0))
        elif x.name == "transpose":
            operands[0] = operands[0]._replace(steps=operands[0].steps[::-1])
        elif OPERATIONS[x.name].shapes is Shapes.REDUCTION:
            shape = domain(x.operands)
        self.instructions.append(Instruction(x.name, shape, target, tuple(operands)))

    def _update_states(self, program: Program) -> None:
        """One that takes another's old value goes by way of a temporary."""
        moves = []
        for state, update in zip(program.states, program.updates):
            origin, buffer = self._place(update), Buffer("state", state.parameter)
            if origin.buffer.kind == "state" and origin.buffer != buffer:
                origin = self._copy(origin, self._temporary(origin.size))
            moves.append((origin, buffer))
        for origin, buffer in moves:
            self._copy(origin, buffer)


@functools.lru_cache(256)
def plan(program: Program) -> Plan:
    planner = _Planner(program)
    return Plan(tuple(planner.instructions), tuple(planner.temporaries))
