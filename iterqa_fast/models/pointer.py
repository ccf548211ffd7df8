"""A two-step pointer with bilinear scores, whose end depends on its start."""

import torch
from torch import Tensor, nn

from ..ops.layout import Layout
from ..ops.pooling import pool_rows, score_rows


class Pointer(nn.Module):
    """Scores every row against a state pooled from the question, for the start; feeds the
    attended rows to an LSTM cell; and scores again, for the end."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.question_query = nn.Parameter(torch.zeros(1, width))
        self.to_start = nn.Linear(width, width)
        self.cell = nn.LSTMCell(width, width)
        self.to_end = nn.Linear(width, width)

    def forward(self, p: Tensor, q: Tensor, p_layout: Layout, q_layout: Layout) -> Tensor:
        """p [Rp, D], q [Rq, D] -> start and end logits [Rp, 2]."""
        _, state = pool_rows(q, q_layout, self.question_query.expand(q_layout.batch, -1))
        start, attended = pool_rows(p, p_layout, self.to_start(state))
        state, _ = self.cell(attended, (state, state))
        end = score_rows(p, p_layout, self.to_end(state))
        return torch.stack([start, end], 1)
