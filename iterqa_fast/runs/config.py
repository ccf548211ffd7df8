"""config.json: what each format version holds, and whether its values are possible."""

import dataclasses
import hashlib
import json
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from iterqa_fast import models
from iterqa_fast.data import WordVectors
from iterqa_fast.data.tokenizer import FORMAT_1, RULES
from iterqa_fast.models.blueprints import is_class_name
from iterqa_fast.runs.layout import ENSEMBLE
from iterqa_fast.runs.settings import PIECE_SETTINGS, Settings

Config = dict[str, Any]

# The keys that format 2 added, with the values that every run of format 1 has.
_SINCE_FORMAT_2 = {"tokenizer": FORMAT_1, "max_answer_tokens": 15, "no_answer": False, "from": None}


class NotInThisRelease(Exception):
    """A config names a model, an option, a setting or a rule that this release does not have."""


def from_stored(stored: Mapping[str, Any]) -> Config:
    """A stored config with all of today's keys. An impossible value is a `ValueError`."""
    defaults = _SINCE_FORMAT_2 if stored["format_version"] == 1 else {"from": None}
    config: Config = {**defaults, **stored}
    longest = config["max_answer_tokens"]
    data, fingerprints = config.get("data", {}), config.get("fingerprints", {})
    for name, holds, expected in (
        ("model", isinstance(config["model"], str), "a name"),
        ("tokenizer", isinstance(config["tokenizer"], str), "a name"),
        ("max_answer_tokens", type(longest) is int and longest > 0, "a whole number above 0"),
        ("no_answer", type(config["no_answer"]) is bool, "true or false"),
        ("from", isinstance(config["from"], str | None), "a path or null"),
        ("data", _is_table(data, str | bool | None), "a table of paths"),
        ("fingerprints", _is_table(fingerprints, str), "a table of digests"),
    ):
        if not holds:
            raise ValueError(f"{name} must be {expected}, got {config[name]!r:.60}")
    _require_known("tokenizer", [config["tokenizer"]], RULES)
    if config["model"] != ENSEMBLE:
        if not is_class_name(config["model"]):
            _require_known("model", [config["model"]], models.NAMES)
            _require_known("option", config["options"], models.default_options(config["model"]))
        names = [field.name for field in dataclasses.fields(Settings)]
        _require_known("setting", config.get("settings", {}), names)
        settings_of(config)
    elif not config["members"]:
        raise ValueError("members must be a list of configs, got none")
    else:
        config["members"] = [from_stored(member) for member in config["members"]]
    return config


def _require_known(kind: str, names: Iterable[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise NotInThisRelease(
                f"the {kind} {name!r:.60}, which this release lacks; it has {', '.join(known)}"
            )


def _is_table(value: Any, kind: Any) -> bool:
    return isinstance(value, dict) and all(isinstance(item, kind) for item in value.values())


def to_stored(config: Config) -> Config:
    """What to write. A run keeps its format for life, so the release that began it can read it."""
    if config["format_version"] > 1:
        return config
    settings = {name: value for name, value in config["settings"].items() if name != "optimizer"}
    kept = {key: value for key, value in config.items() if key not in _SINCE_FORMAT_2}
    return kept | {"settings": settings}


def settings_of(config: Config) -> Settings:
    """The settings of a run that is not an ensemble."""
    top = {name: config[name] for name in ("model", "options", "no_answer")}
    return Settings(**top, **config.get("settings", {}))


def describe_settings(settings: Settings) -> Config:
    """The keys from which `settings_of` gives `settings` back."""
    values = dataclasses.asdict(settings)
    if not settings.word_pieces:  # A release without these settings can then still read the run.
        values = {name: value for name, value in values.items() if name not in PIECE_SETTINGS}
    top = {name: values.pop(name) for name in ("model", "options", "no_answer")}
    return top | {"settings": values}


def vector_owner(config: Config) -> Config:
    """The config of the run whose vectors these are. An ensemble has its first member's."""
    return config["members"][0] if config["model"] == ENSEMBLE else config


def uses_word_pieces(config: Config) -> bool:
    return settings_of(vector_owner(config)).word_pieces


def vector_fingerprints(vectors: WordVectors) -> dict[str, str]:
    """Digests of the matrix that a run stores, and of the words in their order."""
    stored = vectors.matrix if vectors.projection is None else vectors.projection
    return {
        "vectors": hashlib.sha256(stored.contiguous().numpy().data).hexdigest(),
        "vocabulary": hashlib.sha256(json.dumps(vectors.words).encode()).hexdigest(),
    }
