"""Launches csrc/cpu/match_lstm.cpp."""

from ..contract import MatchLstmCall
from .library import refusal, run, scratch_like

__all__ = ["backward", "forward", "refusal"]


def forward(call: MatchLstmCall) -> None:
    run("match_lstm_forward", call)


def backward(call: MatchLstmCall) -> None:
    saved = call.saved
    dz, previous_h, dv = (scratch_like(x, 2) for x in (saved.gates, saved.cells, saved.v))
    run("match_lstm_backward", call, (dz, previous_h, dv))
