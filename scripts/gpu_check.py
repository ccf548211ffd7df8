"""Builds, benchmarks, tests and sanitizes this checkout on a GPU machine, offline.

    python scripts/gpu_check.py [--out gpu_check.json] [--minutes 7.5] [STAGE ...]

The headline timings come straight after the build, and a stage that fails or runs out of time
never stops the others. The exit status is 0 only if all of them passed. Nothing is installed: the
libraries are built in place.
"""

import argparse
import contextlib
import importlib.util
import json
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parents[1]

_GRACE_SECONDS = 8  # after an interrupt, for pytest to write its report
_OUTPUT_CHARACTERS, _FAILURE_CHARACTERS = 20_000, 3_000
ALLOWED_SKIPS = ("needs two GPUs", "needs a GPU of 14 GB")
GPU_TESTS = "gpu and not slow"
_LARGE_TESTS = "past_32_bits"  # each takes 9 GB, so they run one at a time
# The recurrent layers, co-attention and a step of `iterative`, each at its standard size. The peer
# under torch.compile is left for later, since it takes long to compile.
HEADLINE = (
    "float32 and not compiled and "
    "((test_training or test_coattention) and b32-tsquad-200x50 or test_step and iterative-b32)"
)
_SANITIZED_TESTS = (
    "ragged or test_packed or empty or 16_bit or biases or hidden_sizes or test_spans or embed"
    " or test_pair or test_interaction or test_shared_dropout or all_kinds_in_one_call"
)
_FOREIGN_KERNELS = ("gemm", "gemv", "cutlass", "cublas", "nvjet", "at6native", "at_cuda_detail")

_PROBE = """
import sys, torch
from iterqa_fast.ops._dispatch.backends import KERNELS, refusal
from iterqa_fast.ops._dispatch.probes import sizes
print(f"Python {sys.version.split()[0]}, torch {torch.__version__}")
reasons = {
    f"{op} on {name}": refusal(
        name, op, torch.device("cpu" if name == "cpu" else "cuda"), torch.float32, *sizes(op))
    for op, names in KERNELS.items() for name in names
}
sys.exit("\\n".join(f"{what} is missing: {why}" for what, why in reasons.items() if why) or None)
"""

Findings = dict[str, Any]
"""What a stage's report holds. Its "problems" are the reasons why the stage fails."""


@dataclass(frozen=True)
class Stage:
    """A command. `{report}` in it stands for the file that `read` then takes."""

    name: str
    command: Sequence[str]
    read: Callable[[Path], Findings] | None = None
    environment: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    """Stages that run side by side. Time that a phase leaves goes to the next."""

    deadline: float  # as a share of the whole run
    stages: Sequence[Stage]


def read_tests(report: Path) -> Findings:
    passed, failures, skipped = 0, {}, {}
    for case in ElementTree.parse(report).iter("testcase"):
        name = f"{case.get('classname')}::{case.get('name')}"
        if faults := case.findall("failure") + case.findall("error"):
            failures[name] = (faults[0].text or "")[-_FAILURE_CHARACTERS:]
        elif (skip := case.find("skipped")) is not None:
            if case.get("classname"):  # or else a whole module, which lacks some other package
                skipped[name] = skip.get("message", "")
        elif case.get("name"):  # an interrupted test has none
            passed += 1
    missed = sum(not reason.endswith(ALLOWED_SKIPS) for reason in skipped.values())
    counts = {"failed": len(failures), "skipped": missed}
    problems = [f"{count} {outcome}" for outcome, count in counts.items() if count]
    problems += [] if passed else ["no test passed"]
    return {"problems": problems, "passed": passed, "failures": failures, "skipped": skipped}


def read_benchmarks(report: Path) -> Findings:
    """pytest-benchmark's own report, less the single timings."""
    timings = json.loads(report.read_text())
    for row in timings["benchmarks"]:
        row["stats"].pop("data", None)
    return {"problems": [] if timings["benchmarks"] else ["nothing was timed"], "report": timings}


