"""Launches csrc/cpu/recurrence.cpp."""

from ..contract import RecurrenceCall
from .library import has_fast_bfloat16, refusal, run, scratch_like

__all__ = ["backward", "forward", "refusal"]

EMULATE_BFLOAT16 = False
"""Round the products even where that is slower, to give the results of processors that do."""


def _as_it_runs(call: RecurrenceCall) -> RecurrenceCall:
    if call.spec.bfloat16 and not (EMULATE_BFLOAT16 or has_fast_bfloat16()):
        return call._replace(spec=call.spec._replace(bfloat16=False))
    return call


def forward(call: RecurrenceCall) -> None:
    run("recurrence_forward", _as_it_runs(call))


def backward(call: RecurrenceCall) -> None:
    dz, previous_h = (scratch_like(x, call.inputs.directions) for x in call.saved[:2])
    run("recurrence_backward", _as_it_runs(call), (dz, previous_h))
