"""Launches csrc/cpu/int8_recurrence.cpp."""

from ..contract import Int8RecurrenceCall
from .library import refusal, run

__all__ = ["forward", "refusal"]


def forward(call: Int8RecurrenceCall) -> None:
    run("int8_recurrence_forward", call)
