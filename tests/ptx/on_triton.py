"""The Triton back end's launches, from Triton's own C launcher over a stand-in for libcuda.

So the interpreter gets what a GPU's driver would: the launcher's flattening of our nested tuples.
The tests' own process interprets Triton and cannot compile, so this needs a process of its own.
"""

import contextlib
import ctypes

from . import driver, libcuda, parser
from .interpreter import Launch

CARDS = ("sm_90", "sm_80")


def _name(function):
    return f"{function.__module__.rpartition('.')[2]}.{function.__name__}"


def kernels():
    """The names of all the back end's kernels, such as span_loss.mean_kernel."""
    from tests.triton_kernels import stub_driver

    members = [vars(module).items() for module in stub_driver.modules()]
    found = {_name(x.fn) for items in members for name, x in items if name.endswith("_kernel")}
    return found | {"scan.scan_kernel"}  # which is generated


@contextlib.contextmanager
def launching(card, execute):
    """The back end takes CPU tensors, and hands each `Launch` to `execute`."""
    from triton.backends.nvidia.driver import CudaUtils

    from tests.triton_kernels import stub_driver

    stub, utilities = stub_driver.StubDriver(int(card.removeprefix("sm_"))), CudaUtils()
    stub.launcher_cls, stub.execute = _launcher, execute
    for name in ("launch", "build_signature_metadata"):  # Triton 3.6's launcher has its own
        setattr(stub.utils, name, getattr(utilities, name, None))
    stub_driver.install(stub)
    yield


def _launcher(source, metadata):
    """Triton keeps it with the compiled kernel, so it outlasts the driver that made it."""
    import triton
    from triton.backends.nvidia.driver import CudaLauncher

    from tests.triton_kernels import stub_driver

    real_launcher = CudaLauncher(source, metadata)

    def launch(*arguments):
        compiled = next(k for k in stub_driver.compiled_kernels() if k.hash == metadata.hash)
        (kernel,) = parser.kernels(compiled.asm["ptx"])
        with _noted_launch(kernel) as noted:
            real_launcher(*arguments)
        name, tensors = _name(source.fn.fn), driver.tensors_in(arguments)
        triton.runtime.driver.active.execute(Launch(name, kernel, *noted, tensors))

    return launch


@contextlib.contextmanager
def _noted_launch(kernel):
    """Yields a list, which gets the shape and the arguments that reach cuLaunchKernelEx."""
    noted = []

    @driver.OnLaunch
    def note(config, _function, arguments):
        places = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        values = [ctypes.string_at(places[k], p.size) for k, p in enumerate(kernel.parameters)]
        noted.extend([*config.contents.shape(), values])

    libcuda.on_launch(note)
    yield noted
