"""Launches the span search in csrc/cpu/spans.cpp."""

from ..contract import BestSpansCall
from .library import refusal, run

__all__ = ["forward", "refusal"]


def forward(call: BestSpansCall) -> None:
    run("best_spans_forward", call)
