"""What a run starts from: a preset, another run to fine-tune, or its own earlier self."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from iterqa_fast.console import Terminal
from iterqa_fast.data import WordVectors, download, load_vectors, piece_table
from iterqa_fast.data.demo import demo_task
from iterqa_fast.data.tokenizer import FOLDED
from iterqa_fast.errors import InputError
from iterqa_fast.models.blueprints import Blueprint, Model, class_of, find, is_class_name
from iterqa_fast.runs.builtin import lasting_name
from iterqa_fast.runs.config import Config, settings_of
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import CONFIG, ENSEMBLE, FORMAT_VERSION
from iterqa_fast.runs.rebuilding import find_blueprints
from iterqa_fast.runs.settings import PIECE_SETTINGS, Settings
from iterqa_fast.training.inputs import Sources
from iterqa_fast.training.presets import DEFAULT_MODEL, preset

# The options of the built-in models that no weight depends on.
_FREE_OPTIONS = ("dropout", "dropout_per_text", "copied_encoders")

# Vectors from one source agree on a word far better than this; from two, hardly at all.
_LEAST_AGREEMENT = 0.5
_WORDS_COMPARED = 1000


@dataclass(frozen=True)
class Plan:
    """A run's settings and where its data is. `parent` is the run that it fine-tunes."""

    blueprint: Blueprint
    settings: Settings
    sources: Sources
    parent: str | None = None
    format_version: int = FORMAT_VERSION
    tokenizer: str = FOLDED

    def __post_init__(self) -> None:
        if self.settings.word_pieces and self.sources.vectors:
            raise InputError(
                "This run's --word-pieces give every word its vector. Leave out --vectors."
            )


def new_plan(sources: Sources, changes: Mapping[str, Any], parent: str | None) -> Plan:
    """The preset with `changes`. A fine-tuned run inherits model, vectors and `no_answer`."""
    inherited: dict[str, Any] = {}
    if parent is None:
        blueprint = find(changes.get("model", DEFAULT_MODEL))
    else:
        blueprint, inherited = _inherited(parent, changes)
    no_answer = bool(changes.get("no_answer", inherited.get("no_answer", False)))
    settings = preset(
        blueprint.name, demo=sources.demo, fine_tuning=bool(parent), no_answer=no_answer
    )
    settings = settings.changed(inherited).changed({**changes, "model": blueprint.name})
    if settings.no_answer and not settings.holdout:
        raise InputError(
            "--no-answer chooses its threshold on the holdout, so --holdout must be above 0."
        )
    if "piece_dimensions" in changes and not settings.word_pieces:
        raise InputError("--piece-dimensions is the width of --word-pieces. Pass both, or neither.")
    return Plan(blueprint, settings, sources, parent and lasting_name(parent))


def _inherited(parent: str, changes: Mapping[str, Any]) -> tuple[Blueprint, dict[str, Any]]:
    folder = RunFolder(parent)
    config = folder.read_config()
    if config["model"] == ENSEMBLE:
        raise InputError(f"{parent} is an ensemble. Fine-tune its members, and join them again.")
    blueprint = _blueprint_to_continue(folder, config, changes.get("model"))
    # Whether a user's class and options fit is known only once the weights are loaded.
    if not (blueprint.own_class and is_class_name(config["model"])):
        before = {"model": config["model"], **blueprint.all_options(config["options"])}
        wanted = {"model": blueprint.name, **changes.get("options", {})}
        _require_fit(parent, before, {n: v for n, v in wanted.items() if n not in _FREE_OPTIONS})
    pieces = {name: getattr(settings_of(config), name) for name in PIECE_SETTINGS}
    _require_fit(parent, pieces, {name: changes[name] for name in pieces if name in changes})
    return blueprint, pieces | {name: config[name] for name in ("options", "no_answer")}


def _require_fit(parent: str, before: Mapping[str, Any], wanted: Mapping[str, Any]) -> None:
    for name, value in wanted.items():
        if value != before.get(name, value):
            raise InputError(
                f"{parent} has {name} {before[name]!r}, and its weights do not fit {value!r}. "
                "Leave that setting out, or train without --from."
            )


