"""Checks and times converted layers against stock twins, on the calls of one real batch.

The batch runs once, on torch's own kernels, while each layer's calls are recorded. They are then
replayed on two copies of the layer, so that no hook of the model sees them.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx.node import map_aggregate
from torch.nn.utils.rnn import PackedSequence

from ...ops._dispatch import backends, compat, context, precision
from ...ops._dispatch.checks import compute_dtype
from ..drop_in import DropIn
from ..rnn import GRU, LSTM
from .snapshot import preserved

_TOLERANCES = {torch.float32: 2e-4, torch.float16: 2e-2, torch.bfloat16: 1e-1}
_SECONDS, _ROUNDS = 0.2, 3  # the least timing of a layer, unless one side is far ahead
_FAR_AHEAD = 2.0


@dataclass(frozen=True)
class Trial:
    """The figures of one layer, over all its calls in the batch, with backward if they train.

    Attributes:
        backend: whose kernel was tried.
        calls: how many calls reached the layer.
        dense: whether any was a batch of sequences that was neither packed nor given lengths.
        error: the largest relative difference from the stock layer in an output or a gradient.
        seconds: the kernel's best time. NaN after a fault, as `stock_seconds` is.
        stock_seconds: the stock layer's best time.
        fault: what was wrong with the kernel, if anything.
    """

    backend: str
    calls: int
    dense: bool
    error: float = math.nan
    seconds: float = math.nan
    stock_seconds: float = math.nan
    fault: str | None = None

    @property
    def kept(self) -> bool:
        """Whether the layer goes on using the kernel."""
        return self.seconds < self.stock_seconds


class _Call(NamedTuple):
    input: Tensor | PackedSequence
    hx: Any
    lengths: Any
    dtype: torch.dtype  # in which autocast has it compute
    with_grad: bool
    training: bool

    @property
    def x(self) -> Tensor:
        return self.input.data if isinstance(self.input, PackedSequence) else self.input

    def is_dense_batch(self) -> bool:
        plain = isinstance(self.input, Tensor) and self.lengths is None
        return plain and self.x.dim() == 3 and min(self.x.shape[:2]) > 1


def try_layers(
    model: nn.Module, layers: Mapping[str, DropIn], batch: Callable[[], Any], dropout: bool
) -> dict[str, Trial]:
    """Try those of the model's layers that `batch` reaches, and fix each on its faster side.

    `dropout` says whether they are about to get our dropout.
    """
    trials, verdicts = {}, {}
    with preserved(model), context.use_backend("auto"):  # which also ends the recordings
        recordings = {name: _recorded(layer) for name, layer in layers.items()}
        loss = batch()
        # A reentrant checkpoint runs its forward pass without gradients, though it trains.
        trains = isinstance(loss, Tensor) and loss.requires_grad
        for name, layer in layers.items():
            seen, weights = recordings[name]
            layer._drops_with_kernel |= dropout
            calls = [c._replace(with_grad=c.with_grad or (trains and c.training)) for c in seen]
            if calls and (trial := _compare(layer, weights, calls)):
                trials[name], verdicts[name] = trial, _verdict(trial, calls)
    for name, verdict in verdicts.items():
        layers[name]._stock_wins = verdict
    return trials


def _verdict(trial: Trial, calls: Sequence[_Call]) -> dict[tuple[str, bool], bool]:
    """A win of the kernel holds only for what was measured: training, or inference."""
    if not trial.kept:
        return _everywhere(calls[0].x.device, stock_wins=True)
    return {(call.x.device.type, call.training or call.with_grad): False for call in calls}


def _everywhere(device: torch.device, *, stock_wins: bool) -> dict[tuple[str, bool], bool]:
    return {(device.type, trains): stock_wins for trains in (False, True)}


def _copy(x: Any) -> Any:
    return x.detach().clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x


def _recorded(layer: DropIn) -> tuple[list[_Call], list[Tensor]]:
    """Lists that gather the calls, and the weights as the first saw them, dropped or computed.

    It replaces `forward`, since a hook would miss the models that call that directly.
    """
    calls: list[_Call] = []
    weights: list[Tensor] = []
    forward = layer.forward

    def record(input: Any, hx: Any = None, *, lengths: Any = None) -> Any:
        x = input.data if isinstance(input, PackedSequence) else input
        layer._stock_wins = _everywhere(x.device, stock_wins=True)
        result = forward(input, hx, lengths=lengths)
        if not calls:
            weights.extend(map(_copy, compat.flat_weights(layer)))
        input, hx, lengths = map_aggregate((input, hx, lengths), _copy)
        modes = (compute_dtype(x), torch.is_grad_enabled(), layer.training)
        calls.append(_Call(input, hx, lengths, *modes))
        return result

    vars(layer)["forward"] = record
    return calls, weights


def _twin(layer: DropIn, weights: Sequence[Tensor], *, stock: bool) -> DropIn:
    """A bare copy, without dropout, that always or never uses torch's own kernels."""
    kind = LSTM if isinstance(layer, LSTM) else GRU
    sizes = (layer.input_size, layer.hidden_size, layer.num_layers)
    options = (layer.bias, layer.batch_first, 0.0, layer.bidirectional)
    twin = kind(*sizes, *options, device="meta")
    for name, weight in zip(dict(twin.named_parameters()), weights):
        setattr(twin, name, nn.Parameter(weight.detach().clone(), weight.requires_grad))
    twin.flatten_parameters()
    twin._stock_wins = _everywhere(weight.device, stock_wins=stock)
    twin._drops_with_kernel = layer._drops_with_kernel
    return twin


