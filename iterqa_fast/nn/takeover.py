"""Takes over the `F.dropout` calls that a module makes, and its packing of sequences.

The module gets a subclass of its own class, whose calls run under a torch-function mode. Hooks
would not do: TorchScript refuses them, and after a Ctrl-C they would leave the mode on.

Activation checkpointing runs a piece of the forward pass again, later, and needs the same masks.
If the piece is a module's call, that module puts the mode back. If it is a method or a function,
nothing does. So a dropout is taken over only when no checkpoint stands between it and the call of
the module that makes it; any other is torch's in both passes. Only the Python stack shows that:
inside a reentrant checkpoint, an inner one changes none of autograd's state.
"""

import copyreg
import functools
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import fx, nn
from torch.overrides import TorchFunctionMode

from ..ops._dispatch import compat
from ..ops.dropout import drop
from . import packing
from .postponed import Postponed

# Reentrant checkpoints, other libraries' too, are autograd functions.
_MAY_RECOMPUTE = ("torch.utils.checkpoint", "torch.autograd.function")
_ORIGINAL = "_class_before_accelerate"
_PACKING: dict[Any, Callable[..., Any]] = {
    torch.Tensor.index_select: packing.permuted,
    compat.pack_padded_sequence: packing.packed,
}


class _DropoutMode(TorchFunctionMode):
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func is nn.functional.dropout and kwargs["training"] and _is_the_modules_own():
            return drop(args[0], kwargs["p"], kwargs["inplace"])
        if Postponed in types:  # before any other mode sees it
            return Postponed.__torch_function__(func, types, args, kwargs)
        if (quicker := _PACKING.get(func)) and len(args) == 3 and not kwargs:
            may_replace = not compat.is_watched() and _is_the_modules_own()
            if may_replace and (result := quicker(*args)) is not None:
                return result
        return func(*args, **(kwargs or {}))


def is_watching() -> bool:
    """Whether the mode is on. It taxes every torch call, so our layers step out of it."""
    return type(compat.innermost_function_mode()) is _DropoutMode


def _watched(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if is_watching():
        return call(*args, **kwargs)
    with _DropoutMode():
        return call(*args, **kwargs)


def _is_the_modules_own() -> bool:
    """Whether the stack leads to `_watched` through one module's call and no checkpoint."""
    if torch.compiler.is_compiling():
        return False
    frame: FrameType | None = sys._getframe()
    modules = 0
    while frame and modules < 2 and frame.f_globals.get("__name__") not in _MAY_RECOMPUTE:
        if frame.f_code is _watched.__code__:
            return True
        modules += frame.f_code is compat.MODULE_CALL
        frame = frame.f_back
    return False


def _gains(module: nn.Module) -> bool:
    """Whether the mode is worth its cost: in eager training, on a CPU."""
    if not module.training or compat.is_traced():
        return False
    weight = next(module.parameters(), None)
    return weight is None or weight.is_cpu


@functools.cache
def watching(original: type[nn.Module]) -> type[nn.Module]:
    """The subclass that takes over the `F.dropout` calls of a module of this class."""

    def call(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if _gains(self):
            return _watched(functools.partial(original.__call__, self), args, kwargs)
        return original.__call__(self, *args, **kwargs)

    def reduce(self: nn.Module, protocol: int) -> Any:
        """Pickle cannot find the subclass by its name, which is the original's."""
        reduced: Any = original.__reduce_ex__(self, max(protocol, 2))
        build, arguments, *rest = reduced
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            build, arguments = new_watching, (original, *arguments[1:])
        return build, arguments, *rest

    namespace = {"__call__": call, "__reduce_ex__": reduce, _ORIGINAL: original}
    namespace |= {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    metaclass: Any = type(original)
    return metaclass(original.__name__, (original,), namespace)


def new_watching(original: Any, *arguments: Any) -> Any:
    """Pickles name this function."""
    return original.__new__(watching(original), *arguments)


def class_before(module: nn.Module) -> Any:
    """The class that `watching` replaced, or None."""
    return getattr(type(module), _ORIGINAL, None)


def may_call_dropout(module: nn.Module) -> bool:
    """Whether the module has a forward pass of its owner's that is not yet watched."""
    if isinstance(module, torch.jit.ScriptModule | fx.GraphModule) or class_before(module):
        return False
    home = getattr(type(module).forward, "__module__", None) or ""
    return home.partition(".")[0] not in ("torch", "iterqa_fast")
