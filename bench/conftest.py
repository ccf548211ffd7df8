"""The benchmarks' options, and what their JSON says of the machine."""

import importlib.metadata
from pathlib import Path
from typing import Any

import pytest
import torch

from iterqa_kernels.cpu.library import instruction_set

from .harness import DEVICE, ON_GPU, Harness


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("iterqa_fast benchmarks")
    depth = {"action": "store_const", "dest": "depth", "default": "default"}
    group.addoption("--quick", const="quick", help="the standard workload alone", **depth)
    group.addoption("--full", const="full", help="the full sweep, which takes hours", **depth)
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


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    """`@pytest.mark.sweep(of=f)` takes a test's cases from `f(depth)`."""
    if marker := metafunc.definition.get_closest_marker("sweep"):
        depth = metafunc.config.getoption("depth", "default")
        names = [n for n in ("size", "contender", "graphed", "form") if n in metafunc.fixturenames]
        metafunc.parametrize(names, marker.kwargs["of"](depth))


@pytest.fixture(scope="session")
def measure() -> Harness:
    return Harness()


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(config: pytest.Config, machine_info: Any) -> None:
    installed = {package.name: package.version for package in importlib.metadata.distributions()}
    packages = ("torch", *(["triton"] if ON_GPU else ["onnxruntime", "openvino"]))
    processor = f"{machine_info['cpu'].get('brand_raw', machine_info['machine'])}"
    threads = f"{torch.get_num_threads()} threads"
    arguments = config.invocation_params.args
    machine_info["iterqa_fast"] = {
        "device": DEVICE.type,
        "hardware": (
            torch.cuda.get_device_name()
            if ON_GPU
            else f"{processor} ({instruction_set()}), {threads}"
        ),
        "versions": {name: installed[name] for name in packages if name in installed},
        "command": " ".join(["pytest", *(Path(a).name if a[:1] == "/" else a for a in arguments)]),
    }
