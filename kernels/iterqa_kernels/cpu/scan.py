"""Encodes plans for the interpreter in csrc/cpu/scan.cpp, whose scan.h describes the tables."""

import functools
import itertools
import struct
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..scan.passes import Job, Tokens
from ..scan.plan import Buffer, Place, Plan, plan
from ..scan.values import Program
from . import library
from .library import refusal

__all__ = ["refusal", "run"]

_KINDS = {"token": 0, "output": 0, "fixed": 1, "constant": 1, "state": 2, "weight": 3}
_TRANSPOSED_WEIGHT = 4
_OWN, _SHARED = 0, 1  # the two areas of scratch; the numbers of the other buffers follow
_LINE = 16
_INSTRUCTION = struct.Struct("16s18q")


class _Encoded(NamedTuple):
    instructions: Tensor
    buffers: list[Buffer]  # those that are no scratch
    constants: Tensor
    scratch: list[int]  # the floats in each area


def _areas(planned: Plan) -> dict[Buffer, int]:
    """The sequences of a group take turns between two products, and can share what lives there."""
    stretches, products = defaultdict[Buffer, set[int]](set), 0
    for name, _, target, operands in planned.instructions:
        before, products = products, products + (name == "linear")
        for place in (target, *operands):
            if place.buffer.kind == "temporary":
                stretches[place.buffer] |= {before, products}
    return {buffer: _OWN if len(seen) > 1 else _SHARED for buffer, seen in stretches.items()}


@functools.lru_cache(256)
def _encode(program: Program) -> _Encoded:
    planned, scratch = plan(program), [0, 0]
    homes: dict[Buffer, tuple[int, int]] = {}
    for buffer, area in _areas(planned).items():
        homes[buffer] = area, scratch[area]
        scratch[area] += -(-planned.temporaries[int(buffer.number)] // _LINE) * _LINE
    buffers, constants = [Buffer("constant", 0)], [0.0]

    def fields(place: Place) -> list[int]:
        if place.buffer.kind == "constant":
            constants.append(place.buffer.number)
            return [len(scratch), len(constants) - 1, 0, 0]
        if place.buffer not in homes:
            homes[place.buffer] = len(scratch) + len(buffers), 0
            buffers.append(place.buffer)
        number, offset = homes[place.buffer]
        return [number, offset + place.offset, *place.steps]

    table = bytearray()
    for name, domain, target, operands in planned.instructions:
        places = [target, *operands, *operands, *operands][:4]  # a repeated one is not read
        table += _INSTRUCTION.pack(name.encode(), *domain, *itertools.chain(*map(fields, places)))
    instructions = torch.frombuffer(table, dtype=torch.int64).view(len(planned.instructions), -1)
    floats = torch.tensor([constants], dtype=torch.float32, device="cpu")
    for_all = floats.expand(2, -1)  # with a stride of zero, every sequence has this row
    return _Encoded(instructions, buffers, for_all, scratch)


def _described(job: Job, encoded: _Encoded) -> tuple[Any, ...]:
    """An `IqScanJob`."""
    tensors = {"state": job.states, "output": job.outputs, "constant": [encoded.constants]}
    table = []
    for kind, number in encoded.buffers:
        x, code = tensors.get(kind, job.inputs)[int(number)], _KINDS[kind]
        if kind == "weight" and x.stride(1) != 1:
            x, code = x.T, _TRANSPOSED_WEIGHT
        table.append([x.data_ptr(), *x.shape, x.stride(0), 0, code])
    buffers = torch.tensor(table, dtype=torch.int64, device="cpu")
    return encoded.instructions, buffers, *encoded.scratch, job.reverse


def run(tokens: Tokens, jobs: Sequence[Job]) -> None:
    described = [_described(job, _encode(job.program)) for job in jobs]
    first, last = described[0], described[-1]
    library.run("scan", (tokens.layout, tokens.rows, len(jobs), first, last))
