"""`iterqa doctor`: which back end serves each op on this machine, whether rightly, and how fast."""

import os
import platform
import statistics
import time
from importlib import metadata
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from iterqa_kernels import native
from iterqa_kernels.cpu.library import instruction_set

from .ops._dispatch import backends, context, precision, probes

_TOLERANCE = 2e-5
_TIMED = probes.Lengths([60 + 5 * b for b in range(32)], [6 + b // 3 for b in range(32)])
_TIMING_SECONDS, _MIN_CALLS = 0.2, 3
_SETTINGS = ("ITERQA_BACKEND", "ITERQA_CPU_ISA", "TRITON_INTERPRET", "CUDA_VISIBLE_DEVICES")


def _milliseconds(op: str, backend: str, device: torch.device) -> float:
    run_both = probes.both_passes(op, _TIMED, device, torch.float32)
    seconds: list[float] = []
    with context.use_backend(backend):
        while len(seconds) <= _MIN_CALLS or sum(seconds[1:]) < _TIMING_SECONDS:
            started = time.perf_counter()
            run_both()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            seconds.append(time.perf_counter() - started)
    return 1000 * statistics.median(seconds[1:])


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return "not installed"


def _describe_gpu() -> str:
    if not torch.cuda.is_available():
        return "torch sees none" if torch.version.cuda else "none: this is a CPU build of torch"
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return (
        f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}, "
        f"{gpu.total_memory / 2**30:.0f} GiB, CUDA {torch.version.cuda}"
    )


def _describe_library(name: str) -> str:
    library = native.load(name)
    if isinstance(library, str):
        return library
    try:
        return f"loaded, using {instruction_set()}" if name == "cpu" else "loaded"
    except ValueError as error:
        return str(error)


def _machine() -> Table:
    facts = {
        "iterqa_fast": _version("iterqa_fast"),
        "Python": f"{platform.python_version()} on {platform.system()}",
        "torch": str(torch.__version__),
        "Triton": _version("triton"),
        "CPU": f"{platform.machine()}, {torch.get_num_threads()} threads",
        "GPU": _describe_gpu(),
        "cpu back end": _describe_library("cpu"),
        "cuda back end": _describe_library("cuda"),
        **{name: os.environ[name] for name in _SETTINGS if name in os.environ},
    }
    table = Table.grid(padding=(0, 2))
    for name, fact in facts.items():
        table.add_row(Text(name, "bold"), Text(fact))
    return table


class _Finding(NamedTuple):
    status: str
    error: str = ""
    milliseconds: str = ""
    ran: bool = False
    failed: bool = False


def _examine(op: str, backend: str, served: bool) -> _Finding:
    """`served` says that an earlier back end takes this device's calls."""
    device = torch.device("cpu" if backend == "cpu" else "cuda")
    if device.type == "cuda" and not torch.cuda.is_available():
        return _Finding("not used: there is no GPU")
    if backends.lacks_triton(op, device):
        return _Finding("not used: this GPU is too old for Triton, so the reference serves")
    try:
        if reason := backends.refusal(backend, op, device, torch.float32, *probes.sizes(op)):
            return _Finding(f"not used: {reason}")
        error = probes.error(op, backend, device)
        if error >= _TOLERANCE:
            return _Finding("MISMATCH", f"{error:.1e}", ran=True, failed=True)
        milliseconds = _milliseconds(op, backend, device)
    except Exception as failure:  # whatever it is, report it and examine the others
        return _Finding(f"FAILED: {type(failure).__name__}: {failure}", ran=True, failed=True)
    status = "works; second choice" if served else f"serves {device.type.upper()} tensors"
    return _Finding(status, f"{error:.1e}", f"{milliseconds:.2f}", ran=True)


def run(console: Console) -> bool:
    """Print the report. Returns whether every back end that can run here gave right results."""
    console.print(_machine(), "")
    numbers = (Column(title, justify="right", no_wrap=True) for title in ("error", "ms"))
    table = Table("op", "back end", *numbers, "status", box=None, pad_edge=False)
    failures, unserved = [], []
    status = console.status("Checking the kernels. Triton compiles on first use.")
    with status, precision.matmul_tf32(False):  # it would pass for a mismatch
        for op, names in backends.KERNELS.items():
            uses_gpu = torch.cuda.is_available() and names != ("cpu",)
            served = {"GPU": not uses_gpu, "CPU": "cpu" not in names}
            for backend in names:
                kind = "CPU" if backend == "cpu" else "GPU"
                found = _examine(op, backend, served[kind])
                served[kind] |= found.ran
                style = "bold red" if found.failed else "" if found.ran else "dim"
                cells = (op, backend, found.error, found.milliseconds, found.status)
                table.add_row(*map(Text, cells), style=style)
                if found.failed:
                    failures.append(f"{op} on {backend}")
            unserved += [f"{op} on the {kind}" for kind, done in served.items() if not done]
    console.print(table, "")
    notes = [
        f"error: of float32 outputs and gradients against float64; the limit is {_TOLERANCE:.0e}.",
        f"ms: forward and backward, {len(_TIMED.passages)} passages of about "
        f"{statistics.mean(_TIMED.passages):.0f} tokens, {probes.HIDDEN} hidden units.",
    ]
    if unserved:
        notes.append(f"Plain PyTorch, which is slower, runs {', '.join(unserved)}.")
    if failures:
        notes.append(f"Wrong: {', '.join(failures)}. ITERQA_BACKEND=reference avoids the kernels.")
    else:
        notes.append("No mismatch was found.")
    console.print(Text("\n".join(notes)))
    return not failures
