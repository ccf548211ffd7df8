"""What nvcc made of the kernels. test_limits.py checks their dynamic shared memory."""

import re
import subprocess

import pytest
import torch

from iterqa_kernels import native
from tests.cuda import binary

pytestmark = pytest.mark.compiled

every_architecture = pytest.mark.parametrize("architecture", ["sm_75", "sm_80", "sm_90"])


@every_architecture
def test_every_kernel_ships_as_machine_code_and_as_ptx(architecture):
    entries = set(re.findall(r"\.entry (\w+)", binary.ptx()))
    assert set(binary.resources(architecture)) == entries
    sources = "".join(path.read_text() for path in binary.ROOT.glob("csrc/cuda/**/*.cu*"))
    kernels = re.findall(r"__global__ void __launch_bounds__\(.*?\)\s+(\w+)\(", sources)
    assert len(kernels) == sources.count("__global__") > 0
    assert all(any(f"{len(name)}{name}" in entry for entry in entries) for name in kernels)


@every_architecture
def test_no_spills_and_no_stack_frame(architecture):
    usage = binary.resources(architecture)
    assert {name: use for name, use in usage.items() if use["STACK"] or use["LOCAL"]} == {}


@every_architecture
def test_no_static_shared_memory(architecture):
    """So the emulator sees all that a kernel takes. sm_90 lists the driver's own kilobyte."""
    reserved = 1024 if architecture == "sm_90" else 0
    assert max(use["SHARED"] for use in binary.resources(architecture).values()) <= reserved


def test_no_tf32_no_atomics_and_no_doubles():
    instructions = set(re.findall(r"^\s*(?:@!?%\w+ )?([a-z]\w*\.[\w.]+)", binary.ptx(), re.M))
    assert "fma.rn.f32" in instructions
    unwanted = re.compile(r"tf32|^atom\.|^red\.|^(fma|add|sub|mul|div).*f64")
    assert list(filter(unwanted.search, instructions)) == []


def test_the_library_needs_neither_torch_nor_a_shared_cuda_runtime():
    needed = subprocess.check_output(["ldd", binary.library()], text=True)
    assert "libc.so" in needed
    assert not re.search(r"lib(cuda|torch|c10|python)", needed)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_the_library_loads_and_gives_a_reason():
    with pytest.raises(RuntimeError, match=r"recurrence_refusal failed: .*(driver|device)"):
        native.Library(binary.library()).run("recurrence_refusal", (50, 0), device=1000)


@pytest.mark.parametrize("direction", ["forward", "backward"])
@pytest.mark.parametrize(
    ("architecture", "cell", "units"),
    [
        *[("sm_90", *bucket) for bucket in binary.DOCUMENTED],
        *[("sm_80", "Lstm", 128), ("sm_80", "Gru", 152)],
        *[("sm_75", "Lstm", 100), ("sm_75", "Gru", 128)],
    ],
)
def test_a_step_has_one_barrier_and_multiplies_only_weights_that_are_on_chip(
    architecture, direction, cell, units
):
    opcodes = binary.step(architecture, cell, direction, units).opcodes
    weights = units * binary.GATES[cell] / 4
    assert opcodes["BAR"] == 1
    assert weights <= opcodes["FFMA"] <= weights + 12
    assert opcodes["LDG"] + opcodes["LD"] == (1 if direction == "forward" else 3)


@every_architecture
def test_two_blocks_of_a_wide_step_fit_a_multiprocessors_registers_without_spills(architecture):
    usage = binary.resources(architecture)
    steps = [use for name, use in usage.items() if re.search("wide_(for|back)ward", name)]
    assert len(steps) == 2 * 2 * 3  # passes, cells and dtypes
    assert all(use["REG"] <= 128 and not use["STACK"] and not use["LOCAL"] for use in steps)


@pytest.mark.parametrize(
    ("direction", "cell", "sums"),
    [("forward", "Lstm", 4), ("forward", "Gru", 3), ("backward", "Gru", 4)],
)
def test_a_wide_product_loads_only_quads_and_is_mostly_multiply_adds(direction, cell, sums):
    pattern = rf"wide_{direction}IfNS_\d{cell}"
    (name,) = (name for name in binary.resources("sm_90") if re.search(pattern, name))
    code = binary.instructions("sm_90", name)
    loops = [[line for line in code if a <= line[0] <= b] for a, b in binary.loops(code)]
    (loop,) = (loop for loop in loops if [line[1] for line in loop].count("FFMA") == 64 * sums)
    loads = [operands for _, opcode, operands in loop if opcode in ("LD", "LDG", "LDS")]
    assert len(loads) == 16 + sums
    assert all(".128" in operands for operands in loads)
    assert 64 * sums > 0.75 * len(loop)


def test_what_no_t4_can_hold_is_not_compiled_for_it():
    code = binary.instructions("sm_75", binary.kernel("Lstm", "backward", 120).string)
    opcodes = {opcode for _, opcode, _ in code}
    assert "BPT" in opcodes  # the trap
    assert "FFMA" not in opcodes


def test_the_documented_step_is_the_compiled_one():
    if ".version 9.0\n" not in binary.ptx():
        pytest.skip("the documented figures are those of nvcc 13.0")
    assert binary.table() in (binary.ROOT / "docs" / "kernels.md").read_text()