def _blueprint_to_continue(folder: RunFolder, config: Config, named: Model | None) -> Blueprint:
    return find_blueprints([folder], None)[config["model"]] if named is None else find(named)


def resumed_plan(
    folder: RunFolder,
    config: Config,
    sources: Sources,
    changes: Mapping[str, Any],
    parent: str | None,
) -> Plan:
    """The plan that `config` records. Only the epochs and the places of its files may change."""
    blueprint = _blueprint_to_continue(folder, config, changes.get("model"))
    before = settings_of(config)
    after = before.changed({**changes, "model": blueprint.name})
    free = {"epochs": None, "options": None}
    if class_of(before.model) == class_of(after.model):
        free["model"] = None
    _require_unchanged(dataclasses.asdict(before) | free, dataclasses.asdict(after) | free)
    _require_unchanged(before.options, after.options)
    if parent and not config["from"]:
        raise InputError("The run did not begin --from another. Leave out --from, or --resume.")
    named = {name: value for name, value in dataclasses.asdict(sources).items() if value}
    with folder.reading(CONFIG):
        sources = Sources(**config["data"] | named)
    return Plan(
        blueprint=blueprint,
        settings=after,
        sources=sources,
        parent=lasting_name(parent) if parent else config["from"],
        format_version=config["format_version"],
        tokenizer=config["tokenizer"],
    )


def _require_unchanged(old: Mapping[str, Any], new: Mapping[str, Any]) -> None:
    for name, value in new.items():
        if value != old.get(name):
            raise InputError(
                f"The run has {name} {old.get(name)!r}, which --resume cannot change to {value!r}. "
                "Leave that setting out, or start another run."
            )


def read_plan_vectors(plan: Plan, terminal: Terminal, own: WordVectors | None) -> WordVectors:
    """The run's vectors, from their sources. A resumed run's `own` stand in for its parent's."""
    path = plan.sources.vectors
    if plan.parent:
        vectors = own or RunFolder(plan.parent).read_vectors()
        if path:
            vectors = _with_new_words(vectors, path, terminal)
    elif plan.settings.word_pieces:
        vectors = piece_table.new_piece_vectors(plan.settings.piece_dimensions)
    elif plan.sources.demo:
        vectors = demo_task(0, 0).vectors
    else:
        vectors = _load(path or str(download.fetch("vectors")), terminal)
    vectors = dataclasses.replace(vectors, tokenizer=plan.tokenizer)
    return vectors.with_marker(plan.settings.no_answer)


def _load(path: str, terminal: Terminal) -> WordVectors:
    vectors = load_vectors(path)
    if count := vectors.skipped_lines:
        terminal.say(f"{path}: Lines whose word is white space or not UTF-8, skipped: {count:,}.")
    return vectors


def _with_new_words(known: WordVectors, path: str, terminal: Terminal) -> WordVectors:
    """The known words keep their vectors, since the weights were trained on those."""
    offered = _load(path, terminal)
    if (width := offered.matrix.shape[1]) != known.matrix.shape[1]:
        raise InputError(
            f"{path}: expected vectors of width {known.matrix.shape[1]}, as the run in --from has, "
            f"but these have width {width}. Pass a larger set of the same vectors, or none."
        )
    extended = known.extended(offered)
    terminal.say(f"New words from {path}: {len(extended.words) - len(known.words):,}.")
    shared = [word for word in offered.words if word in known.index][:_WORDS_COMPARED]
    if shared:
        ours, theirs = (v.matrix[[v.index[word] for word in shared]] for v in (known, offered))
        agreement = float(torch.cosine_similarity(ours, theirs).mean())
        if agreement < _LEAST_AGREEMENT:
            terminal.say(
                f"Warning: {path} disagrees with the run on the words that both have (mean cosine "
                f"{agreement:.2f}), so the model must learn from scratch what the new ones mean."
            )
    return extended
