"""Every value that decides what a run learns, and the learning-rate schedules."""

import dataclasses
import os
import tomllib
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from iterqa_fast.data import piece_table
from iterqa_fast.data.files import FilePath
from iterqa_fast.errors import InputError

SCHEDULES = ("constant", "stepwise", "linear")
OPTIMIZERS = ("adam", "muon")
PRECISIONS = ("float32", "tf32", "bfloat16", "float16")

# No longer question can be answered.
WHOLE_QUESTIONS = 1000

PIECE_SETTINGS = ("word_pieces", "piece_dimensions")

# Model options that have a flag, and so may stand beside the settings in a config file.
_COMMON_OPTIONS = ("hidden_size", "dropout", "rounds")

# Past these, merely building the model would fill the memory or take minutes.
_WIDTHS = ("hidden_size", "characters", "word_width")
_OPTION_LIMITS = dict.fromkeys(_WIDTHS, 4096) | {"rounds": 100, "tuned_words": 10**6}
_LARGEST_NUMBER = 2**63 - 1

# tomllib's time and memory grow with the square of a dotted key's depth.
_MOST_CONFIG_BYTES = 1 << 16
_MOST_DOTS_A_LINE = 100


@dataclass(frozen=True)
class Settings:
    """A run's hyperparameters; docs/training.md explains each. `options` go to the model."""

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)
    epochs: int = 10
    batch_size: int = 32
    learning_rate: float = 0.001
    schedule: str = "constant"
    decay_rate: float = 1.0
    decay_steps: int = 1000
    flat_share: float = 0.0
    warmup_steps: int = 0
    clip_norm: float = 1.0
    weight_decay: float = 0.0
    average_decay: float = 0.0
    max_passage_tokens: int = 300
    max_question_tokens: int = WHOLE_QUESTIONS
    holdout: float = 0.0
    seed: int = 0
    precision: str = "float32"
    no_answer: bool = False
    optimizer: str = "adam"
    word_pieces: bool = False
    piece_dimensions: int = 100

    def __post_init__(self) -> None:
        for spec in dataclasses.fields(self):
            value = getattr(self, spec.name)
            if spec.type is int:
                self._require(spec.name, type(value) is int, "a whole number")
            elif spec.type is float:
                self._require(spec.name, type(value) in (int, float), "a number")
            elif spec.type is bool:
                self._require(spec.name, type(value) is bool, "true or false")
            if spec.type in (int, float):
                self._require(spec.name, value <= _LARGEST_NUMBER, "a number below 2**63")
        positive = ("epochs", "batch_size", "decay_steps", "learning_rate")
        for name in (*positive, "max_passage_tokens", "max_question_tokens"):
            self._require(name, getattr(self, name) > 0, "above 0")
        for name in ("warmup_steps", "clip_norm", "weight_decay", "seed"):
            self._require(name, getattr(self, name) >= 0, "0 or more")
        for name in ("flat_share", "average_decay", "holdout"):
            self._require(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")
        self._require("decay_rate", 0 < self.decay_rate <= 1, "above 0 and at most 1")
        widest = piece_table.WIDTH
        self._require("piece_dimensions", 0 < self.piece_dimensions <= widest, f"1 to {widest}")
        self._require("schedule", self.schedule in SCHEDULES, f"one of {', '.join(SCHEDULES)}")
        self._require("optimizer", self.optimizer in OPTIMIZERS, f"one of {', '.join(OPTIMIZERS)}")
        self._require("precision", self.precision in PRECISIONS, f"one of {', '.join(PRECISIONS)}")
        self._require("options", isinstance(self.options, Mapping), "a table of model options")
        for name, limit in _OPTION_LIMITS.items():
            if isinstance(size := self.options.get(name), int) and size > limit:
                raise InputError(f"{name} must be at most {limit:,}, got {size}.")

    def _require(self, name: str, holds: bool, expected: str) -> None:
        if not holds:
            raise InputError(f"{name} must be {expected}, got {getattr(self, name)!r:.60}.")

    def changed(self, changes: Mapping[str, Any]) -> "Settings":
        """A copy with `changes` applied; their `options` are merged into the present ones."""
        options = {**self.options, **changes.get("options", {})}
        return dataclasses.replace(self, **{**changes, "options": options})

    def rate_at(self, step: int, total_steps: int) -> float:
        """The learning rate of update `step`, counted from 0, in a run of `total_steps`."""
        rate = self.learning_rate
        if self.schedule == "stepwise":
            rate *= self.decay_rate ** (step // self.decay_steps)
        elif self.schedule == "linear":
            rate *= min(1.0, (1 - step / total_steps) / (1 - self.flat_share))
        if step < self.warmup_steps:
            rate *= (step + 1) / self.warmup_steps
        return rate


# What a flag or a line of a config file can set.
NAMES = (*(spec.name for spec in dataclasses.fields(Settings)), *_COMMON_OPTIONS)


def merge_changes(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Joins layers of changes into one for `Settings.changed`. Later ones win; None is "unset"."""
    changes: dict[str, Any] = {"options": {}}
    for layer in layers:
        for spelling, value in layer.items():
            name = spelling.replace("-", "_")
            if value is None:
                continue
            if name == "options":
                if not isinstance(value, Mapping):
                    raise InputError(f"options must be a table of model options, got {value!r}.")
                changes["options"] |= {key.replace("-", "_"): item for key, item in value.items()}
            elif name in _COMMON_OPTIONS:
                changes["options"][name] = value
            elif name in NAMES:
                changes[name] = value
            else:
                known = ", ".join(NAMES)
                raise InputError(f"There is no setting {spelling!r}. The settings are: {known}.")
    return changes


def read_config(path: FilePath) -> dict[str, Any]:
    """The changes that a TOML file asks for."""
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read(_MOST_CONFIG_BYTES + 1)
        if len(content) > _MOST_CONFIG_BYTES:
            raise InputError(f"a file of settings may have at most {_MOST_CONFIG_BYTES:,} bytes.")
        return merge_changes(_parse_toml(content.decode("utf-8-sig")))
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except ValueError as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}.") from error


def _parse_toml(text: str) -> dict[str, Any]:
    lines = (line for line in text.split("\n") if not line.lstrip().startswith("#"))
    if all(line.count(".") <= _MOST_DOTS_A_LINE for line in lines):
        with suppress(RecursionError):
            return tomllib.loads(text)
    raise InputError("a value is nested too deeply. Each setting is one number, word or switch.")


def parse_option(text: str) -> tuple[str, Any]:
    """Splits `NAME=VALUE`. The value is read as TOML or, failing that, taken as a bare word."""
    name, equals, value = text.partition("=")
    if not equals:
        raise InputError(f"--option expects NAME=VALUE, as in rounds=3, got {text!r}.")
    try:
        return name.strip(), _parse_toml(f"value = {value}")["value"]
    except InputError as error:
        raise InputError(f"--option {name}: {error}") from error
    except ValueError:
        return name.strip(), value.strip()
