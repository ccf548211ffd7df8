"""Attention: one launch each way, and no scratch. See csrc/cuda/attention.cuh."""

import torch

from ..contract import AttentionCall
from . import runtime


def refusal(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    return runtime.active.refusal("attention", device, width)


def forward(call: AttentionCall) -> None:
    runtime.active.run(call.inputs.p.device, "attention_forward", call)


def backward(call: AttentionCall) -> None:
    runtime.active.run(call.inputs.p.device, "attention_backward", call)
