"""The processes that train together under torchrun, and the device of each."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from iterqa_fast.answering.device import pick_device

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's place among `count`. Alone, every method is free."""

    device: torch.device
    rank: int = 0
    count: int = 1
    host_group: Any = None  # gloo, so that small messages never wait for a GPU

    @property
    def writes(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's `value`, in rank order, on every rank."""
        values = [value] * self.count
        if self.count > 1:
            dist.all_gather_object(values, value, group=self.host_group)
        return values

    def share_buffers(self, model: nn.Module) -> None:
        """Gives every rank the first one's stored buffers, such as a batch norm's statistics."""
        if self.count > 1:
            stored = model.state_dict()
            buffers = {name: x.cpu() for name, x in model.named_buffers() if name in stored}
            for name, buffer in self.gather(buffers if self.writes else {})[0].items():
                stored[name].copy_(buffer)


class SharedGradients:
    """The ranks' loss and gradients in one flat tensor, which one all-reduce averages.

    DistributedDataParallel communicates inside backward. Here `collect` is silent, so each rank
    can warm up and capture a CUDA graph whenever it meets a new shape.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        """Also gives every rank the first one's weights."""
        sizes = [parameter.numel() for parameter in parameters]
        self._flat = parameters[0].new_zeros(sum(sizes) + 1)
        *parts, loss = self._flat.split([*sizes, 1])
        self.loss = loss.view(())
        self.gradients = [part.view_as(parameter) for part, parameter in zip(parts, parameters)]
        for parameter in parameters:
            dist.broadcast(parameter.detach(), 0)

    def collect(self, loss: Tensor, gradients: Sequence[Tensor]) -> None:
        torch.cat([tensor.flatten() for tensor in (*gradients, loss)], out=self._flat)

    def average(self, share: float) -> None:
        """`share` is this rank's part of the step's examples. Every rank must call."""
        dist.all_reduce(self._flat.mul_(share))


@contextmanager
def join_ranks(device_name: str | None) -> Iterator[Ranks]:
    """Joins the process group that torchrun describes in the environment, if it does."""
    device = pick_device(device_name)
    count = int(os.environ.get("WORLD_SIZE", "1")) if "LOCAL_RANK" in os.environ else 1
    if device.type == "cuda":
        if count > 1:
            device = pick_device(f"cuda:{os.environ['LOCAL_RANK']}")
        torch.cuda.set_device(device)
    if count == 1:
        yield Ranks(device)
        return
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    try:
        yield Ranks(device, dist.get_rank(), count, dist.new_group(backend="gloo"))
    finally:
        dist.destroy_process_group()
