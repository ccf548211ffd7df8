"""Works out what will run for a converted layer, and what its owner could do next."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import nn

from ...ops import crossover, layout
from ...ops._dispatch import backends, context
from ..drop_in import PROJECTION_REFUSAL, DropIn
from ..recurrent import Recurrent
from .report import Report, shown
from .trial import Trial

_TYPICAL_BATCH = layout.grid(16, 130)  # of passages


class Forecast(NamedTuple):
    text: str
    gains: bool = True


def _as_before(layer: DropIn, reason: str) -> Forecast:
    return Forecast(f"runs on torch's own {layer.mode} ({reason})", False)


def of_recurrence(layer: DropIn) -> Forecast:
    """For the layer's present device and dtype, and the back end that is now requested."""
    weight, requested = next(layer.parameters(), None), context.requested()
    if layer.proj_size:
        return _as_before(layer, PROJECTION_REFUSAL)
    if weight is None:
        return Forecast("runs on a kernel, if one serves the weights that it is given")
    cell = layer._cell
    call = (cell.name, weight.device, weight.dtype, layer.hidden_size, cell.code)
    if requested == "reference":
        return Forecast("runs on the slow reference, which is the back end named")
    if requested != "auto":
        reason = backends.refusal(requested, *call)
        refused = f"will raise, since the back end named is {requested} ({reason})"
        return Forecast(refused if reason else f"runs on the {requested} kernel")
    backend, reason = backends.preferred(*call)
    if reason:
        return _as_before(layer, reason)
    dense_batch = (cell, weight.device, weight.dtype, layer.hidden_size, _TYPICAL_BATCH, True, True)
    if crossover.stock_is_faster(*dense_batch):
        others = f"otherwise torch's own {layer.mode} is faster at {layer.hidden_size} units"
        return Forecast(f"runs on the {backend} kernel only for packed input or lengths; {others}")
    return Forecast(f"runs on the {backend} kernel")


def of_trial(layer: DropIn, trial: Trial) -> Forecast:
    if trial.fault:
        return _as_before(layer, f"the {trial.backend} kernel {trial.fault}")
    ours, stock = (f"{1000 * s:.3g} ms" for s in (trial.seconds, trial.stock_seconds))
    error = f"error {trial.error:.0e}"
    if not trial.kept:
        return _as_before(layer, f"{stock} against the {trial.backend} kernel's {ours}; {error}")
    ratio = trial.stock_seconds / trial.seconds
    return Forecast(
        f"runs on the {trial.backend} kernel: {ours} against {stock}, {ratio:.1f}×; {error}"
    )


def of_dropout(model: nn.Module) -> Forecast:
    """Its input is taken to be like the model's first weight."""
    like = next(nn.Module.parameters(model), torch.empty(0))  # a model may override the method
    if like.is_cpu and context.requested() == "reference":
        return Forecast("runs on the slow reference, which is the back end named")
    reason = backends.refusal("cpu", "dropout", like.device, like.dtype)
    if not like.is_cpu or context.requested() not in ("auto", "cpu"):
        reason = "ours is for the cpu back end"
    if reason:
        return Forecast(f"runs on torch's own dropout ({reason})", False)
    return Forecast("runs on the cpu kernel")


def advice(modules: Mapping[str, nn.Module], report: Report, tried: bool) -> list[str]:
    """`modules` are the model's named modules, and `tried` says whether there was a trial."""
    found = []
    layers = [name for name in report.runs if isinstance(modules[name], DropIn)]
    if dense := [shown(name) for name, trial in report.trials.items() if trial.dense]:
        found.append(
            f"dense input reached {', '.join(dense)}. If it is padded, pass lengths= to skip the "
            "padding, which also keeps it out of the results."
        )
    elif not tried and any(name not in report.fallbacks for name in layers):
        found.append(
            "dense input gains least, so pack padded batches or pass lengths=. "
            "trial= measures each layer on your own batch."
        )
    scanned = {x for m in modules.values() if isinstance(m, Recurrent) for x in m.modules()}
    if any(isinstance(m, nn.RNNCellBase) and m not in scanned for m in modules.values()):
        found.append(
            "a loop over a cell stays in Python. Give its body to iq.ops.scan(step, xs, state) or "
            "iq.nn.Recurrent(step), which fuse it, with any attention, norms and dropout in it."
        )
    if not of_dropout(modules[""]).gains:
        return found
    if any(type(module) is nn.Dropout and module.p for module in modules.values()):
        found.append("dropout=True converts the nn.Dropout modules too, with other masks.")
    homes = {type(module).__module__.partition(".")[0] for module in modules.values()}
    if homes - {"torch", "iterqa_fast"}:
        found.append("where your own code calls F.dropout, iq.ops.dropout is faster on a CPU.")
    return found
