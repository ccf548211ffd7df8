"""Readers in stock PyTorch, in the two styles of published ones, for timing `iq.accelerate`.

Each reads frozen word vectors, has one dot-product attention, and drops out before every layer.
They take word ids [B, M] and [B, N], and return start and end logits [B, M].
"""

from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from examples.accelerate_bidaf import PAD, VOCABULARY, masked_softmax

from .workloads import READER

WIDTH = READER.inputs


def word_vectors() -> nn.Embedding:
    """The padding's vector is not zero either, so a dense layer has no rows to skip."""
    return nn.Embedding(VOCABULARY, WIDTH).requires_grad_(False)


def attended(p: Tensor, q: Tensor, q_mask: Tensor) -> Tensor:
    """For each passage token, the question's tokens weighted by their products with it."""
    return masked_softmax(p.bmm(q.transpose(1, 2)), q_mask.unsqueeze(1), 2).bmm(q)


class DenseStack(nn.Module):
    """Time-major layers that read the padding too, with their outputs concatenated, as DrQA's."""

    def __init__(self, kind: type[nn.RNNBase], hidden: int, layers: int, dropout: float) -> None:
        super().__init__()
        self.dropout = dropout
        widths = [WIDTH] + [2 * hidden] * (layers - 1)
        self.rnns = nn.ModuleList(kind(width, hidden, bidirectional=True) for width in widths)

    def forward(self, x: Tensor) -> Tensor:
        x, outputs = x.transpose(0, 1), []
        for rnn in self.rnns:
            x, _ = rnn(F.dropout(x, self.dropout, self.training))
            outputs.append(x)
        return torch.cat(outputs, 2).transpose(0, 1)


class DenseReader(nn.Module):
    """A stack of three layers for each text."""

    def __init__(self, kind: type[nn.RNNBase], hidden: int, dropout: float = 0.3) -> None:
        super().__init__()
        self.embedding = word_vectors()
        self.passage = DenseStack(kind, hidden, 3, dropout)
        self.question = DenseStack(kind, hidden, 3, dropout)
        self.output = nn.Linear(2 * 6 * hidden, 2)

    def forward(self, passages: Tensor, questions: Tensor) -> tuple[Tensor, ...]:
        p, q = self.passage(self.embedding(passages)), self.question(self.embedding(questions))
        logits = self.output(torch.cat([p, attended(p, q, questions != PAD)], 2))
        return logits.masked_fill((passages == PAD).unsqueeze(2), -1e30).unbind(2)


class PackedLayer(nn.Module):
    """Drop out, pack, run one layer, and unpack."""

    def __init__(self, kind: type[nn.RNNBase], width: int, hidden: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.rnn = kind(width, hidden, batch_first=True, bidirectional=True)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        pack = pack_padded_sequence(self.dropout(x), lengths, True, enforce_sorted=False)
        return pad_packed_sequence(self.rnn(pack)[0], True, total_length=x.size(1))[0]


class PackedReader(nn.Module):
    """Four layers, as BiDAF's: one for both texts, two after the attention, and one for the end."""

    def __init__(self, kind: type[nn.RNNBase], hidden: int, dropout: float = 0.2) -> None:
        super().__init__()
        self.embedding = word_vectors()
        self.context = PackedLayer(kind, WIDTH, hidden, dropout)
        self.first = PackedLayer(kind, 4 * hidden, hidden, dropout)
        self.second = PackedLayer(kind, 2 * hidden, hidden, dropout)
        self.last = PackedLayer(kind, 2 * hidden, hidden, dropout)
        self.start, self.end = nn.Linear(2 * hidden, 1), nn.Linear(2 * hidden, 1)

    def forward(self, passages: Tensor, questions: Tensor) -> tuple[Tensor, ...]:
        p_mask, q_mask = passages != PAD, questions != PAD
        p_lengths, q_lengths = p_mask.sum(1).cpu(), q_mask.sum(1).cpu()
        p = self.context(self.embedding(passages), p_lengths)
        q = self.context(self.embedding(questions), q_lengths)
        m = self.first(torch.cat([p, attended(p, q, q_mask)], 2), p_lengths)
        m = self.second(m, p_lengths)
        logits = torch.cat([self.start(m), self.end(self.last(m, p_lengths))], 2)
        return logits.masked_fill(~p_mask.unsqueeze(2), -1e30).unbind(2)


READERS: dict[str, Callable[[], nn.Module]] = {
    "dense-lstm": partial(DenseReader, nn.LSTM, 128),
    "dense-gru": partial(DenseReader, nn.GRU, 128),
    "packed-lstm": partial(PackedReader, nn.LSTM, 100),
    "packed-gru": partial(PackedReader, nn.GRU, 80),
}
