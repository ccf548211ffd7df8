"""A stack of bidirectional recurrent layers over padded sequences of different lengths."""

from typing import ClassVar

import torch
from torch import Tensor, nn

from ..ops._dispatch.checks import (
    Integers,
    check_positive,
    check_probability,
    check_tensor,
    foldable,
)
from ..ops.cells import Cell
from ..ops.dropout import dropout_rows
from ..ops.layout import Layout, padded
from ..ops.recurrence import recurrence

_KINDS = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


def weight_names(layer: int) -> list[list[str]]:
    """Those of each direction's parameters."""
    return [[f"{kind}_l{layer}{suffix}" for kind in _KINDS] for suffix in ("", "_reverse")]


class Bidirectional(nn.Module):
    """What `BiLSTM` and `BiGRU` share, which is all but their cell."""

    _cell: ClassVar[Cell]

    def __init__(
        self, input_size: int, hidden_size: int, num_layers: int = 1, dropout: float = 0.0
    ) -> None:
        super().__init__()
        check_positive(input_size=input_size, hidden_size=hidden_size, num_layers=num_layers)
        check_probability(dropout=dropout)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.num_layers, self.dropout = num_layers, dropout
        gates = self._cell.blocks * hidden_size
        for layer in range(num_layers):
            inputs = 2 * hidden_size if layer else input_size
            shapes = ((gates, inputs), (gates, hidden_size), (gates,), (gates,))
            for names in weight_names(layer):
                for name, shape in zip(names, shapes):
                    self.register_parameter(name, nn.Parameter(torch.empty(shape)))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, lengths: Integers | None = None) -> Tensor:
        """x [B, T, I], lengths [B] -> [B, T, 2H], zero at padding."""
        check_tensor("x", x, ("B", "T", "I"))
        return self.on_rows(foldable(x), padded("lengths", lengths, x))

    def on_rows(self, x: Tensor, layout: Layout) -> Tensor:
        """[..., I] -> [..., 2H] in any layout. Internal: the models' way in."""
        for layer in range(self.num_layers):
            if layer and self.training:
                x = dropout_rows(x, self.dropout)
            x = self._layer(layer, x, layout)
        return x

    def _layer(self, layer: int, x: Tensor, layout: Layout) -> Tensor:
        weights = [[getattr(self, name) for name in names] for names in weight_names(layer)]
        return recurrence(self._cell, x, layout, weights, final_states=False)[0]

    def extra_repr(self) -> str:
        sizes = f"{self.input_size}, {self.hidden_size}"
        return f"{sizes}, num_layers={self.num_layers}, dropout={self.dropout}"
