"""BiDAF as Hong and Wan built it: without characters or highway layers."""

import torch
from torch import Tensor, nn

from ..nn import BiDAFAttention, BiLSTM
from ..ops.layout import Ragged
from .config import Config
from .reader import Maps, SpanModel


class BiDAF(SpanModel):
    def __init__(self, word_vectors: Tensor, config: Config) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        self.encoder = BiLSTM(self.input_size, hidden)
        self.attention = BiDAFAttention(2 * hidden)
        self.modeller = BiLSTM(8 * hidden, hidden, num_layers=2, dropout=config.dropout)
        self.end_modeller = BiLSTM(2 * hidden, hidden)
        # start = linear([G; U]) and end = linear([G; BiLSTM(U)]), without the concatenations
        self.from_g = nn.Linear(8 * hidden, 2, bias=False)
        self.start = nn.Linear(2 * hidden, 1, bias=False)
        self.end = nn.Linear(2 * hidden, 1, bias=False)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p, q = self.encoder.on_rows(p, at_p.layout), self.encoder.on_rows(q, at_q.layout)
        g, weights = self.attention.on_rows(p, q, at_p.layout, at_q.layout, maps is not None)
        if maps is not None:
            maps["round 1"] = weights
        g = self.drop(g, at_p)
        u = self.drop(self.modeller.on_rows(g, at_p.layout), at_p)
        u_end = self.drop(self.end_modeller.on_rows(u, at_p.layout), at_p)
        return self.from_g(g) + torch.cat([self.start(u), self.end(u_end)], 1)
