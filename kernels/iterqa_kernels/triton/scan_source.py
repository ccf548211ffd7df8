"""Writes a program as a Triton function, in which a block walks one sequence.

Each stage of a step is a pair of loops over tiles of 128 columns, one to a thread. Every size,
offset and constant is an argument, so the source depends on the program's form alone.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from ..scan.operations import OPERATIONS
from ..scan.plan import Buffer, Instruction, Place, plan
from ..scan.values import Program
from .scan_stages import Stage, loaded, reduced_axis, stages

COLUMNS = 128
_MEMORY_ROWS, _WEIGHT_ROWS = 8, 32  # of a tile
_REDUCTIONS = {  # the start of the running total, and what reduces its tile
    "dot": ("0.0", "tl.sum"),
    "linear": ("0.0", "tl.sum"),
    "greatest": ("-INF", "greatest"),
}
_ROW_OF = {"token": "token", "output": "token", "weight": "0"}  # of other buffers it is b

SCRATCH = Buffer("temporary", 0)
"""It stands for all of them, [B, their sizes]."""


class Source(NamedTuple):
    """The function is `walk(layout, reverse, *each buffer and its row stride, *numbers)`."""

    text: str
    buffers: list[Buffer]
    numbers: list[int | float]
    scratch: int  # floats for each sequence


class _Writer:
    def __init__(self, program: Program) -> None:
        planned = plan(program)
        self.lines: list[str] = []
        self.buffers: list[Buffer] = []
        self.numbers: list[int | float] = []
        self.scratch, self._depth = 0, 1
        self._offsets: dict[Buffer, int] = {}  # of the temporaries that leave the registers
        every_stage = stages(planned)
        for buffer in [place.buffer for stage in every_stage for place in loaded(stage)]:
            if buffer.kind == "temporary" and buffer not in self._offsets:
                self._offsets[buffer] = self.scratch
                self.scratch += planned.temporaries[int(buffer.number)]

        self._write("b = tl.program_id(0).to(tl.int64)", "sequence = locate(layout, b)")
        with self._loop("step", "sequence.length", 1):
            self._write("t = tl.where(reverse == 0, step, sequence.length - 1 - step)")
            self._write("token = row(layout, sequence, t, True)")
            for stage in every_stage:
                self._stage(stage)
                self._write("tl.debug_barrier()")

    def _write(self, *lines: str) -> None:
        self.lines += ["    " * self._depth + line for line in lines]

    @contextlib.contextmanager
    def _loop(self, counter: str, end: str, stride: int) -> Iterator[None]:
        self._write(f"{counter} = 0 * sequence.length", f"while {counter} < {end}:")
        self._depth += 1
        yield
        self._write(f"{counter} += {stride}")
        self._depth -= 1

    def _number(self, value: int | float) -> str:
        self.numbers.append(value)
        return f"n{len(self.numbers) - 1}"

    def _access(self, place: Place, axes: str) -> tuple[str, str]:
        """The pointers of a place's elements along some of the axes i and j, and their mask."""
        buffer, offset = place.buffer, place.offset
        if buffer.kind == "temporary":
            buffer, offset = SCRATCH, offset + self._offsets[buffer]
        if buffer not in self.buffers:
            self.buffers.append(buffer)
        k = self.buffers.index(buffer)
        start = f"{_ROW_OF.get(buffer.kind, 'b')} * stride{k}"
        terms = [f"buffer{k} + ({start} + {self._number(offset)})"]
        for axis, step in zip("ij", place.steps):
            if axis in axes:
                terms.append(f"{axis} * {step if step < 2 else self._number(step)}")
        return " + ".join(terms), " & ".join(f"has_{axis}" for axis in axes)

    def _load(self, place: Place, elements: int) -> str:
        if place.buffer.kind == "constant":
            return f"tl.full((1, 1), {self._number(place.buffer.number)}, tl.float32)"
        axes = "".join(a for a, step in zip("ij", place.steps) if step or place.size == elements)
        pointers, mask = self._access(place, axes)
        return f"tl.load({pointers}, {mask}, 0.0)" if axes else f"tl.load({pointers})"

    def _store(self, place: Place, axes: str, value: str) -> None:
        if place.buffer.kind != "temporary" or place.buffer in self._offsets:
            pointers, mask = self._access(place, axes)
            self._write(f"tl.store({pointers}, {value}, {mask})")

    @contextlib.contextmanager
    def _tiles(self, axis: str, size: int, tile: int) -> Iterator[None]:
        end, spread = self._number(size), "[:, None]" if axis == "i" else "[None, :]"
        with self._loop(f"first_{axis}", end, tile):
            self._write(f"{axis} = first_{axis} + tl.arange(0, {tile}){spread}")
            self._write(f"has_{axis} = {axis} < {end}")
            yield

    def _stage(self, stage: Stage) -> None:
        rows, columns = stage[0].domain
        height = _WEIGHT_ROWS if stage[0].name == "linear" else _MEMORY_ROWS if rows > 1 else 1
        totals = {x: f"total{k}" for k, x in enumerate(stage) if reduced_axis(x) is not None}
        loops = [("i", rows, height), ("j", columns, COLUMNS)]
        reduced = next(map(reduced_axis, totals), 1)
        outer, inner = loops if reduced else loops[::-1]
        with self._tiles(*outer):
            for x, total in totals.items():
                start = _REDUCTIONS[x.name][0]
                self._write(f"{total} = tl.full(({height}, {COLUMNS}), {start}, tl.float32)")
            with self._tiles(*inner):
                self._compute(stage, totals)
            for x, total in totals.items():
                result = f"tl.expand_dims({_REDUCTIONS[x.name][1]}({total}, {reduced}), {reduced})"
                self._store(x.target, outer[0], result)

    def _compute(self, stage: Stage, totals: dict[Instruction, str]) -> None:
        names: dict[Place, str] = {}  # of the tiles in registers
        for k, x in enumerate(stage):
            operands = []
            for n, place in enumerate(x.operands):
                # Equal constants stay apart, or the source would depend on their values.
                if place not in names or place.buffer.kind == "constant":
                    names[place] = f"x{k}_{n}"
                    self._write(f"{names[place]} = {self._load(place, x.domain[0] * x.domain[1])}")
                operands.append(names[place])
            line = OPERATIONS[x.name].triton.format(*operands, total=totals.get(x))
            if x in totals:
                self._write(f"{totals[x]} = tl.where(has_i & has_j, {line}, {totals[x]})")
            else:
                names[x.target] = f"y{k}"
                self._write(f"y{k} = {line}")
                self._store(x.target, "ij", f"y{k}")


@functools.lru_cache(256)
def source(program: Program) -> Source:
    writer = _Writer(program)
    parameters = [f"buffer{k}, stride{k}" for k in range(len(writer.buffers))]
    parameters += [f"n{k}" for k in range(len(writer.numbers))]
    text = "\n".join([f"def walk(layout, reverse, {', '.join(parameters)}):", *writer.lines, ""])
    return Source(text, writer.buffers, writer.numbers, writer.scratch)
