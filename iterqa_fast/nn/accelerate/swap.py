"""Swaps the `torch.nn.LSTM`s and `torch.nn.GRU`s of a model for fused ones, and back.

Only a module's class changes. It stays the same object, with the same parameters and hooks, so
optimisers, wrappers and every other reference to it go on working.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.utils.parametrize import type_before_parametrizations

from ..drop_in import DropIn
from ..dropout import Dropout
from ..int8 import Int8
from ..rnn import GRU, LSTM
from . import forecast
from .report import Report
from .trial import try_layers

_MARK = "_swapped_by_accelerate"
_STAND_INS: dict[type, type] = {nn.LSTM: LSTM, nn.GRU: GRU, nn.Dropout: Dropout}

Modules = Mapping[str, nn.Module]


def accelerate(
    model: nn.Module, *, dropout: bool = False, trial: Callable[[], Any] | None = None
) -> Report:
    """Make every `torch.nn.LSTM` and `torch.nn.GRU` in `model` a fused one, in place.

    Parameters, hooks and checkpoint keys stay as they are. Returns a printable report.

    Args:
        dropout: also convert the model's `nn.Dropout` modules, and the dropout between its
            stacked layers. On a CPU, a seed then draws other masks.
        trial: a function that runs one batch through the model and returns its loss. Each layer is
            checked and timed against its stock twin on the inputs that reach it, and keeps the
            faster. The model and the random state stay as they were.
    """
    modules = named_modules(model)
    if not isinstance(dropout, bool):
        raise TypeError(f"dropout must be True or False, since the rates stay; got {dropout!r}")
    if trial is not None and not callable(trial):
        kind = type(trial).__name__
        raise TypeError(f"trial must be a function, such as `lambda: loss_of(batch)`; got {kind}")
    report = Report()
    for name, module in modules.items():
        if reason := _reason_to_leave(module):
            report.left[name] = reason
        elif isinstance(module, nn.LSTM | nn.GRU) or (dropout and type(module) is nn.Dropout):
            stock = type_before_parametrizations(module)
            module.__class__ = _replaced(type(module), stock, _STAND_INS[stock])
            vars(module)[_MARK] = True
            report.converted.append(name)
    layers = {name: module for name, module in modules.items() if isinstance(module, DropIn)}
    try:
        if trial:
            swapped = {name: layer for name, layer in layers.items() if _MARK in vars(layer)}
            report.trials = try_layers(model, swapped, trial, dropout)
    except BaseException:
        for name in report.converted:
            _swap_back(modules[name])
        raise
    for layer in layers.values() if dropout else ():
        layer._drops_with_kernel = True
    _describe(modules, report, tried=trial is not None)
    return report


def restore(model: nn.Module) -> Report:
    """Undo `accelerate`, in place. A layer that was built as a fused one stays."""
    report = Report(verb="restored")
    for name, module in named_modules(model).items():
        if unmark(module):
            _swap_back(module)
            report.converted.append(name)
        elif isinstance(module, Int8):
            report.left[name] = "it is quantised, which cannot be undone"
        elif isinstance(module, DropIn):
            built = f"it was built as an iq.nn.{module.mode}"
            report.left[name] = f"{built}, and may be called with lengths"
    return report


def named_modules(model: nn.Module) -> Modules:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module; got {type(model).__name__}")
    return dict(model.named_modules())


def is_scripted_recurrence(module: nn.Module) -> bool:
    is_scripted = isinstance(module, torch.jit.ScriptModule)
    return is_scripted and getattr(module, "original_name", None) in ("LSTM", "GRU")


def unmark(module: nn.Module) -> bool:
    """Forget what `accelerate` set on a layer (see `DropIn`). Returns whether it swapped that."""
    for setting in ("_drops_with_kernel", "_stock_wins"):
        vars(module).pop(setting, None)
    return vars(module).pop(_MARK, False)


def _swap_back(module: nn.Module) -> None:
    unmark(module)
    stock = next(stock for stock in _STAND_INS if isinstance(module, stock))
    module.__class__ = _replaced(type(module), _STAND_INS[stock], stock)


def _replaced(kind: type, old: type, new: type) -> Any:
    """`kind` with `new` in place of `old`, which is that class or among its bases.

    Parametrizations and FSDP give a module a generated subclass. That is made anew, not changed,
    since deep copies of the module share it.
    """
    if kind is old:
        return new
    if not issubclass(kind, old):
        return kind
    bases = tuple(_replaced(base, old, new) for base in kind.__bases__)
    return type(kind.__name__, bases, dict(vars(kind)))


def _reason_to_leave(module: nn.Module) -> str | None:
    """None for a plain stock layer, and for a module that is not recurrent at all."""
    kind = type_before_parametrizations(module)
    if is_scripted_recurrence(module):
        return "it is compiled to TorchScript"
    if isinstance(module, Int8):
        return "it is quantised"
    if isinstance(module, DropIn):
        return f"it is an iq.nn.{module.mode} already"
    if kind in (nn.LSTM, nn.GRU):
        return "its forward method has been replaced" if "forward" in vars(module) else None
    if isinstance(module, nn.LSTM | nn.GRU):
        name = module.mode
        return f"{kind.__name__} is a subclass of nn.{name}; derive it from iq.nn.{name} instead"
    if isinstance(module, nn.RNNCellBase):
        return f"{kind.__name__} takes one step, and only iq.ops.scan can fuse the loop round it"
    if isinstance(module, nn.RNNBase):
        return f"there is no fused {kind.__name__}"
    return None


def _describe(modules: Modules, report: Report, *, tried: bool) -> None:
    for name in dict.fromkeys([*report.converted, *report.trials]):
        module = modules[name]
        if not isinstance(module, DropIn):
            text, gains = forecast.of_dropout(modules[""])
        elif name in report.trials:
            text, gains = forecast.of_trial(module, report.trials[name])
            report.left.pop(name, None)  # an earlier call converted it
        else:
            text, gains = forecast.of_recurrence(module)
            text += "; the trial did not reach it" if tried and gains else ""
        report.runs[name] = text
        if not gains:
            report.fallbacks[name] = text
    report.advice = forecast.advice(modules, report, tried)
