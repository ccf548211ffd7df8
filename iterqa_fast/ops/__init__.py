"""The fused ops as functions. Masks are True, or non-zero, where a token is real."""

from . import newton_schulz as _newton_schulz  # noqa: F401 - it enters its probe for the doctor
from ._dispatch.backends import FallbackWarning
from ._dispatch.context import record_backends
from .attention import attend, attention, attention_weights, coattention
from .dropout import dropout
from .match_lstm import match_lstm
from .recurrence import gru, lstm
from .scan.op import scan
from .spans import best_spans, span_loss

__all__ = [
    "FallbackWarning",
    "attend",
    "attention",
    "attention_weights",
    "best_spans",
    "coattention",
    "dropout",
    "gru",
    "lstm",
    "match_lstm",
    "record_backends",
    "scan",
    "span_loss",
]
