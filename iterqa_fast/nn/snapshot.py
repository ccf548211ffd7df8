"""Lets a user's function run, and puts back what it changed."""

import contextlib
import random
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor, nn


@contextlib.contextmanager
def preserved(model: nn.Module) -> Iterator[None]:
    """Keep the model's weights, gradients, buffers and mode, and the global random states."""
    tensors = [*nn.Module.parameters(model), *model.buffers()]
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng(gpus))
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            for name, buffer in module._buffers.items():  # `self.count = self.count + 1` rebinds
                stack.callback(module._buffers.__setitem__, name, buffer)
        for tensor in tensors:
            if not nn.parameter.is_lazy(tensor):
                stack.enter_context(_kept(tensor))
        yield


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