def _floats(tree: Any) -> list[Tensor]:
    if isinstance(tree, tuple | list):
        return [x for part in tree for x in _floats(part)]
    return [tree] if isinstance(tree, Tensor) and tree.is_floating_point() else []


def _replay(twin: DropIn, call: _Call, seeds: list[Tensor]) -> list[Tensor]:
    """The call's outputs and gradients. An empty `seeds` is filled with output gradients."""
    narrows = any(x.dtype != call.dtype for x in (call.x, twin.weight_hh_l0))
    autocast = torch.autocast(call.x.device.type, call.dtype if narrows else None, narrows)
    with torch.set_grad_enabled(call.with_grad), autocast:
        twin.train(call.training or call.with_grad)  # cuDNN has no backward pass in eval mode
        outputs = _floats(twin(call.input, call.hx, lengths=call.lengths))
    leaves = [x for x in _floats((call.input, call.hx, twin.all_weights)) if x.requires_grad]
    if not (call.with_grad and leaves):
        return outputs
    seeds += [torch.randn_like(y) for y in outputs[len(seeds) :]]
    return [*outputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)]


def _difference(got: Tensor, want: Tensor) -> float:
    """Relative, by norm. What the stock layer makes NaN or infinite is not compared."""
    finite = want.isfinite()
    got, want = (x.detach().float().where(finite, 0) for x in (got, want))
    error = (got - want).norm() / want.norm().clamp(min=1e-30)
    return float(error.nan_to_num(math.inf, math.inf))


def _tolerance(call: _Call) -> float:
    rounds = call.x.is_cuda and (precision.cudnn_uses_tf32() or precision.matmul_uses_tf32())
    has_tf32_bits = rounds and call.dtype == torch.float32
    return _TOLERANCES[torch.float16 if has_tf32_bits else call.dtype]


def _compare(layer: DropIn, weights: Sequence[Tensor], calls: list[_Call]) -> Trial | None:
    """None if no kernel serves the calls."""
    cell, x = layer._cell, calls[0].x
    sizes = (layer.hidden_size, cell.code)
    backend, _ = backends.preferred(cell.name, x.device, calls[0].dtype, *sizes)
    if backend is None or layer.proj_size:
        return None
    facts = (backend, len(calls), any(call.is_dense_batch() for call in calls))
    ours, stock = (_twin(layer, weights, stock=side) for side in (False, True))
    seeds: list[list[Tensor]] = [[] for _ in calls]
    error = 0.0
    for call, own_seeds in zip(calls, seeds):
        want = _replay(stock, call, own_seeds)
        try:
            got = _replay(ours, call, own_seeds)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as failure:
            return Trial(*facts, fault=f"failed: {failure}")
        error = max(error, *map(_difference, got, want))
    if error > max(map(_tolerance, calls)):
        return Trial(*facts, error, fault=f"gave other results, with an error of {error:.0e}")
    ours.dropout = stock.dropout = layer.dropout if calls[0].training else 0.0
    return Trial(*facts, error, *_race(ours, stock, calls, seeds))


def _seconds(twin: DropIn, calls: list[_Call], seeds: list[list[Tensor]]) -> float:
    def clock() -> float:
        if calls[0].x.is_cuda:
            torch.cuda.synchronize(calls[0].x.device)
        return time.perf_counter()

    began = clock()
    for call, own_seeds in zip(calls, seeds):
        _replay(twin, call, own_seeds)
    return clock() - began


def _race(
    ours: DropIn, stock: DropIn, calls: list[_Call], seeds: list[list[Tensor]]
) -> tuple[float, float]:
    """The best time of each. They take turns, since a machine's speed drifts."""
    rounds: list[tuple[float, float]] = []
    while True:
        rounds.append((_seconds(ours, calls, seeds), _seconds(stock, calls, seeds)))
        first, second = map(min, zip(*rounds))
        is_clear = max(first, second) > _FAR_AHEAD * min(first, second)
        if sum(map(sum, rounds)) >= _SECONDS and (is_clear or len(rounds) >= _ROUNDS):
            return first, second
