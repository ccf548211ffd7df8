"""Which back end serves a call."""

import functools
import importlib
import operator
import re
import warnings
from collections.abc import Iterable
from types import ModuleType

import torch
from torch import Tensor

from iterqa_kernels import cpu, cuda, triton

from ...errors import InputError
from . import compat, context, first_use, gate

KERNELS = {  # op -> the back ends that have it, the preferred one first
    "lstm": ("cuda", "triton", "cpu"),
    "gru": ("cuda", "triton", "cpu"),
    "int8_recurrence": ("cpu",),
    "attention": ("cuda", "triton", "cpu"),
    "match_lstm": ("cuda", "triton", "cpu"),
    "scan": ("triton", "cpu"),
    "span_loss": ("triton", "cpu"),
    "best_spans": ("triton", "cpu"),
    "embed": ("triton",),
    "pair": ("triton",),
    "interaction": ("triton",),
    "newton_schulz": ("triton",),
    "shared_dropout": ("triton",),
    "dropout": ("cpu",),
}
_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu"}
DTYPES = {"cuda": cuda.DTYPES, "triton": triton.DTYPES, "cpu": cpu.DTYPES}  # what each reads
_FAULTY = "it failed its check at first use"
_RECURRENCES = ("lstm", "gru")  # one module serves both, and torch has kernels of its own for them
# Plain PyTorch serves these in silence wherever no kernel does.
_OPTIONAL = ("embed", "pair", "interaction", "newton_schulz", "shared_dropout", "dropout")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # what a back end cannot read is widened


class FallbackWarning(UserWarning):
    """No fused kernel serves a call, so plain PyTorch does."""


class _RefusedError(RuntimeError, InputError):
    """The back end that the user named cannot serve a call."""


@functools.cache
def kernel(backend: str, op: str) -> ModuleType:
    module = "recurrence" if op in _RECURRENCES else op
    return importlib.import_module(f"iterqa_kernels.{backend}.{module}")


def takes(backend: str, device: torch.device) -> bool:
    """Whether a back end's kernels can read a device's memory."""
    if _DEVICE_TYPES[backend] == device.type:
        return True
    return refusal(backend, "attention", device, torch.float32, 1) is None  # as when interpreted


def refusal(
    backend: str, op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> str | None:
    """Why a back end cannot serve such a call, or None."""
    if backend not in KERNELS[op]:
        return "it has no kernel for this op"
    if dtype not in _FLOATS:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    if transform := compat.blind_transform():
        return f"it does not run under {transform}"
    try:
        module = kernel(backend, op)
    except ImportError as error:
        return f"it does not load: {error}"
    try:
        reason: str | None = module.refusal(device, dtype, *sizes)
    except ValueError as error:  # a setting of its own in the environment
        raise InputError(str(error)) from None
    return reason


def preferred(
    op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> tuple[str | None, str | None]:
    """The back end that "auto" takes and None; or None and the reason why there is none.

    A GPU back end is checked when it is first considered, and announced if it is faulty.
    """
    reasons, kind = [], device.type
    for backend in KERNELS[op]:
        if _DEVICE_TYPES[backend] != kind:
            continue
        if reason := refusal(backend, op, device, dtype, *sizes):
            reasons.append(f"{backend} back end: {reason}")
        elif backend != "cpu" and (fault := first_use.fault(backend, op, device)):
            _warn_once((op, backend), f"the {backend} back end is not used for {op}: {fault}")
            reasons.append(f"{backend} back end: {_FAULTY}")
        else:
            return backend, None
    return None, "; ".join(reasons) or f"there are no kernels for {kind} tensors"


def lacks_triton(op: str, device: torch.device) -> bool:
    """Whether the op has only Triton kernels, and the GPU is too old for them, as a T4 is."""
    if "cuda" in KERNELS[op] or device.type != "cuda" or not torch.cuda.is_available():
        return False
    return torch.cuda.get_device_capability(device) < (8, 0)


_announced: set[tuple[object, ...]] = set()


def _warn_once(cause: tuple[object, ...], message: str) -> None:
    if cause not in _announced:
        _announced.add(cause)
        warnings.warn(message, FallbackWarning, stacklevel=3)


def fall_back(op: str, plain: str, reason: str, device: torch.device, *sizes: int) -> str:
    """Give a call to `plain`, "stock" or "reference": with a warning, or under a name an error."""
    requested = context.requested()
    if op in _OPTIONAL or requested == "reference":
        return plain
    if requested != "auto":
        raise _RefusedError(
            f"the {requested!r} back end cannot run {op}: {reason}. To let another one serve the "
            "call, give 'auto' to use_backend or ITERQA_BACKEND"
        )
    if _FAULTY not in reason and not compat.in_onnx_export():  # a fault had its own warning
        # Once for each cause and layer width, though a reason may name each batch's length.
        cause = (op, plain, device.type, re.sub(r"\b\d+", "", reason), *sizes[:1])
        stock = "cuDNN" if device.type == "cuda" else f"torch's own {op.upper()}"
        other = stock if plain == "stock" else "the plain reference"
        _warn_once(cause, f"{op} falls back to {other} ({reason})")
    return plain


def _plain(op: str) -> str:
    """torch's recurrences lack `vmap` and forward mode."""
    has_stock = op == "dropout" or (op in _RECURRENCES and not compat.is_transformed())
    return "stock" if has_stock else "reference"


@compat.constant_when_compiled
def _resolve(
    in_block: str | None, op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> str:
    """The choice, but for the tensors. A compiled graph is guarded by these arguments."""
    requested = in_block or context.requested()
    if requested == "reference" or (requested in ("auto", "cuda") and lacks_triton(op, device)):
        return "reference"
    if requested == "cuda" and "cuda" not in KERNELS[op]:
        requested = "triton"  # the span ops have one GPU kernel, which serves both names
    if requested == "auto":
        backend, reason = preferred(op, device, dtype, *sizes)
    else:
        backend, reason = requested, refusal(requested, op, device, dtype, *sizes)
    return fall_back(op, _plain(op), reason, device, *sizes) if reason else str(backend)


def choose(
    op: str,
    device: torch.device,
    dtype: torch.dtype,
    *sizes: int,
    tensors: Iterable[Tensor | None] = (),
) -> str:
    """The name of a back end, or "reference", or for a recurrence or dropout "stock".

    `tensors` are the call's arguments. If a kernel could not read them, plain PyTorch does.
    """
    backend = _resolve(
        context.state.in_block, op, device, dtype, *[operator.index(n) for n in sizes]
    )
    if backend in DTYPES and not compat.is_traced() and (reason := gate.obstacle(tensors)):
        return fall_back(op, _plain(op), reason, device)
    return backend
