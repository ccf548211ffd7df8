"""Launches csrc/cpu/dropout.cpp."""

from ..calls import DropoutCall
from .library import refusal, run

__all__ = ["forward", "refusal"]


def forward(call: DropoutCall) -> None:
    run("dropout_forward", call)
