"""The one way from what a user calls a model to a network: a built-in name, or a class.

Only `find` imports anything, and it is never given a name that was read from a run.
"""

import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeGuard

from torch import Tensor, nn

from .. import models
from ..errors import InputError
from .adapter import Adapter
from .reader import SpanModel

Model = str | type[nn.Module]
"""A built-in model's name, "module:Class", or such a class."""

_CLASS_NAME = re.compile(r"\w[\w.-]*:\w[\w.]*")
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class OptionError(InputError):
    """A model cannot be built with the options that it was given."""


@dataclass(frozen=True)
class Blueprint:
    """What builds a model. A run records `name`. A built-in model has no `own_class`."""

    name: str
    own_class: type[nn.Module] | None = None

    def all_options(self, options: Mapping[str, Any]) -> dict[str, Any]:
        """`options` and the defaults of the rest, so that a run outlives a change of those."""
        if self.own_class is None:
            return models.default_options(self.name) | dict(options)
        parameters = _option_parameters(self.own_class)
        defaults = {p.name: p.default for p in parameters if _survives_json(p.default)}
        return defaults | dict(options)

    def build(self, word_vectors: Tensor, options: Mapping[str, Any]) -> SpanModel | Adapter:
        """A new network. What a user's constructor raises passes through as it is."""
        if self.own_class is None:
            try:
                return models.build(self.name, word_vectors, **options).float()
            except (ValueError, TypeError) as error:
                raise OptionError(str(error)) from error
        self._check_options(self.own_class, options)
        # A copy, which the module may train in place.
        module = self.own_class(word_vectors.clone(), **options)
        return Adapter(module, self.name, len(word_vectors))

    def _check_options(self, own_class: type[nn.Module], options: Mapping[str, Any]) -> None:
        signature = inspect.signature(own_class)
        known = [parameter.name for parameter in _option_parameters(own_class)]
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        for option, value in options.items():
            if option not in known and not takes_any:
                listed = ", ".join(known) or "none"
                raise OptionError(f"{self.name} has no option {option!r}; it has {listed}.")
            if not _survives_json(value):
                raise OptionError(
                    f"A run records its options as JSON, so {option} must be a number, a string, a "
                    f"bool, None, or a list or dict of those; got {value!r:.60}."
                )
        try:
            signature.bind("word_vectors", **options)
        except TypeError as error:
            raise OptionError(
                f"{self.name} is built as Class(word_vectors, **options): {error}. "
                "Give an option as --option NAME=VALUE."
            ) from None


def is_class_name(name: str) -> bool:
    """Whether `name` has the form "module:Class", which no built-in model's has."""
    return bool(_CLASS_NAME.fullmatch(name))


def class_of(name: str) -> str:
    """What is left of a model's name if its module is left out."""
    return name.rpartition(":")[2]


def find(model: Model) -> Blueprint:
    """The blueprint of a model that the user has named. This imports "module:Class"."""
    if _is_module_class(model):
        return Blueprint(_name_of(model), model)
    if isinstance(model, nn.Module):
        raise InputError(
            f"model must be the class {type(model).__name__} itself, got an instance of it. "
            "Give its constructor's arguments as options."
        )
    if model in models.NAMES:
        return Blueprint(model)
    if not (isinstance(model, str) and is_class_name(model)):
        raise InputError(
            f"model must be one of {', '.join(models.NAMES)}, or a torch.nn.Module class of your "
            f"own, such as my_reader:Mine for Mine in ./my_reader.py; got {model!r:.60}."
        )
    module_name, _, class_name = model.partition(":")
    module = _import(module_name)
    found: Any = module
    for attribute in class_name.split("."):
        found = getattr(found, attribute, None)
    if not _is_module_class(found):
        listed = ", ".join(name for name, value in vars(module).items() if _is_module_class(value))
        raise InputError(
            f"{getattr(module, '__file__', None) or module_name} has no torch.nn.Module class "
            f"{class_name!r}; it has {listed or 'none'}."
        )
    return Blueprint(model, found)


def _import(name: str) -> ModuleType:
    """Looks in the current folder first, as `python -m` does.

    Afterwards that folder comes last: the module may import its neighbours later, but they must
    not stand in for a library that we import later.
    """
    folder = os.getcwd()
    sys.path.insert(0, folder)
    importlib.invalidate_caches()
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # The module is there, and one of its own imports failed.
        advice = "Run the command in its folder, or add that to PYTHONPATH."
        if name.endswith(".py"):
            advice = "Leave out the .py."
        raise InputError(
            f"There is no module {name!r} in {folder} or installed. {advice}"
        ) from None
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)
        if folder not in sys.path:
            sys.path.append(folder)


def _name_of(own_class: type) -> str:
    """The name under which a command would find the class, even if a script defines it."""
    module = own_class.__module__
    if module == "__main__":
        main = sys.modules[module]
        spec = getattr(main, "__spec__", None)
        module = spec.name if spec else Path(getattr(main, "__file__", module)).stem
    qualified = own_class.__qualname__.rpartition("<locals>.")[2]
    return ":".join(re.sub(r"^\W|[^\w.-]", "_", part) for part in (module, qualified))


def _is_module_class(value: Any) -> TypeGuard[type[nn.Module]]:
    return isinstance(value, type) and issubclass(value, nn.Module)


def _option_parameters(own_class: type) -> list[inspect.Parameter]:
    after_vectors = list(inspect.signature(own_class).parameters.values())[1:]
    return [parameter for parameter in after_vectors if parameter.kind in _BY_NAME]


def _survives_json(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        stored = json.loads(json.dumps(value))
        return type(stored) is type(value) and stored == value
    return False
