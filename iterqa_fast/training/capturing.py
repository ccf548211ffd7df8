"""Finds out whether a CUDA graph can stand in for a user's model.

A capture that fails half way can leave torch's state in disorder, and one that succeeds freezes
whatever Python decided, without an error. So both are looked for before a capture is tried.
"""

import copy
import pickle
import random
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn


def graph_obstacle(model: nn.Module, inputs: Sequence[Tensor]) -> str | None:
    """Why a graph cannot replay the model's two passes, or None. Its state dict stays as it is."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]

    def passes() -> None:
        torch.autograd.grad(torch.stack(model(*inputs)).sum(), parameters, allow_unused=True)

    state = copy.deepcopy(model.state_dict())
    try:
        passes()  # A first call may wait for the device, and any error here is the model's own.
        before = _host_state(model)
        if _waits_for_the_device(passes):
            return "it waits for the GPU, as .item(), .cpu() and packing do"
        if _host_state(model) != before:
            return "a graph would freeze its counters or its random numbers on the host"
        return _capture_failure(passes)
    finally:
        model.load_state_dict(state)


def _host_state(model: nn.Module) -> list[Any]:
    """The generators of the host, and the numbers among the modules' attributes."""
    numbers = [x for m in model.modules() for x in vars(m).values() if isinstance(x, int | float)]
    generators = (random.getstate(), np.random.get_state(), torch.get_rng_state().numpy())
    return [numbers, pickle.dumps(generators)]


def _waits_for_the_device(passes: Callable[[], None]) -> bool:
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
        torch.cuda.set_sync_debug_mode("error")
        try:
            passes()
        except RuntimeError as error:
            if "synchronizing" not in str(error):
                raise
            return True
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return False


def _capture_failure(passes: Callable[[], None]) -> str | None:
    generator = torch.cuda.default_generators[torch.cuda.current_device()]
    spare_state, stream = generator.clone_state(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    try:
        # After a failure, `graph` restores neither the stream nor the generator.
        with torch.cuda.stream(stream):
            passes()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                passes()
    except RuntimeError as error:
        generator.graphsafe_set_state(spare_state)
        first_line = str(error).partition("\n")[0]
        return f"its capture failed ({first_line})"
    finally:
        torch.cuda.current_stream().wait_stream(stream)
    return None
