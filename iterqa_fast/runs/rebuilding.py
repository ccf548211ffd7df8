"""From a run's config and weights back to its network, with the classes that the user names."""

import textwrap
import warnings
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from iterqa_fast.errors import InputError
from iterqa_fast.models.adapter import own_names
from iterqa_fast.models.blueprints import (
    Blueprint,
    Model,
    OptionError,
    class_of,
    find,
    is_class_name,
)
from iterqa_fast.models.ensemble import Ensemble
from iterqa_fast.runs.config import Config, settings_of
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.layout import CONFIG, ENSEMBLE, TRAINER_PREFIX

Models = Model | Sequence[Model] | None
"""What a user passes as `model`. Ensembles and comparisons may need several classes."""

Blueprints = Mapping[str, Blueprint]
"""By the names that runs record."""


def find_blueprints(folders: Iterable[RunFolder], given: Models) -> Blueprints:
    """A blueprint for every model of these runs. Nothing is imported but what is `given`.

    Classes are matched by name. One that has been moved or renamed is matched by elimination.
    """
    runs = {name: folder.path for folder in folders for name in _names(folder.read_config())}
    listed: Any = given if isinstance(given, list | tuple) else [] if given is None else [given]
    offered = {blueprint.name: blueprint for blueprint in map(find, listed)}
    found = {name: Blueprint(name) for name in runs if not is_class_name(name)} | offered
    missing = [name for name in runs if name not in found]
    spare = [name for name in offered if name not in runs]
    if len(missing) == len(spare) == 1 and is_class_name(spare[0]):
        [old], [new] = missing, spare
        if class_of(old) != class_of(new):
            warnings.warn(f"{runs[old]} was trained as {old}, and now runs as {new}.", stacklevel=3)
        return found | {old: offered[new]}
    if missing:
        flags = " ".join(f"--model {name}" for name in missing)
        raise InputError(
            f"{runs[missing[0]]} was trained with a class of its own, which a run never imports by "
            f"itself. If you trust that code, add {flags}, or in Python pass the class as model=."
        )
    if spare:
        raise InputError(
            f"Expected a model that was trained here ({', '.join(runs)}), got {spare[0]}. "
            "Leave it out."
        )
    return found


def _names(config: Config) -> list[str]:
    if config["model"] == ENSEMBLE:
        return [name for member in config["members"] for name in _names(member)]
    return [config["model"]]


def rebuild(folder: RunFolder, config: Config, blueprints: Blueprints, matrix: Tensor) -> nn.Module:
    """The run's network as its seed made it. The caller's random state stays as it was."""
    if config["model"] == ENSEMBLE:
        return Ensemble([rebuild(folder, one, blueprints, matrix) for one in config["members"]])
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(settings_of(config).seed)
        try:
            return blueprints[config["model"]].build(matrix, config["options"])
        except OptionError as error:
            raise unfit_options(folder, error) from error


def unfit_options(folder: RunFolder, error: OptionError) -> InputError:
    return InputError(f"The options in {folder.path / CONFIG} do not fit the model: {error}")


def load_weights(model: nn.Module, tensors: Mapping[str, Tensor], file: Path) -> None:
    """Gives `model` the state dict among the `tensors` of `file`."""
    weights = {key: t for key, t in tensors.items() if not key.startswith(TRAINER_PREFIX)}
    try:
        model.load_state_dict(weights)
    except RuntimeError as error:
        if not (names := own_names(model)):
            raise InputError(
                f"{file} is damaged, or does not fit the model in {CONFIG}. "
                "Restore both files from the same run."
            ) from error
        causes = textwrap.shorten(str(error).partition("\n")[2] or str(error), 300)
        raise InputError(
            f"{file} does not fit {' or '.join(names)}. Use the class and the options that it was "
            f"trained with. Torch reports: {causes}"
        ) from error
