"""Launches the span loss in csrc/cpu/spans.cpp."""

from ..contract import SpanLossCall
from .library import refusal, run

__all__ = ["backward", "forward", "refusal"]


def forward(call: SpanLossCall) -> None:
    run("span_loss_forward", call)


def backward(call: SpanLossCall) -> None:
    run("span_loss_backward", call)
