"""Lets modules that an earlier release pickled whole find their classes, which have since moved."""

import sys
from types import ModuleType
from typing import Any

from .nn import rnn
from .nn.accelerate import report, trial


def _new_of_its_own_class(kind: Any, *arguments: Any) -> Any:
    """After `accelerate(dropout=True)`, release 0.1 gave a user's module a subclass."""
    return kind.__new__(kind, *arguments)


_MOVED: dict[str, dict[str, Any]] = {  # a former module of `nn` -> what pickles name in it
    "lstm": {"LSTM": rnn.LSTM, "BiLSTM": rnn.BiLSTM},
    "bilstm": {"BiLSTM": rnn.BiLSTM},
    "gru": {"GRU": rnn.GRU, "BiGRU": rnn.BiGRU},
    "takeover": {"new_watching": _new_of_its_own_class},
    "swap": {"Report": report.Report},  # a model may keep its report as an attribute
    "report": {"Report": report.Report},
    "trial": {"Trial": trial.Trial},
}


def register_former_modules() -> None:
    for name, members in _MOVED.items():
        module = ModuleType(f"{__package__}.nn.{name}")
        vars(module).update(members)
        sys.modules[module.__name__] = module
