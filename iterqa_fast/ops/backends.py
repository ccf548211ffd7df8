"""Which back end serves a call."""

import contextlib
import functools
import importlib
import operator
import os
import threading
import warnings
from collections.abc import Iterator
from types import ModuleType

import torch

NAMES = ("auto", "cuda", "triton", "cpu", "reference")

KERNELS = {  # op -> the back ends that have it, the preferred one first
    "lstm": ("cuda", "triton", "cpu"),
    "attention": ("cuda", "triton", "cpu"),
    "match_lstm": ("cuda", "cpu"),
    "span_loss": ("triton", "cpu"),
    "best_spans": ("triton", "cpu"),
}
_DEVICE_TYPES = {"cuda": "cuda", "triton": "cuda", "cpu": "cpu"}
_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class FallbackWarning(UserWarning):
    """No fused kernel serves a call, so plain PyTorch does."""


class _State(threading.local):
    def __init__(self) -> None:
        self.requested: str | None = None
        self.records: list[dict[str, set[str]]] = []


_state = _State()
_announced: set[str] = set()


def _checked(name: str, source: str) -> str:
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}; got {name!r}")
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
    return importlib.import_module(f"iterqa_kernels.{backend}.{op}")


def refusal(
    backend: str, op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> str | None:
    """Why a back end cannot serve such a call, or None."""
    if backend not in KERNELS[op]:
        return "it has no kernel for this op"
    if dtype not in _DTYPES:
        return f"it takes float32, bfloat16 and float16, not {dtype}"
    try:
        module = kernel(backend, op)
    except ImportError as error:
        return f"it does not load: {error}"
    reason: str | None = module.refusal(device, dtype, *sizes)
    return reason


def announce(message: str) -> None:
    """Warn of a fallback, once for each message."""
    if message not in _announced:
        _announced.add(message)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _resolve(
    requested: str | None, op: str, device: torch.device, dtype: torch.dtype, *sizes: int
) -> str:
    requested = requested or _checked(os.environ.get("ITERQA_BACKEND") or "auto", "ITERQA_BACKEND")
    if requested == "reference":
        return requested
    if requested == "cuda" and "cuda" not in KERNELS[op]:
        requested = "triton"  # the span ops have one GPU kernel, which serves both names
    if requested != "auto":
        if reason := refusal(requested, op, device, dtype, *sizes):
            raise RuntimeError(f"the {requested!r} back end cannot run {op}: {reason}")
        return requested

    reasons = []
    for backend in KERNELS[op]:
        if _DEVICE_TYPES[backend] == device.type:
            reason = refusal(backend, op, device, dtype, *sizes)
            if reason is None:
                return backend
            reasons.append(f"{backend} back end: {reason}")
    why = "; ".join(reasons) or f"there are no kernels for {device.type} tensors"
    stock = "cuDNN" if device.type == "cuda" else "torch's own LSTM"
    announce(f"{op} falls back to {stock if op == 'lstm' else 'the plain reference'} ({why})")
    return "stock" if op == "lstm" else "reference"


# What torch.compiler.assume_constant_result sets; calling it would import the whole compiler.
_resolve._dynamo_marked_constant = True  # type: ignore[attr-defined]


def record(op: str, backend: str) -> None:
    """Tell every open `record_backends` block that a back end has run."""
    if not torch.compiler.is_compiling():
        for used in _state.records:
            used.setdefault(op, set()).add(backend)


def is_auto() -> bool:
    """Whether the choice of back end is left to the library."""
    return (_state.requested or os.environ.get("ITERQA_BACKEND") or "auto") == "auto"


def choose(op: str, device: torch.device, dtype: torch.dtype, *sizes: int) -> str:
    """The name of a back end, or "reference", or for the LSTM "stock"."""
    return _resolve(_state.requested, op, device, dtype, *[operator.index(n) for n in sizes])
