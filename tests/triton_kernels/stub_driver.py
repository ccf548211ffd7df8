"""A Triton driver without a GPU: the real launchers compile through it, and nothing runs."""

import collections
import re
import subprocess
import tempfile
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget

from iterqa_kernels.triton import attention, best_spans, launch, lstm, span_loss

SHARED_LIMIT = 99 * 1024  # of sm_86 and sm_89, the least among the supported devices


class StubDriver:
    def __init__(self, capability):
        self.capability = capability
        self.launched = []
        self.utils = SimpleNamespace(
            load_binary=lambda *_: (object(), 0, 0, 0, 1024),
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 2**31},
        )

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def launcher_cls(self, source, metadata):
        def record(x, y, z, *_):
            self.launched.append((metadata.name, (x, y, z)))

        return record


def install(driver):
    """Send CPU tensors through the Triton back end's GPU path."""
    assert not launch.INTERPRETED
    triton.runtime.driver.set_active(driver)
    for op in (attention, best_spans, lstm, span_loss):
        op.device_refusal = lambda device: None
    return driver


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


def resources(kernel, with_loop=False):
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
        "loop": _time_loop(_cuobjdump(kernel, "-sass")) if with_loop else None,
    }
