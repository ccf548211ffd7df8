"""Lets a user's function run, and puts back what it changed."""

import contextlib
import random
from collections import deque
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Keep the modules' weights, gradients, buffers and attributes, and the global random states.

    Lists, dicts, sets, deques and tensors get their contents back; other objects only their place.
    A lazy module keeps what its first batch makes of it, since that changes its class.
    """
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        pending: list[Any] = []
        for module in model.modules():
            own = [*nn.Module.parameters(module, False), *module.buffers(False)]
            if not any(map(nn.parameter.is_lazy, own)):
                pending.append(vars(module))
        seen = set()
        while pending:
            if id(value := pending.pop()) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Tensor):
                stack.enter_context(_kept(value))
            elif isinstance(value, dict | list | set | deque | tuple):
                contents = dict(value) if isinstance(value, dict) else list(value)
                stack.callback(_refill, value, contents)
                pending += contents.values() if isinstance(contents, dict) else contents
        yield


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
