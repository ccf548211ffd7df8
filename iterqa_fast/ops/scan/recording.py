"""Watches a cell take its first step, and lists what it computes from its inputs and its state.

The step is a real one, which the recorder never interrupts. So if it cannot stand for the others,
the loop goes on from its result, and the cell has been called exactly as a plain loop calls it.
"""

import contextlib
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...reference.scan import Step as Function
from ...reference.scan import Tensors
from .._dispatch import compat, context
from .graph import Step, UnfusableError
from .recorder import Recorder
from .snapshot import Snapshot
from .substitutes import SUBSTITUTES

_UNSEEN = {  # by a dispatch mode: they reach a tensor's memory or its place in autograd
    *("tolist", "numpy", "__array__", "__dlpack__", "__repr__", "__format__", "apply_", "map_"),
    *("data_ptr", "storage", "untyped_storage", "data", "__deepcopy__", "__reduce_ex__"),
    *("register_hook", "retain_grad", "requires_grad", "requires_grad_", "detach_"),
    *("grad", "grad_fn", "backward"),
}

# Entering a mode sets a flag for the whole process, which two threads would leave set.
_recording = threading.RLock()


def record(
    step: Function, reachable: Sequence[Any], inputs: Tensors, state: Tensors
) -> tuple[Tensors, Step | UnfusableError]:
    """Takes a step. Returns the next state, and the recording or the reason why there is none."""
    snapshot = Snapshot(reachable)
    recorder = Recorder(inputs, state, snapshot.tensors)
    with _recording, _every_operator_shown(), _Watcher(recorder), recorder:
        after = step(inputs, state)
    try:
        if recorder.refusal:
            raise recorder.refusal
        if changed := snapshot.changed(recorder.is_recomputed):
            raise UnfusableError(f"changes {changed} at each step, or may do so")
        return after, recorder.finish(after)
    except UnfusableError as refusal:
        return after, refusal


@contextlib.contextmanager
def _every_operator_shown() -> Iterator[None]:
    """Autocast would use cached weights, TorchScript fuse operators, and our dropout its kernel."""
    caches, is_nested = torch.is_autocast_cache_enabled(), context.state.records_a_cell
    torch.set_autocast_cache_enabled(False)
    context.state.records_a_cell = True
    try:
        with torch.jit.optimized_execution(False):
            yield
    finally:
        torch.set_autocast_cache_enabled(caches)
        context.state.records_a_cell = is_nested


class _Watcher(TorchFunctionMode):
    """Sees the calls that reach no operator."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder

    @compat.not_compiled_alone
    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        recorder, name = self._recorder, getattr(function, "__name__", "")
        if recorder.refusal and name in ("item", "batch_norm"):  # a sum or a counter came first
            recorder.refusal = UnfusableError(f"calls {name}")
        if recorder.is_busy or recorder.refusal:
            return function(*args, **kwargs or {})
        is_read = name == "__get__"
        if is_read or name == "__set__":
            name = getattr(function.__self__, "__name__", "")
        if is_read and name == "data":
            function = Tensor.detach
        elif is_read and name == "requires_grad" and recorder.is_fixed(args[0]):
            pass  # the answer holds for every step. A checkpoint asks, but only when it recomputes
        elif name in _UNSEEN:
            recorder.refusal = UnfusableError(f"uses a tensor's {name}")
        recorder.is_in_python_call = True
        try:
            return SUBSTITUTES.get(function, function)(*args, **kwargs or {})
        finally:
            recorder.is_in_python_call = False
