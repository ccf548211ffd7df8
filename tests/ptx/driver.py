"""What both back ends' stand-ins for the driver share."""

import ctypes
from pathlib import Path

import torch

CACHE = Path(__file__).parents[2] / "build" / "ptx"


class LaunchConfig(ctypes.Structure):
    """How the runtime's cudaLaunchConfig_t and the driver's CUlaunchConfig both start."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
    )

    def shape(self):
        return tuple(self.grid), tuple(self.block), self.shared_bytes


# It takes the configuration, the kernel and the arguments. No exception can pass through its C
# caller, so it only notes the launch, which runs once the caller has returned.
OnLaunch = ctypes.CFUNCTYPE(None, ctypes.POINTER(LaunchConfig), ctypes.c_void_p, ctypes.c_void_p)


def tensors_in(value):
    if isinstance(value, tuple):
        return [tensor for part in value for tensor in tensors_in(part)]
    return [value] if isinstance(value, torch.Tensor) else []
