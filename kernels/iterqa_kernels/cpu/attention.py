"""Launches csrc/cpu/attention.cpp."""

from ..contract import AttentionCall
from .library import refusal, run

__all__ = ["backward", "forward", "refusal"]


def forward(call: AttentionCall) -> None:
    run("attention_forward", call)


def backward(call: AttentionCall) -> None:
    run("attention_backward", call)
