"""The CUDA back end's launches, from its host code in the emulator's build, with nvcc's PTX.

For an H100 that is the PTX in the library, from which its machine code was made. The library holds
only machine code for a T4, so that PTX is compiled here.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from iterqa_kernels.cuda import runtime
from tests import emulator
from tests.cuda import binary

from . import driver, parser
from .interpreter import Launch

CARDS = ("sm_90", "sm_75")


def _output(*command):
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def _compiled_for_a_t4(source):
    command = ["nvcc", "-std=c++17", "-O3", "-arch=compute_75", f"-I{binary.ROOT}/csrc/include"]
    digest = hashlib.sha256(_output(*command, "-E", source).encode()).hexdigest()[:16]
    target = driver.CACHE / f"{source.stem}-{digest}.ptx"
    if not target.exists():
        driver.CACHE.mkdir(parents=True, exist_ok=True)
        partial = target.with_suffix(f".{os.getpid()}")
        _output(*command, "-ptx", source, "-o", partial)
        partial.rename(target)
    return target.read_text()


def _module(card):
    if card != "sm_75":
        return binary.ptx()
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return "\n".join(pool.map(_compiled_for_a_t4, binary.ROOT.glob("csrc/cuda/*.cu")))


def _address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value


def _short(demangled):
    """Such as recurrence_forward<float, Bucket<Gru, 128, 20> >."""
    return re.sub(r"^void |iq::|\(anonymous namespace\)::|\([^()]*\)$", "", demangled)


@functools.cache
def kernels(card):
    """By their names in the source, since each compiler mangles an anonymous namespace its way."""
    found = parser.kernels(_module(card))
    names = _output("c++filt", *(kernel.name for kernel in found)).splitlines()
    return dict(zip(map(_short, names), found, strict=True))


@functools.cache
def _names_by_address():
    """Of the functions in the emulator's library, where a launch gives a kernel as an address."""
    library = emulator.library()
    listing = _output("nm", "--demangle", library.path)
    symbols = re.findall(r"^([0-9a-f]+) [tTW] (.*)", listing, re.MULTILINE)
    offsets = {_short(name): int(offset, 16) for offset, name in symbols}
    base = _address_of(library.symbols.emulated_gpu) - offsets["emulated_gpu"]
    return {base + offset: name for name, offset in offsets.items()}


@contextlib.contextmanager
def launching(card, execute):
    """The back end takes CPU tensors, and hands each `Launch` to `execute`."""
    compiled, names, queue = kernels(card), _names_by_address(), []

    @driver.OnLaunch
    def note(config, address, arguments):
        kernel = compiled[names[address]]
        struct = ctypes.string_at(arguments, kernel.parameters[0].size)
        queue.append((names[address], kernel, *config.contents.shape(), [struct]))

    def bind(device, *arguments):
        call = runtime.Runtime.bind(runtime.active, device, *arguments)

        def call_and_execute(entry):
            call(entry)
            while queue:
                execute(Launch(*queue.pop(0), driver.tensors_in(arguments)))

        return call_and_execute

    with emulator.activate(architecture=card) as gpu:
        gpu.divert = _address_of(note)
        with mock.patch.object(runtime.active, "bind", bind):
            yield
