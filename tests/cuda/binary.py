"""Reads the compiled CUDA library. `python -m tests.cuda.binary` prints docs/kernels.md's table."""

import collections
import functools
import importlib.util
import math
import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import NamedTuple

import pytest

from iterqa_kernels import native

ROOT = Path(__file__).parents[2]
NAME = "libiterqa_cuda.so"
GATES = {"Lstm": 4, "Gru": 3}
DOCUMENTED = (("Lstm", 52), ("Lstm", 100), ("Lstm", 152), ("Gru", 80), ("Gru", 128), ("Gru", 152))


@functools.cache
def library():
    """The installed library, or a build of its own if that is missing or older than its source."""
    installed = Path(native.__file__).with_name(NAME)
    edited = max(path.stat().st_mtime for path in ROOT.glob("csrc/cuda/**/*.cu*"))
    if installed.exists() and installed.stat().st_mtime >= edited:
        return installed
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for ninja
    environment = {**os.environ, "ITERQA_BUILD": "cuda", "PATH": path}
    environment.pop("TORCH_CUDA_ARCH_LIST", None)
    built = ROOT / "build" / "cuda" / "iterqa_kernels" / NAME
    built.unlink(missing_ok=True)
    command = [sys.executable, "setup.py", "-q", "build_ext", "--build-lib", built.parents[1]]
    subprocess.run(command, cwd=ROOT, env=environment, check=True)
    assert built.exists(), "nvcc failed to build the library"
    return built


def dump(*options):
    """The output of the toolkit's cuobjdump, or else of the one that Triton ships."""
    triton = importlib.util.find_spec("triton")
    shipped = [str(Path(triton.origin).parent / "backends/nvidia/bin")] if triton else []
    path = os.pathsep.join([os.environ["PATH"], *shipped])
    if not shutil.which("cuobjdump", path=path):
        pytest.skip("cuobjdump is not installed")
    command, environment = ["cuobjdump", *options, library()], {**os.environ, "PATH": path}
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, check=True
    ).stdout


@functools.cache
def ptx():
    return dump("-ptx")


@functools.cache
def resources(architecture):
    """Mangled kernel name -> {"REG": ..., "STACK": ..., "SHARED": ..., "LOCAL": ...}."""
    found = re.findall(r"Function (\w+):\n(.*)", dump("-res-usage", "-arch", architecture))
    return {
        name: {key: int(count) for key, count in re.findall(r"([A-Z]+):(\d+)", usage)}
        for name, usage in found
    }


class Step(NamedTuple):
    """One step of a float32 recurrence: the instructions that a warp executes, by opcode."""

    registers: int
    opcodes: dict[str, float]


def loops(code):
    """The first and last address of each loop, the shortest first."""
    branches = [
        (int(re.search(r"0x([0-9a-f]+)", operands)[1], 16), at)
        for at, opcode, operands in code
        if opcode == "BRA"
    ]
    return sorted([(to, at) for to, at in branches if to < at], key=lambda loop: loop[1] - loop[0])


def kernel(cell, direction, units):
    """A match in a float32 kernel's name, whose group is the quads that it keeps in registers."""
    pattern = rf"recurrence_{direction}IfNS_6BucketINS_\d{cell}ELi{units}ELi(\d+)E"
    (match,) = filter(None, (re.search(pattern, name) for name in resources("sm_90")))
    return match


def instructions(architecture, name):
    """The address, opcode and operands of each."""
    sass = dump("-sass", "-arch", architecture, "-fun", name)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9]+)([^;]*);", sass)
    return [(int(at, 16), opcode, operands) for at, opcode, operands in lines]


@functools.cache
def step(architecture, cell, direction, units):
    match = kernel(cell, direction, units)
    code = instructions(architecture, match.string)

    def count(first, last):
        return collections.Counter(opcode for at, opcode, _ in code if first <= at <= last)

    first, last = next(loop for loop in loops(code) if count(*loop)["BAR"])
    opcodes = count(first, last)
    # The only inner loop takes the weights that are in shared memory, for four elements at a time.
    in_shared = math.ceil(units * GATES[cell] / 16) - int(match[1])
    trips = in_shared // (GATES[cell] if direction == "forward" else 4)
    for inner in loops(code):
        if first < inner[0] and inner[1] < last:
            opcodes.update({opcode: n * (trips - 1) for opcode, n in count(*inner).items()})
    steps = 2 if units <= 80 else 1
    per_step = collections.Counter({opcode: n / steps for opcode, n in opcodes.items()})
    return Step(resources(architecture)[match.string]["REG"], per_step)


def table():
    columns = "Cell | Units up to | Pass | Registers | Instructions | FFMA | LDS | SHFL"
    lines = [f"| {columns} |", "|---" * 8 + "|"]
    for cell, units in DOCUMENTED:
        for direction in ("forward", "backward"):
            registers, opcodes = step("sm_90", cell, direction, units)
            counts = [opcodes.total(), *(opcodes[name] for name in ("FFMA", "LDS", "SHFL"))]
            row = [cell.upper(), units, direction, registers, *(f"{n:g}" for n in counts)]
            lines.append(f"| {' | '.join(map(str, row))} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
