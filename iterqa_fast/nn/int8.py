"""The layers that `iq.quantize` leaves in a model. They hold packed buffers and no parameters."""

from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from ..ops._dispatch.checks import check_tensor
from ..ops.cells import Cell
from ..ops.int8_recurrence import Int8Layer, int8_recurrence
from ..ops.layout import Layout
from ..reference.recurrence import State
from .drop_in import DropIn, Layer
from .rnn import GRU, LSTM, BiGRU, BiLSTM

SIZES = "int8_sizes"


def buffer_names(layer: int) -> tuple[str, str]:
    return f"int8_ih_l{layer}", f"int8_hh_l{layer}"


class Int8(nn.Module):
    """Goes before the float layer among a class's bases."""

    _cell: ClassVar[Cell]
    input_size: int
    hidden_size: int

    def _sizes(self) -> list[int]:
        """The packed buffers' shapes are rounded up, and so do not show these."""
        sizes = (self._cell.blocks, self.input_size, self.hidden_size, getattr(self, "bias", True))
        return [int(size) for size in sizes]

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        stored, own = state.get(prefix + SIZES), self._sizes()
        if stored is None or stored.tolist() == own:
            return super()._load_from_state_dict(state, prefix, *rest)
        errors = rest[-1]
        errors.append(
            f"size mismatch for {prefix}{SIZES}: the checkpoint's layer has the gates, inputs, "
            f"hidden units and bias {stored.tolist()}, but the model's has {own}."
        )

    def _packed(self, layer: int, directions: int, x: Tensor) -> Int8Layer:
        """The layer's weights, if they can take x."""
        from_x, from_h = (getattr(self, name) for name in buffer_names(layer))
        width = directions * self.hidden_size if layer else self.input_size
        if x.shape[-1] != width or not x.is_floating_point():
            check_tensor("the input", x, (*x.shape[:-1], width))
        if torch.jit.is_tracing():
            raise RuntimeError("torch.jit cannot trace a quantised layer; trace the float model")
        if from_x.dtype != torch.int8:
            raise TypeError(
                f"a quantised layer's weights must stay int8; got {from_x.dtype}. "
                "model.type() casts integers too, so use model.to()"
            )
        if x.device != from_x.device:
            raise RuntimeError(
                f"the input is on {x.device} but the weights are on {from_x.device}; "
                "a quantised layer is made for the CPU"
            )
        return Int8Layer(self._cell, self.hidden_size, directions, from_x, from_h)


class _Int8DropIn(Int8, DropIn):
    _has_stock_weights = False

    def _prepared(
        self, x: Tensor, at: Layout, initial: State | None, dense: bool
    ) -> tuple[str, Layer]:
        def layer(k: int, x: Tensor, state: Any) -> Any:  # the compiler cannot evaluate `State`
            return int8_recurrence(self._packed(k, 1 + self.bidirectional, x), x, at, state)

        return "int8", layer

    def flatten_parameters(self) -> None:
        """There are none, but models call this before every pass."""

    def __prepare_scriptable__(self) -> Self:
        raise RuntimeError("TorchScript cannot compile a quantised layer; script the float model")


class _Int8Bidirectional(Int8):
    def _layer(self, layer: int, x: Tensor, layout: Layout) -> Tensor:
        return int8_recurrence(self._packed(layer, 2, x), x, layout, final_states=False)[0]


class Int8LSTM(_Int8DropIn, LSTM):
    """A quantised `LSTM`."""


class Int8GRU(_Int8DropIn, GRU):
    """A quantised `GRU`."""


class Int8BiLSTM(_Int8Bidirectional, BiLSTM):
    """A quantised `BiLSTM`."""


class Int8BiGRU(_Int8Bidirectional, BiGRU):
    """A quantised `BiGRU`."""
