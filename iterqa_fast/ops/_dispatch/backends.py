"""Which back end serves a call."""

import contextlib
import functools
import importlib
import operator
import os
import re
import threading
import warnings
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from iterqa_kernels import cpu, cuda, triton

from ...errors import InputError
from . import compat, first_use, gate

NAMES = ("auto", "cuda", "triton", "cpu", "reference")

KERNELS = {  # op -> the back ends that have it, the preferred one first
    "lstm": ("cuda", "triton", "cpu"),
    "gru": ("cuda", "triton", "cpu"),
    "int8_recurrence": ("cpu",),
    "attention": ("cuda", "triton", "cpu"),
    "match_lstm": ("cuda", "cpu"),
    "span_loss": ("triton", "cpu"),
    "best_spans": ("triton", "cpu"),
    "embed": ("triton",),
    "dropout": ("cpu",),
}
_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu"}
_DTYPES = {"cuda": cuda.DTYPES, "triton": triton.DTYPES, "cpu": cpu.DTYPES}
_FAULTY = "it failed its check at first use"
_RECURRENCES = ("lstm", "gru")  # one module serves both, and torch has kernels of its own for them
_OPTIONAL = ("embed", "dropout")  # plain PyTorch serves these in silence wherever no kernel does
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)  # what a back end cannot read is widened


class FallbackWarning(UserWarning):
    """No fused kernel serves a call, so plain PyTorch does."""


class _RefusedError(RuntimeError, InputError):
    """The back end that the user named cannot serve a call."""


class _State(threading.local):
    def __init__(self) -> None:
        self.requested: str | None = None
        self.records: list[dict[str, set[str]]] = []


_state = _State()
_announced: set[tuple[object, ...]] = set()


def _checked(name: str, source: str) -> str:
    if name not in NAMES:
        raise InputError(f"{source} must be one of {', '.join(NAMES)}; got {name!r}")
    return name


@contextlib.contextmanager
def use_backend(name: str) -> Iterator[None]:
    """Run this thread's ops on one back end: "auto", "cuda", "triton", "cpu" or "reference".

    A named back end runs or raises with the reason. Outside any such block, the environment
    variable ITERQA_BACKEND decides, and then "auto". Backward uses the back end of its forward.
    """
    previous, _state.requested = _state.requested, _checked(name, "the back end")
    try:
        yield
    finally:
        _state.requested = previous


@contextlib.contextmanager
def record_backends() -> Iterator[dict[str, set[str]]]:
    """Yield a dict that gathers, for each op that this thread calls, the back ends that ran."""
    _state.records.append({})
    try:
        yield _state.records[-1]
    finally:
        _state.records.pop()


@functools.cache
def kernel(backend: str, op: str) -> ModuleType:
    module = "recurrence" if op in _RECURRENCES else op
    return importlib.import_module(f"iterqa_kernels.{backend}.{module}")


def dtypes(backend: str) -> tuple[torch.dtype, ...]:
    """The dtypes that a back end's kernels read."""
    return _DTYPES[backend]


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


def _warn_once(cause: tuple[object, ...], message: str) -> None:
    if cause not in _announced:
        _announced.add(cause)
        warnings.warn(message, FallbackWarning, stacklevel=3)


def _announce(op: str, plain: str, reason: str, device: torch.device, *sizes: int) -> None:
    """Warn once for each cause and layer width, though a reason may name each batch's length."""
    if _FAULTY in reason:  # that had a warning of its own
        return
    cause = (op, plain, device.type, re.sub(r"\b\d+", "", reason), *sizes[:1])
    stock = "cuDNN" if device.type == "cuda" else f"torch's own {op.upper()}"
    other = stock if plain == "stock" else "the plain reference"
    _warn_once(cause, f"{op} falls back to {other} ({reason})")


def _requested(in_block: str | None) -> str:
    return in_block or _checked(os.environ.get("ITERQA_BACKEND") or "auto", "ITERQA_BACKEND")


def _refused(backend: str, op: str, reason: str) -> _RefusedError:
    return _RefusedError(
        f"the {backend!r} back end cannot run {op}: {reason}. To let another one serve the call, "
        "give 'auto' to use_backend or ITERQA_BACKEND"
    )


def fall_back(op: str, plain: str, reason: str, device: torch.device) -> None:
    """For a call that goes to "stock" or "reference": warn under "auto", or raise under a name."""
    requested = _requested(_state.requested)
    if requested == "auto":
        _announce(op, plain, reason, device)
    elif requested != "reference":
        raise _refused(requested, op, reason)


def _plain(op: str) -> str:
    """torch's recurrences lack `vmap` and forward mode, and their packs defeat every transform."""
    has_stock = op == "dropout" or (op in _RECURRENCES and not compat.is_transformed())
    return "stock" if has_stock else "reference"


@compat.constant_when_compiled
def _resolve(
    in_block: str | None, op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> str:
    requested = _requested(in_block)
    if requested == "reference" or (requested in ("auto", "cuda") and lacks_triton(op, device)):
        return "reference"
    if requested == "cuda" and "cuda" not in KERNELS[op]:
        requested = "triton"  # the span ops have one GPU kernel, which serves both names
    if requested != "auto":
        reason = refusal(requested, op, device, dtype, *sizes)
        if reason and op not in _OPTIONAL:
            raise _refused(requested, op, reason)
        return _plain(op) if reason else requested

    backend, reason = preferred(op, device, dtype, *sizes)
    if reason and op not in _OPTIONAL:
        _announce(op, _plain(op), reason, device, *sizes)
    return backend or _plain(op)


def record(op: str, backend: str) -> None:
    """Tell every open `record_backends` block that a back end has run."""
    if not torch.compiler.is_compiling():
        record_kernel(op, backend)


def record_kernel(op: str, backend: str) -> None:
    """The same from where a kernel really runs, which no compiler traces."""
    for used in _state.records:
        used.setdefault(op, set()).add(backend)


def requested() -> str:
    """The name that `use_backend` or ITERQA_BACKEND gives, or else "auto"."""
    return _requested(_state.requested)


def is_auto() -> bool:
    """Whether the choice of back end is left to the library."""
    return _requested(_state.requested) == "auto"


def settings() -> tuple[Any, ...]:
    """All that the choice of a kernel depends on, besides the call."""
    variables = compat.raw_variable(b"ITERQA_BACKEND"), compat.raw_variable(b"ITERQA_CPU_ISA")
    if not compat.is_any_autocast_enabled():
        return _state.requested, variables
    kinds = [kind for kind in ("cpu", "cuda") if torch.is_autocast_enabled(kind)]
    return _state.requested, variables, *[(kind, torch.get_autocast_dtype(kind)) for kind in kinds]


def candidate(op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> str | None:
    """The back end that `choose` would take. None, in silence, if that is plain PyTorch."""
    requested = _requested(_state.requested)
    if requested == "auto":
        return preferred(op, device, dtype, *sizes)[0]
    return None if refusal(requested, op, device, dtype, *sizes) else requested


def is_settled(backend: str, op: str, device: torch.device) -> bool:
    """False while a graph capture has put a back end's check off."""
    return backend == "cpu" or not is_auto() or first_use.is_checked(backend, op, device)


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
    backend = _resolve(_state.requested, op, device, dtype, *[operator.index(n) for n in sizes])
    if backend in _DTYPES and not compat.is_traced() and (reason := gate.obstacle(tensors)):
        if op not in _OPTIONAL:
            fall_back(op, _plain(op), reason, device)
        return _plain(op)
    return backend
