"""A recurrent layer of any cell."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops._dispatch.checks import Integers
from ..ops.scan.op import Cell, check_cell, scan_cells


class Recurrent(nn.Module):
    """Runs `cell(x, state, *context)` over each sequence, as `iq.ops.scan` does.

    A `reverse_cell` runs beside it from each sequence's last token, from the same initial state.
    """

    def __init__(self, cell: Cell, reverse_cell: Cell | None = None) -> None:
        super().__init__()
        check_cell("cell", cell)
        if reverse_cell is not None:
            check_cell("reverse_cell", reverse_cell)
        self.cell, self.reverse_cell = cell, reverse_cell

    def forward(
        self, xs: Any, state: Any, *context: Any, lengths: Integers | None = None
    ) -> tuple[Tensor, Any]:
        """Returns y [B, T, H] and the final state; with two cells [B, T, 2H] and a pair of them."""
        if self.reverse_cell is None:
            return scan_cells([(self.cell, False)], xs, state, context, lengths)[0]
        cells = [(self.cell, False), (self.reverse_cell, True)]
        ys, finals = zip(*scan_cells(cells, xs, state, context, lengths))
        return torch.cat(ys, 2) if ys[0].dim() > 2 else torch.stack(ys, 2), finals
