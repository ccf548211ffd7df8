"""A stand-in for the driver's library, with just what Triton's launcher calls.

It must be loaded before torch can bring in the real one, so this module does not import torch.
"""

import ctypes
import os
import subprocess
import sys

_SOURCE = """
void (*on_launch)(void *config, void *function, void *arguments);
int cuCtxGetCurrent(void **context) { *context = context; return 0; }
int cuPointerGetAttribute(void **out, int attribute, void *pointer) { *out = pointer; return 0; }
int cuLaunchKernelEx(void *config, void *function, void *arguments, void *extra) {
  on_launch(config, function, arguments);
  return 0;
}
"""
_NAME = "libcuda.so.1"


def start_process(folder, cache):
    """Prepares a new process, in which Triton compiles into `cache` and launches through this."""
    command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{_NAME}", "-xc", "-", "-o", folder / _NAME]
    subprocess.run(command, input=_SOURCE, text=True, check=True)
    (folder / "libcuda.so").symlink_to(_NAME)
    ctypes.CDLL(str(folder / _NAME))
    sys.setdlopenflags(os.RTLD_LAZY)  # the launcher names functions that it will not call
    os.environ.pop("TRITON_INTERPRET", None)
    os.environ.update(TRITON_LIBCUDA_PATH=str(folder), TRITON_CACHE_DIR=str(cache))


def on_launch(callback):
    """Each launch from now on calls this ctypes function, which the caller keeps alive."""
    address = ctypes.cast(callback, ctypes.c_void_p).value
    ctypes.c_void_p.in_dll(ctypes.CDLL(_NAME), "on_launch").value = address
