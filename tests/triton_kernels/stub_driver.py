"""A Triton driver without a GPU: the real launchers compile through it, and nothing runs."""

import collections
import importlib
import pkgutil
import re
import subprocess
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

import iterqa_kernels.triton
from iterqa_kernels.triton import launch

_POINTEES = {
    torch.float32: "fp32",
    torch.bfloat16: "bf16",
    torch.float16: "fp16",
    torch.int64: "i64",
    torch.int32: "i32",
    torch.uint8: "u8",
    torch.bool: "u1",
}

launched = []  # the names of the kernels, since `install`


def check_arguments(signature, constants, arguments, path=()):
    """Fail unless a launch passes what its kernel was compiled for."""
    for index, (kind, value) in enumerate(zip(signature, arguments, strict=True)):
        here = (*path, index)
        if isinstance(kind, tuple):
            check_arguments(kind, constants, value, here)
        elif kind == "constexpr":
            assert constants[here] == value, f"{here}: {value!r} is not {constants[here]!r}"
        elif isinstance(value, torch.Tensor):
            assert kind == f"*{_POINTEES[value.dtype]}", f"{here}: {value.dtype} is no {kind}"
        else:
            assert kind == {int: "i64", float: "fp32"}[type(value)], f"{here}: {value} is no {kind}"


class StubDriver:
    def __init__(self, capability):
        self.capability = capability
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (object(), 0, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 2**31},
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return self.capability  # Triton keeps one target for each device

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        assert not any(source.attrs.values()), "a kernel was specialised on its stand-ins"

        def run(x, y, z, _stream, _function, _packed, _described, _enter, _exit, *arguments):
            assert 0 < x < 2**31
            assert 0 < y * z < 2**16
            check_arguments(source.signature.values(), source.constants, arguments)
            launched.append(metadata.name)

        return run


def modules():
    """All of the Triton back end's."""
    package = iterqa_kernels.triton
    found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


def install(driver):
    """Send CPU tensors through the Triton back end's GPU path, with no kernel loaded yet."""
    assert not launch.INTERPRETED
    triton.runtime.driver.set_active(driver)
    launched.clear()
    launch._compiled.clear()
    for module in modules():
        if hasattr(module, "device_refusal"):
            module.device_refusal = lambda device: None


def compiled_kernels():
    return list(launch._compiled.values())


def _cuobjdump(kernel, flag):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        return subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, flag, file.name], text=True
        )


def _time_loop(sass):
    """The opcodes in the loop that holds the most multiply-adds."""
    code = re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@!?U?P\w+\s+)?([A-Z0-9]+)([^;]*);", sass)
    loops = [
        collections.Counter(
            op for at, op, _ in code if int(to[1], 16) <= int(at, 16) <= int(end, 16)
        )
        for end, opcode, operands in code
        if opcode == "BRA" and (to := re.search(r"0x([0-9a-f]+)", operands))
    ]
    return max(loops, key=lambda loop: loop["FFMA"])


def resources(kernel):
    is_recurrence = kernel.name in ("forward_kernel", "backward_kernel")
    usage = dict(re.findall(r"(REG|STACK|LOCAL):(\d+)", _cuobjdump(kernel, "-res-usage")))
    ptx = "\n".join(
        line
        for line in kernel.asm["ptx"].splitlines()
        if not line.lstrip().startswith((".file", "//"))
    )
    return {
        "name": kernel.name,
        "threads": 32 * kernel.metadata.num_warps,
        "registers": int(usage["REG"]),
        "stack": int(usage["STACK"]) + int(usage["LOCAL"]),
        "shared": kernel.metadata.shared,
        "tf32": ".tf32" in ptx,
        "tensor_cores": bool(re.search(r"mma(\.sync|_async)", ptx)),
        "atomics": bool(re.search(r"\b(atom|red)\.(global|shared)", ptx)),
        "loop": _time_loop(_cuobjdump(kernel, "-sass")) if is_recurrence else None,
    }
