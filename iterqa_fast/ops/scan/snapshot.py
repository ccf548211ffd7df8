"""The Python objects that a cell can reach, as they were before its step.

One step can stand for all only if it leaves them alone. A counter, a mask kept from the first step,
a list of attention weights and a draw from `random` all show as a change here.
"""

import functools
import io
import operator
import pickle
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ATOMS = {bool, int, float, complex, str, bytes, type(None), torch.Size, torch.dtype, torch.device}
_CONTAINERS = (dict, list, tuple, set, deque)
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "iterqa_fast"}
_MOST_OBJECTS, _MOST_ITEMS = 10_000, 1_000  # the nearest ones, where a cell can reach a data set


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[Tensor] = []
        self._watched: dict[int, tuple[Any, list[Any]]] = {}
        pending = deque([*roots, random, np.random])
        while pending and len(self._watched) < _MOST_OBJECTS:
            x = pending.popleft()
            if type(x) in _ATOMS or id(x) in self._watched:
                continue
            if isinstance(x, Tensor):
                self.tensors.append(x)
            else:
                self._watched[id(x)] = x, (contents := _contents(x))
                pending += contents

    def changed(self, is_harmless: Callable[[Any, Any], bool]) -> str | None:
        """What holds something else now, if anything. `is_harmless(old, new)` may excuse it."""
        for x, before in self._watched.values():
            now = _contents(x)
            if len(now) == len(before) and all(map(operator.is_, before, now)):
                continue
            if len(now) != len(before) or not all(
                old is new or _is_equal(old, new) or is_harmless(old, new)
                for old, new in zip(before, now)
            ):
                return f"`{x.__name__}`" if hasattr(x, "__name__") else f"a {type(x).__name__}"
        return None


def _is_equal(old: Any, new: Any) -> bool:
    return type(old) in _ATOMS and type(new) is type(old) and old == new


def _is_library(x: Any) -> bool:
    module = x.__name__ if isinstance(x, types.ModuleType) else x.__module__
    return str(module).partition(".")[0] in _LIBRARIES


def _contents(x: Any) -> list[Any]:
    """What an object holds. Where that cannot be seen, something that is never the same twice."""
    if isinstance(x, _CONTAINERS):
        return [len(x), *islice(x.values() if isinstance(x, dict) else x, _MOST_ITEMS)]
    if isinstance(x, type):
        return [] if _is_library(x) else [*vars(x).values(), *x.__bases__]
    if isinstance(x, types.FunctionType):
        names = () if _is_library(x) else x.__code__.co_names
        own = x.__defaults__, x.__kwdefaults__, vars(x), *(x.__closure__ or ())
        used = [*map(x.__globals__.get, names)]
        modules = [m for m in used if isinstance(m, types.ModuleType) and not _is_library(m)]
        return [*own, *used, *[vars(m).get(name) for m in modules for name in names]]
    if isinstance(x, types.CellType):
        return [] if x == types.CellType() else [x.cell_contents]
    if isinstance(x, types.MethodType):
        return [x.__self__, x.__func__]
    if isinstance(x, functools.partial):
        return [x.func, x.args, x.keywords]
    if isinstance(x, torch.jit.ScriptModule):
        graph = getattr(x, "inlined_graph", None)
        is_pure = graph is not None and not graph.findAllNodes("prim::SetAttr")
        return [*x.parameters(), *x.buffers()] if is_pure else [object()]
    if x is random or type(x) is random.Random:
        return [hash(x.getstate())]
    if x is np.random:
        return [pickle.dumps(np.random.get_state(legacy=False))]
    if isinstance(x, np.random.RandomState | np.random.Generator):
        return [pickle.dumps(x)]
    if isinstance(x, np.ndarray | np.generic):
        return [x.flat[:_MOST_ITEMS].tobytes()]
    if isinstance(x, io.IOBase | types.ModuleType):
        return []
    if isinstance(x, Iterator):
        return [object()]
    slots = [getattr(x, name, None) for name in getattr(type(x), "__slots__", ())]
    return [type(x), *getattr(x, "__dict__", {}).values(), *slots]