def read_headline(report: Path) -> Findings:
    """The same, and each contender's median time in milliseconds, which is also printed."""
    findings = read_benchmarks(report)
    times: dict[str, dict[str, float]] = {}
    for row in findings["report"]["benchmarks"]:
        contest = times.setdefault(row["group"], {})
        contest[row["extra_info"]["contender"]] = round(1000 * row["stats"]["median"], 3)
    for group, contest in times.items():
        print(f"{group}: {'; '.join(f'{name} {ms} ms' for name, ms in contest.items())}")
    return {"milliseconds": times, **findings}


def _pytest(*arguments: str) -> list[str]:
    options = ["-q", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    return [sys.executable, "-m", "pytest", *options, *arguments]


def _benchmarks(keywords: str) -> list[str]:
    options = ["--benchmark-only", "--quick", "--benchmark-json={report}"]
    return _pytest("bench/", "-k", keywords, *options)


def _gpu_tests(name: str, keywords: str, share_of_cores: float) -> Stage:
    """Most of the time goes to Triton's compiler, so workers pay off although they share a GPU."""
    workers = min(int((os.cpu_count() or 1) * share_of_cores), 10)
    spread = ["-n", str(workers)] if workers > 1 and importlib.util.find_spec("xdist") else []
    command = _pytest("-m", GPU_TESTS, "-k", keywords, "--junitxml={report}", *spread)
    return Stage(name, command, read_tests, {"OMP_NUM_THREADS": "1"})


def _sanitizer(tool: str) -> Stage:
    command = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9", "--print-limit", "20"]
    command += ["--target-processes", "application-only", "--report-api-errors", "no"]
    for name in _FOREIGN_KERNELS:  # one filter each, since a kernel must match all of a filter
        command += ["--kernel-name-exclude", f"kns={name}"]
    command += _pytest("tests/ops", "-m", GPU_TESTS, "-k", _SANITIZED_TESTS, "--junitxml={report}")
    # Inside torch's pool, an overrun would land in memory that the sanitizer takes to be valid.
    uncached = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OMP_NUM_THREADS": "1"}
    return Stage(tool, command, read_tests, uncached)


def _read_build(_report: Path) -> Findings:
    """setup.py succeeds without a library whose compiler is missing or has failed."""
    folder = ROOT / "kernels" / "iterqa_kernels"
    missing = [name for name in ("cpu", "cuda") if not (folder / f"libiterqa_{name}.so").exists()]
    return {"problems": [f"the {name} library was not built" for name in missing]}


def phases() -> list[Phase]:
    build = [sys.executable, "setup.py", "-q", "build_ext", "--inplace"]
    # An illegal access ruins its process's CUDA context, so the two back ends are tested apart.
    tests = [
        Stage("backends", [sys.executable, "-c", _PROBE]),
        _gpu_tests("tests", f"not triton and not {_LARGE_TESTS}", 0.375),
        _gpu_tests("triton-tests", f"triton and not {_LARGE_TESTS}", 0.625),
        _gpu_tests("large-tests", _LARGE_TESTS, 0),
    ]
    return [
        Phase(0.40, [Stage("build", build, _read_build)]),
        Phase(0.60, [Stage("headline", _benchmarks(HEADLINE), read_headline)]),
        Phase(0.65, [Stage("doctor", [sys.executable, "-m", "iterqa_fast", "doctor"])]),
        Phase(0.78, tests),
        Phase(0.88, [_sanitizer(tool) for tool in ("memcheck", "racecheck", "synccheck")]),
        Phase(1.00, [Stage("benchmarks", _benchmarks(f"not ({HEADLINE})"), read_benchmarks)]),
    ]


def _environment() -> dict[str, str]:
    """The caller's, less whatever would steer a call away from the kernels."""
    steering = ("ITERQA_BACKEND", "ITERQA_BUILD", "TRITON_INTERPRET")
    kept = {name: value for name, value in os.environ.items() if name not in steering}
    imports = [str(ROOT), str(ROOT / "kernels"), os.environ.get("PYTHONPATH")]
    programs = [str(Path(sys.executable).parent), os.environ.get("PATH"), "/usr/local/cuda/bin"]
    return kept | {
        "PYTHONPATH": os.pathsep.join(filter(None, imports)),
        "PATH": os.pathsep.join(filter(None, programs)),
        "PYTHONUNBUFFERED": "1",
        "COLUMNS": "160",
    }


def _execute(command: list[str], extra: dict[str, str], log: Path, seconds: float) -> list[str]:
    """Run a command, and leave none of its processes behind. Returns its problems."""
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=_environment() | extra,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                process_group=0,
            )
        except OSError as error:
            return [f"{command[0]} did not start: {error.strerror}"]
    try:
        status = process.wait(seconds)
        return [f"exit status {status}"] if status else []
    except subprocess.TimeoutExpired:
        os.killpg(process.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_GRACE_SECONDS)
        return [f"stopped after {seconds:.0f} s"]
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(stage: Stage, seconds: float) -> Findings:
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        report, log = Path(folder, "report"), Path(folder, "log")
        command = [part.replace("{report}", str(report)) for part in stage.command]
        problems = _execute(command, stage.environment, log, seconds)
        try:
            findings = stage.read(report) if stage.read else {}
        except (OSError, ValueError, KeyError, ElementTree.ParseError):
            findings = {"problems": ["it left no readable report"]}
        output = log.read_text(errors="replace")[-_OUTPUT_CHARACTERS:]
    problems += findings.pop("problems", [])
    elapsed = round(time.monotonic() - started, 1)
    verdict = f"FAILED ({'; '.join(problems)})" if problems else "passed"
    print(f"{stage.name:<14}{elapsed:6.1f} s  {verdict}", flush=True)
    summary = {"ok": not problems, "problems": problems, "seconds": elapsed}
    return {**summary, **findings, "command": shlex.join(stage.command), "output": output}


