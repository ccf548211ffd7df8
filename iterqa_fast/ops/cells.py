"""What the wiring knows of each recurrent cell."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from iterqa_kernels import contract

from ..reference.recurrence import Step, gru_cell, lstm_cell


class Cell(NamedTuple):
    name: str  # of its op
    code: int  # in the contract
    blocks: int  # G: its weights have G * H rows
    state: tuple[str, ...]  # the names of its initial state's parts
    step: Step
    stock: Callable[..., Any]  # torch's own kernel
    onnx_order: tuple[int, ...]  # its blocks, as ONNX's operator has them


LSTM = Cell("lstm", contract.LSTM, 4, ("h0", "c0"), lstm_cell, torch.lstm, (0, 3, 1, 2))
GRU = Cell("gru", contract.GRU, 3, ("h0",), gru_cell, torch.gru, (1, 0, 2))
CELLS = {cell.code: cell for cell in (LSTM, GRU)}
