"""Launches csrc/cpu/lstm.cpp."""

from ..calls import LstmCall
from .library import refusal, run, scratch_rows

__all__ = ["backward", "forward", "refusal"]


def forward(call: LstmCall) -> None:
    run("lstm_forward", call)


def backward(call: LstmCall) -> None:
    dz, previous_h = (scratch_rows(x, x.shape[1]) for x in call.saved)
    run("lstm_backward", call, (dz, previous_h))