def run_phases(plan: Sequence[Phase], out: Path, seconds: float) -> bool:
    """Rewrites `out` after every phase, so that a run that is cut short still leaves results."""
    started = time.monotonic()
    results: Findings = {"ok": False, "seconds": 0.0, "stages": {}}
    out.write_text(json.dumps(results))
    for phase in plan:
        left = max(started + phase.deadline * seconds - time.monotonic(), 1.0)
        with ThreadPoolExecutor() as pool:
            running = {stage.name: pool.submit(run_stage, stage, left) for stage in phase.stages}
        results["stages"] |= {name: future.result() for name, future in running.items()}
        results["seconds"] = round(time.monotonic() - started, 1)
        results["ok"] = phase is plan[-1] and all(s["ok"] for s in results["stages"].values())
        out.write_text(json.dumps(results, indent=1) + "\n")
    return bool(results["ok"])


def narrowed(plan: Sequence[Phase], names: Sequence[str]) -> list[Phase]:
    """The named stages alone. The last phase that is left gets all the time there is."""
    kept = [Phase(p.deadline, [s for s in p.stages if s.name in names]) for p in plan]
    kept = [phase for phase in kept if phase.stages]
    return [Phase(phase.deadline / kept[-1].deadline, phase.stages) for phase in kept]


def main() -> None:
    plan = phases()
    names = [stage.name for phase in plan for stage in phase.stages]
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"of {', '.join(names)}")
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"), help="the results")
    parser.add_argument("--minutes", type=float, default=7.5, help="the limit for the whole run")
    arguments = parser.parse_args()
    if unknown := set(arguments.stages) - set(names):
        parser.error(f"a stage must be one of {', '.join(names)}; got {', '.join(unknown)}")
    chosen = arguments.stages or names
    if "build" in chosen:  # so that a failed build cannot leave an older library to be tested
        for library in ROOT.glob("kernels/iterqa_kernels/libiterqa_*.so"):
            library.unlink()
    ok = run_phases(narrowed(plan, chosen), arguments.out, 60 * arguments.minutes)
    print(f"{'All passed' if ok else 'Not all passed'}. The results are in {arguments.out}.")
    sys.exit(0 if ok else 1)


if __name__ == "__main__":
    main()
