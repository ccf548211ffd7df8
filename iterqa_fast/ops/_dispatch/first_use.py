"""Checks a GPU back end against the reference before "auto" first trusts it with an op."""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch

from . import precision, probes

_TOLERANCE, _TF32_TOLERANCE = 1e-4, 1e-2

_faults: dict[tuple[str, str, torch.device], str | None] = {}
_checking = threading.Lock()


def fault(backend: str, op: str, device: torch.device) -> str | None:
    """What is wrong with a back end's op on this device, or None. It is found out once."""
    key = (backend, op, device)
    if key not in _faults:
        if _is_capturing(device):  # which forbids waiting for the device
            return None
        # A new thread has none of the caller's modes: autocast, no_grad, hooks, tracers, streams.
        with _checking, ThreadPoolExecutor(1) as thread:
            if key not in _faults:
                _faults[key] = thread.submit(_examine, *key).result()
    return _faults[key]


def _examine(backend: str, op: str, device: torch.device) -> str | None:
    _wait_for(device)  # an error of the caller's own must not pass for ours
    try:
        # The caller may be autograd's thread for this device, and is waiting for this one.
        with torch.autograd.set_multithreading_enabled(False):
            error = probes.error(op, backend, device)
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:
        cause = f"{type(failure).__name__}: {failure}"
        try:
            _wait_for(device)
        except RuntimeError:
            raise RuntimeError(
                f"the {backend} back end's {op} failed its check at first use ({cause}), and "
                f"left {device} unusable. Start again with ITERQA_BACKEND=reference, or with "
                "another back end's name; `iterqa doctor` gives the details for a report"
            ) from failure
        return f"a small test failed with {cause}"
    if error < (_TF32_TOLERANCE if precision.matmul_uses_tf32() else _TOLERANCE):
        return None
    return f"a small test gave a wrong result, with a relative error of {error:.1e}"


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def _wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
