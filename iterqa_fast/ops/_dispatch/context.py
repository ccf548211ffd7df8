"""Which back end a thread has asked for, and which ones have run on it."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from ...errors import InputError

NAMES = ("auto", "cuda", "triton", "cpu", "reference")


class _State(threading.local):
    def __init__(self) -> None:
        self.in_block: str | None = None  # the name that `use_backend` has given
        self.records: list[dict[str, set[str]]] = []
        self.records_a_cell = False  # `scan` does, and can fuse only torch's operators


state = _State()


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
    previous, state.in_block = state.in_block, _checked(name, "the back end")
    try:
        yield
    finally:
        state.in_block = previous


def requested() -> str:
    """The name that `use_backend` or ITERQA_BACKEND gives, or else "auto"."""
    name = state.in_block or os.environ.get("ITERQA_BACKEND")
    return _checked(name, "ITERQA_BACKEND") if name else "auto"


@contextlib.contextmanager
def record_backends() -> Iterator[dict[str, set[str]]]:
    """Yield a dict that gathers, for each op that this thread calls, the back ends that ran."""
    state.records.append({})
    try:
        yield state.records[-1]
    finally:
        state.records.pop()


def record(op: str, backend: str) -> None:
    """Tell every open `record_backends` block that a back end has run, unless it is only traced."""
    if not torch.compiler.is_compiling():
        for used in state.records:
            used.setdefault(op, set()).add(backend)
