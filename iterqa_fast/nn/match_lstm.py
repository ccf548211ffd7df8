"""Match-LSTM: a bidirectional LSTM over the passage that attends to the question as it reads."""

from typing import Any

import torch
from torch import Tensor, nn

from ..ops._dispatch.checks import Integers, check_positive
from ..ops.layout import Layout
from ..ops.match_lstm import match_lstm, match_lstm_rows


class MatchLSTM(nn.Module):
    """In each direction, at passage position i with previous state h:

        alpha = softmax_j(wᵀ tanh(W_q Q_j + W_p P_i + W_r h + b))
        h, c = LSTMCell([P_i; sum_j alpha_j Q_j], (h, c))

    The parameters stack what multiplies the same vector. A direction has 5H rows in each: the
    cell's gates i, f, g, o, then the attention's W_p, W_q, W_r or b.
    """

    def __init__(self, input_size: int, hidden_size: int) -> None:
        super().__init__()
        check_positive(input_size=input_size, hidden_size=hidden_size)
        self.input_size, self.hidden_size = input_size, hidden_size
        rows = 2 * 5 * hidden_size
        self.weight_p = nn.Parameter(torch.empty(rows, input_size))
        self.weight_q = nn.Parameter(torch.empty(rows, input_size))
        self.weight_h = nn.Parameter(torch.empty(rows, hidden_size))
        self.bias = nn.Parameter(torch.empty(rows))
        self.weight_score = nn.Parameter(torch.empty(2, hidden_size))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.hidden_size**-0.5
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -bound, bound)

    def _weights(self) -> tuple[Tensor, ...]:
        return self.weight_p, self.weight_q, self.weight_h, self.bias, self.weight_score

    def forward(
        self,
        p: Tensor,
        q: Tensor,
        p_lengths: Integers,
        q_lengths: Integers,
        *,
        return_weights: bool = False,
    ) -> Any:
        """p [B, M, I], q [B, N, I] -> [B, M, 2H]; on request also alpha [B, M, 2, N]."""
        weights = self._weights()
        return match_lstm(p, q, p_lengths, q_lengths, weights, return_weights=return_weights)

    def on_rows(
        self, p: Tensor, q: Tensor, p_layout: Layout, q_layout: Layout, return_weights: bool
    ) -> tuple[Tensor, Any]:
        """Rows in any layout -> [Rp, 2H], and alpha or None. Internal: the models' way in."""
        weights = self._weights()
        return match_lstm_rows(p, q, p_layout, q_layout, weights, return_weights=return_weights)

    def extra_repr(self) -> str:
        return f"{self.input_size}, {self.hidden_size}"
