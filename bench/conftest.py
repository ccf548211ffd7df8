"""The benchmarks' options, the description of the machine, and the closing summary."""

import importlib.metadata
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pytest
import torch

from iterqa_kernels.cpu.library import instruction_set

from .contests import Machine, gather
from .harness import DEVICE, ON_GPU, Harness, Measure
from .summary import summary

_TIMED = pytest.StashKey[list[dict[str, Any]]]()
_VECTORS = {"avx512": "AVX-512", "avx2": "AVX2", "neon": "NEON"}
_EXTENSIONS = {"avx512_vnni": "VNNI", "avx512_bf16": "BF16", "amx_tile": "AMX"}


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("iterqa_fast benchmarks")
    depth = {"action": "store_const", "dest": "depth", "default": "default"}
    group.addoption("--quick", const="quick", help="the standard sizes alone", **depth)
    group.addoption("--full", const="full", help="the full sweep, which takes hours", **depth)
    group.addoption("--threads", type=int, help="for every contender; by default torch's choice")
    group.addoption("--tf32", action="store_true", help="allow TF32 to every contender")
    group.addoption("--denormals", action="store_true", help="keep them, as torch does by default")


def pytest_configure(config: pytest.Config) -> None:
    """The harness sets cuDNN's switch for each contender.

    Denormals slow the peers on Intel's processors, and not our kernels. Threads take that flag from
    the one that starts them, so it is set before there are any.
    """
    torch.set_flush_denormal(not config.getoption("denormals", False))
    torch.backends.cuda.matmul.fp32_precision = (
        "tf32" if config.getoption("tf32", False) else "ieee"
    )
    if (threads := config.getoption("threads", None)) is not None:
        if threads < 1:
            raise pytest.UsageError(f"--threads must be at least 1; got {threads}")
        torch.set_num_threads(threads)
    if not config.getoption("benchmark_columns", None):
        config.option.benchmark_columns = ["median", "iqr", "rounds"]
    config.stash[_TIMED] = []


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """`@pytest.mark.sweep(of=f)` takes a test's cases from `f(depth)`."""
    if marker := metafunc.definition.get_closest_marker("sweep"):
        depth = metafunc.config.getoption("depth", "default")
        metafunc.parametrize(("size", "contender"), marker.kwargs["of"](depth))


@pytest.fixture(scope="session")
def harness() -> Harness:
    return Harness()


@pytest.fixture
def measure(harness: Harness, benchmark: Any, pytestconfig: pytest.Config) -> Iterator[Measure]:
    yield partial(harness.measure, benchmark)
    if benchmark.stats and not benchmark.has_error:
        pytestconfig.stash[_TIMED].append(benchmark.stats.as_dict(include_data=False))


def _processor(cpu: dict[str, Any]) -> str:
    """Its name, and the instructions that decide our kernels' speed. `cpu` is py-cpuinfo's."""
    name = re.sub(r"\((R|TM)\)| Processor| CPU", "", cpu.get("brand_raw") or cpu["arch"])
    features = [_VECTORS.get(instruction_set(), instruction_set())]
    if instruction_set() == "avx512":
        features += [known for flag, known in _EXTENSIONS.items() if flag in cpu.get("flags", ())]
    return f"{name} ({', '.join(features)})"


def _machine(config: pytest.Config, machine_info: dict[str, Any]) -> Machine:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    installed["torch"] = torch.__version__
    packages = ("iterqa_fast", "torch", *(["triton"] if ON_GPU else ["onnxruntime", "openvino"]))
    versions = ", ".join(f"{name} {installed[name]}" for name in packages if name in installed)
    hardware = torch.cuda.get_device_name() if ON_GPU else _processor(machine_info["cpu"])
    flags = [f"with --{flag}" for flag in ("tf32", "denormals") if config.getoption(flag, False)]
    threads = 0 if ON_GPU else torch.get_num_threads()
    return Machine(DEVICE.type, ", ".join([hardware, *flags]), threads, versions)


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: Any) -> None:
    machine_info["iterqa_fast"] = _machine(config, machine_info)._asdict()


@pytest.hookimpl(trylast=True)  # after pytest-benchmark's tables
def pytest_terminal_summary(terminalreporter: Any, config: pytest.Config) -> None:
    if timed := config.stash[_TIMED]:
        machine_info = config.hook.pytest_benchmark_generate_machine_info(config=config)
        terminalreporter.section("iterqa_fast against its peers")
        for line in summary(gather(_machine(config, machine_info), timed)):
            terminalreporter.write_line(line)
