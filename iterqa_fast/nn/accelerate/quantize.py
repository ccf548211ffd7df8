"""Rounds the weights of a model's LSTMs and GRUs to int8, in place."""

from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ...ops._dispatch import backends, compat
from ...ops.int8_recurrence import Int8Layer, pack_layer
from .. import int8
from ..bidirectional import Bidirectional, weight_names
from ..drop_in import PROJECTION_REFUSAL
from ..match_lstm import MatchLSTM
from ..rnn import GRU, LSTM, BiGRU, BiLSTM
from . import swap
from .report import Report, shown

_CLASSES: dict[type, type[int8.Int8]] = {
    LSTM: int8.Int8LSTM,  # as a key, it stands for torch's class too
    GRU: int8.Int8GRU,
    BiLSTM: int8.Int8BiLSTM,
    BiGRU: int8.Int8BiGRU,
}


def quantize(model: nn.Module) -> Report:
    """Give every LSTM and GRU in `model`, stock or fused, int8 inference on a CPU, in place.

    Each stays the same object and takes the same calls, but its parameters give way to packed
    buffers, so it can no longer be trained. Returns a printable report.
    """
    report, packed = Report(), {}
    modules = swap.named_modules(model)
    for name, module in modules.items():
        if reason := _reason_to_leave(module):
            report.left[name] = reason
        elif isinstance(module, nn.LSTM | nn.GRU | Bidirectional):
            packed[name] = _packed(name, module)  # all before any change, since this may raise
    refusal = backends.refusal("cpu", "int8_recurrence", torch.device("cpu"), torch.float32)
    for name, layers in packed.items():
        _convert(modules[name], layers)
        report.converted.append(name)
        report.runs[name] = "runs in int8 on the " + (
            f"slow reference ({refusal})" if refusal else "cpu kernel"
        )
    return report


def _class_for(module: nn.Module) -> Any:
    return _CLASSES.get(parametrize.type_before_parametrizations(module))


def _names(module: Any) -> list[list[list[str]]]:
    """Those of the weights of each layer's directions."""
    directions = 1 + getattr(module, "bidirectional", True)
    count = 4 if getattr(module, "bias", True) else 2
    return [[own[:count] for own in weight_names(k)[:directions]] for k in range(module.num_layers)]


def _all_names(module: nn.Module) -> list[str]:
    return [name for layer in _names(module) for direction in layer for name in direction]


def _reason_to_leave(module: nn.Module) -> str | None:
    """None for a layer that can be quantised, and for a module that is not recurrent at all."""
    kind = parametrize.type_before_parametrizations(module).__name__
    if isinstance(module, int8.Int8):
        return "it is quantised already"
    if swap.is_scripted_recurrence(module):
        return "it is compiled to TorchScript"
    if not isinstance(module, nn.LSTM | nn.GRU | Bidirectional):
        is_recurrent = isinstance(module, nn.RNNBase | nn.RNNCellBase | MatchLSTM)
        return f"there is no int8 {kind}" if is_recurrent else None
    if _class_for(module) is None:
        return f"{kind} is a subclass, whose own code may need the float weights"
    if "forward" in vars(module):
        return "its forward method has been replaced"
    if getattr(module, "proj_size", 0):
        return PROJECTION_REFUSAL
    parameters = dict(module.named_parameters(recurse=False, remove_duplicate=False))
    for name in _all_names(module):
        if name not in parameters and not parametrize.is_parametrized(module, name):
            return f"its {name} is set by a hook or a wrapper; make that a parameter first"
    if devices := {x.device.type for x in module.parameters()} - {"cpu"}:
        return f"the int8 kernel runs on a CPU, and its weights are on {min(devices)}"
    return None


@torch.no_grad()
def _packed(name: str, module: nn.LSTM | nn.GRU | Bidirectional) -> list[Int8Layer]:
    weights = {key: getattr(module, key) for key in _all_names(module)}
    for key, weight in weights.items():
        if not weight.float().isfinite().all():
            raise ValueError(f"{key} of {shown(name)} is not finite, so nothing was quantised")
    layers = ([[weights[key] for key in own] for own in layer] for layer in _names(module))
    return [pack_layer(_class_for(module)._cell, layer) for layer in layers]


def _convert(module: Any, layers: list[Int8Layer]) -> None:
    kind = _class_for(module)
    for name in _all_names(module):
        if not parametrize.is_parametrized(module, name):
            delattr(module, name)
    if parametrize.is_parametrized(module):
        del module.parametrizations
    compat.forget_weights(module)
    swap.unmark(module)
    module.__class__ = kind
    for k, layer in enumerate(layers):
        for name, strips in zip(int8.buffer_names(k), (layer.from_x, layer.from_h)):
            module.register_buffer(name, strips)
    module.register_buffer(int8.SIZES, torch.tensor(module._sizes(), device="cpu"))
