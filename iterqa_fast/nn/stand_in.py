"""What lets a layer of ours pass for its stock base class with torch's tools."""

from abc import ABCMeta
from collections.abc import Sequence
from typing import Any

from torch import fx, nn


class _StandInType(ABCMeta):
    """Makes a class that names the one it `stands_for` hash and compare equal to that one.

    Quantisers, profilers and Opacus look `type(module)` up in a dict, and skip what they do not
    find. `is` and `isinstance` still tell the two classes apart, and a further subclass equals
    only itself. The base is `ABCMeta` so that such a subclass may also derive from `ABC`.
    """

    _stands_for: type | None

    def __new__(cls, *args: Any, stands_for: type | None = None, **options: Any) -> Any:
        name, bases, namespace = args
        return super().__new__(
            cls, name, bases, {**namespace, "_stands_for": stands_for}, **options
        )

    def __eq__(cls, other: object) -> bool:
        return cls is other or (other is not None and cls._stands_for is other)

    def __hash__(cls) -> int:
        return type.__hash__(cls._stands_for or cls)

    # Those of ABCMeta keep their answers in sets of classes.
    __instancecheck__ = type.__instancecheck__
    __subclasscheck__ = type.__subclasscheck__


class StandIn(nn.Module, metaclass=_StandInType):
    """Goes before the stock layer among a class's bases.

    `accelerate` changes the class of a live module, so a stand-in has no `__init__` of its own.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if tracer := _tracer_of((*args, *kwargs.values())):
            # FX keeps a layer whole only if it is from torch.nn, and cannot see through this one.
            return tracer.create_proxy("call_module", tracer.path_of_module(self), args, kwargs)
        return super().__call__(*args, **kwargs)


def _tracer_of(values: Sequence[Any]) -> Any:
    """That of the first FX proxy among the values, or among a state's or a pack's parts."""
    for value in values:
        if isinstance(value, fx.Proxy):
            return value.tracer
        if isinstance(value, tuple | list) and (tracer := _tracer_of(value)):
            return tracer
    return None
