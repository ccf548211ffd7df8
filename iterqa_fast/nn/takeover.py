"""Takes over the `F.dropout` calls that a module makes, and its packing of sequences.

The module gets a subclass of its own class, whose calls run under a torch-function mode. Hooks
would not do: TorchScript refuses them, and after a Ctrl-C they would leave the mode on.

Activation checkpointing runs a piece of the forward pass again, later, and needs the same steps.
If the piece is a module's call, that module puts the mode back. If it is a method or a function,
nothing does. So a call is taken over only when no checkpoint stands between it and the call of
the module that makes it; any other is torch's in both passes. Only the Python stack shows that:
inside a reentrant checkpoint, an inner one changes none of autograd's state.
"""

import copyreg
import functools
import sys
from abc import ABCMeta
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

_ORIGINAL = "_class_before_accelerate"
_PACKING: dict[Any, Callable[..., Any]] = {
    torch.Tensor.index_select: packing.permuted,
    compat.pack_padded_sequence: packing.packed,
}


class _DropoutMode(TorchFunctionMode):
    @compat.not_compiled_alone
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if torch.compiler.is_compiling():  # a compiled child of an eager parent
            return func(*args, **(kwargs or {}))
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


def unwatched(call: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Steps out of the mode, which must be on."""
    with compat.without_innermost_function_mode():
        return call(*args, **kwargs)


def _is_the_modules_own() -> bool:
    """Whether the stack leads to `_watched` through one module's call and no checkpoint."""
    frame: FrameType | None = sys._getframe()
    modules = 0
    while (
        frame and modules < 2 and frame.f_globals.get("__name__") not in compat.CHECKPOINT_MODULES
    ):
        if frame.f_code is _watched.__code__:
            return True
        modules += frame.f_code is compat.MODULE_CALL
        frame = frame.f_back
    return False


def _gains(module: nn.Module) -> bool:
    """Whether the mode is worth its cost: in eager training, on a CPU."""
    if not module.training or compat.is_traced():
        return False
    weight = next(nn.Module.parameters(module), None)  # a model may override the method
    return weight is None or weight.is_cpu


class _Watching(nn.Module):
    """Goes before a module's own class among the bases of `watching`'s."""

    def __init_subclass__(cls) -> None:
        """The owner's hook has seen its class once, and with that class's own keywords."""

    # Every class shares this code, and would share the compiler's small cache for it.
    @functools.partial(compat.not_compiled_alone, nor_its_callees=False)
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = super().__call__
        if torch.compiler.is_compiling() or compat.frame_compiler():
            return call(*args, **kwargs)
        if _gains(self):
            return _watched(call, args, kwargs)
        return unwatched(call, args, kwargs) if is_watching() else call(*args, **kwargs)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """Pickle cannot find the subclass by its name, which is the original's."""
        reduced: Any = super().__reduce_ex__(max(protocol, 2))
        build, arguments, *rest = reduced
        if build is copyreg.__newobj__:  # type: ignore[attr-defined]
            build, arguments = new_watching, (class_before(self), *arguments[1:])
        return build, arguments, *rest


@functools.cache
def watching(original: type[nn.Module]) -> Any:
    """The subclass that takes over the `F.dropout` calls of a module of this class.

    Unlike a `StandIn`, it does not equal its original: the compiler would then take the owner's
    `super().forward` for the same method again.
    """
    namespace = {key: getattr(original, key) for key in ("__module__", "__qualname__", "__doc__")}
    parts = (original.__name__, (_Watching, original), namespace | {_ORIGINAL: original})
    # Not the owner's metaclass's constructor, which may keep a registry.
    return (ABCMeta if isinstance(original, ABCMeta) else type).__new__(type(original), *parts)


def new_watching(original: Any, *arguments: Any) -> Any:
    """Pickles name this function."""
    return original.__new__(watching(original), *arguments)


def class_before(module: nn.Module) -> Any:
    """The class that `watching` replaced, or None."""
    return getattr(type(module), _ORIGINAL, None)


def needs_watching(module: nn.Module) -> bool:
    """Whether the module has a forward pass of its owner's that is not yet watched.

    torch's encoder counts too, so that it leaves the mode when it is frozen. Any mode turns off its
    fast path, which gives other values at padding.
    """
    if isinstance(module, torch.jit.ScriptModule | fx.GraphModule) or class_before(module):
        return False
    if isinstance(module, nn.TransformerEncoder):
        return True
    home = getattr(type(module).forward, "__module__", None) or ""
    return home.partition(".")[0] not in ("torch", "iterqa_fast")
