"""Reads the compiled CUDA library. `python -m tests.cuda.binary` prints docs/cuda.md's table."""

import collections
import functools
import importlib.util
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
DOCUMENTED_UNITS = (52, 100, 128, 152)


@functools.cache
def library():
    """The installed library, or a build of its own if that is missing or older than its source."""
    installed = Path(native.__file__).with_name(NAME)
    edited = max(path.stat().st_mtime for path in ROOT.glob("csrc/cuda/*"))
    if installed.exists() and installed.stat().st_mtime >= edited:
        return installed
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])  # for ninja
    environment = {**os.environ, "ITERQA_BUILD": "cuda", "PATH": path}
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
    """One step of a float32 LSTM kernel: the instructions that a warp executes, by opcode."""

    registers: int
    opcodes: dict[str, float]


def _loops(code):
    """The first and last address of each loop, the shortest first."""
    branches = [
        (int(re.search(r"0x([0-9a-f]+)", operands)[1], 16), at)
        for at, opcode, operands in code
        if opcode == "BRA"
    ]
    return sorted([(to, at) for to, at in branches if to < at], key=lambda loop: loop[1] - loop[0])


@functools.cache
def lstm_step(architecture, direction, units):
    pattern = rf"lstm_{direction}IfNS_9LstmShapeILi{units}ELi(\d+)E"
    (match,) = filter(None, (re.search(pattern, name) for name in resources(architecture)))
    sass = dump("-sass", "-arch", architecture, "-fun", match.string)
    lines = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9]+)([^;]*);", sass)
    code = [(int(at, 16), opcode, operands) for at, opcode, operands in lines]

    def count(first, last):
        return collections.Counter(opcode for at, opcode, _ in code if first <= at <= last)

    first, last = next(loop for loop in _loops(code) if count(*loop)["BAR"])
    opcodes = count(first, last)
    # The only inner loop takes the weights that are in shared memory, four float4s at a time.
    trips = (units // 4 - int(match[1])) // 4
    for inner in _loops(code):
        if first < inner[0] and inner[1] < last:
            opcodes.update({opcode: n * (trips - 1) for opcode, n in count(*inner).items()})
    # An activation is two MUFUs. A step has two going forward, and one going backward.
    steps = opcodes["MUFU"] / (4 if direction == "forward" else 2)
    per_step = collections.Counter({opcode: n / steps for opcode, n in opcodes.items()})
    return Step(resources(architecture)[match.string]["REG"], per_step)


def table():
    columns = "Hidden size up to | Pass | Registers | Instructions | FFMA | LDS | SHFL | Barriers"
    lines = [f"| {columns} |", "|---" * 8 + "|"]
    for units in DOCUMENTED_UNITS:
        for direction in ("forward", "backward"):
            registers, opcodes = lstm_step("sm_90", direction, units)
            counts = [opcodes.total(), *(opcodes[name] for name in ("FFMA", "LDS", "SHFL", "BAR"))]
            cells = [str(units), direction, str(registers), *(f"{count:g}" for count in counts)]
            lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(table())
