"""Lets a user's function run, and puts back what it changed."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from ...ops._dispatch import gate


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Keep the modules' weights, gradients, buffers and attributes, and the global random states.

    Lists, dicts, sets, deques and tensors get their contents back; other objects only their place.
    What a lazy module, DDP or FSDP sets up on a first batch stays, since part of it lies elsewhere.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        seen: set[int] = set()
        pending = [state for module in model.modules() for state in _enter(module, stack, seen)]
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor) and _is_plain(value):
                stack.enter_context(_kept(value))
            elif isinstance(value, dict | list | set | deque | tuple):
                contents = dict(value) if isinstance(value, dict) else list(value)
                stack.callback(_refill, value, contents)
                pending += contents.values() if isinstance(contents, dict) else contents
        yield


def _enter(module: Any, stack: contextlib.ExitStack, seen: set[int]) -> list[Any]:
    """Keep a module's mode and tensors, even a scripted one's. Returns what else to keep."""
    kinds = {kind.__name__ for kind in type(module).__mro__}
    if "FSDPModule" in kinds:
        module.reshard()
        stack.callback(module.reshard)
    buffers = dict(module.named_buffers(recurse=False))
    for name, value in [("training", getattr(module, "training", False)), *buffers.items()]:
        stack.callback(setattr, module, name, value)
    own = [*nn.Module.parameters(module, False), *buffers.values()]
    for tensor in own:
        if not (is_lazy(tensor) or id(tensor) in seen):
            seen.add(id(tensor))
            stack.enter_context(_kept(tensor))
    if not all(map(_is_plain, own)):  # FSDP swaps the parameters, and adds hooks
        seen.update(id(vars(module).get(name)) for name in vars(nn.Module()))
    is_wrapper = kinds & {"DistributedDataParallel", "FullyShardedDataParallel"}
    return [] if is_wrapper or any(map(is_lazy, own)) else [vars(module)]


def _is_plain(tensor: Tensor) -> bool:
    """An attribute may hold what a transform left behind, or a view of freed memory."""
    with contextlib.suppress(RuntimeError):
        return not (gate.obstacle([tensor]) or tensor.is_nested)
    return False


def _refill(container: Any, contents: Any) -> None:
    """Only if need be, since some containers cannot be changed."""

    def identities(values: Any) -> list[int]:
        return [*map(id, [*values, *values.values()] if isinstance(values, dict) else values)]

    if identities(container) != identities(contents):
        container.clear()
        (container.extend if isinstance(container, list | deque) else container.update)(contents)


@contextlib.contextmanager
def _kept(tensor: Tensor) -> Iterator[None]:
    memory, values = tensor.data, tensor.detach().clone()
    grad = tensor.grad if tensor.is_leaf else None
    tensor.grad = None
    try:
        yield
    finally:
        tensor.data = memory
        if memory.layout != torch.strided or not torch.equal(memory, values):
            memory.copy_(values)  # only if need be: an expanded buffer cannot be written to
        tensor.grad = grad
