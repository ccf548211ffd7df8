"""Any cell: compiles the source of scan_source.py into one kernel for each pass, and launches it.

A block owns one sequence of one job. Its states and what passes between its stages lie in global
memory, and each product streams its weight from the caches, so no size is compiled in.

Limit: 2²⁰ weights in the loop, since every block reads all of them at every step.
"""

import functools
import hashlib
import linecache
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ..scan.passes import Job, Tokens
from .cells.lanes import sigmoid, tanh
from .launch import device_refusal, launch
from .scan_source import COLUMNS, Source, source
from .tiles import INF, locate, row

MAX_WEIGHTS = 2**20


def refusal(device: torch.device, dtype: torch.dtype, weights: int = 0) -> str | None:
    if weights > MAX_WEIGHTS:
        return f"it takes up to {MAX_WEIGHTS} weights that multiply the state; got {weights}"
    return device_refusal(device)


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """NaN if either is, as in torch."""
    return tl.where((a > b) | (a != a), a, b)


@triton.jit
def greatest(tile: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    return tl.max(tile, AXIS) + tl.sum(tl.where(tile == tile, 0.0, tile), AXIS)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The quotient undoes the rounding of 1 + x."""
    rounded = (1.0 + x) - 1.0
    return tl.where(rounded == 0, x, tl.log(1.0 + x) * tl.where(rounded == x, 1.0, x / rounded))


_HELPERS = {"tl": tl, "INF": INF} | {
    f.fn.__name__: f for f in (sigmoid, tanh, maximum, greatest, log1p, locate, row)
}


def _jit(name: str, text: str, names: dict[str, Any]) -> Any:
    """Triton reads a function's source back, which `linecache` lets it do without a file."""
    path = f"<scan {hashlib.sha256(text.encode()).hexdigest()}>"
    linecache.cache[path] = len(text), None, text.splitlines(keepends=True), path
    namespace = {"__name__": __name__, **names}
    exec(compile(text, path, "exec"), namespace)
    return triton.jit(namespace[name])


@functools.cache
def _generated(walks: tuple[tuple[str, int], ...]) -> Any:
    """For each job, its source and the number of its arguments. Grid: (batch, jobs)."""
    parameters = [
        ", ".join(f"a{k}_{n}" for n in range(count)) for k, (_, count) in enumerate(walks)
    ]
    lines, names = [f"def scan_kernel(layout, {', '.join(parameters)}):"], {"tl": tl}
    for k, (text, _) in enumerate(walks):
        name = f"walk{k}"  # Triton tells functions apart by their names
        names[name] = _jit(name, text.replace("walk", name, 1), _HELPERS)
        lines += [f"    if tl.program_id(1) == {k}:", f"        {name}(layout, {parameters[k]})"]
    return _jit("scan_kernel", "\n".join([*lines, ""]), names)


def _arguments(job: Job, written: Source) -> list[Any]:
    like, arguments = job.states[0], list[Any]([int(job.reverse)])
    scratch = [like.new_empty(len(like), written.scratch)]
    tensors = {"state": job.states, "output": job.outputs, "temporary": scratch}
    for kind, number in written.buffers:
        x = tensors.get(kind, job.inputs)[int(number)]
        x = x.contiguous() if kind == "weight" else x
        arguments += [x, x.stride(0)]
    return arguments + written.numbers


def run(tokens: Tokens, jobs: Sequence[Job]) -> None:
    sources = [source(job.program) for job in jobs]
    arguments = [*map(_arguments, jobs, sources)]
    kernel = _generated(
        tuple((written.text, len(each)) for written, each in zip(sources, arguments))
    )
    grid, flat = (tokens.layout.batch, len(jobs)), [x for each in arguments for x in each]
    launch(kernel, grid, jobs[0].states[0], tokens.layout, *flat, warps=COLUMNS // 32)
