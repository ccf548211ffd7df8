"""A BiDAF in stock PyTorch, trained before and after the one line `iq.accelerate(model)`.

    python examples/accelerate_bidaf.py

The model knows nothing of iterqa_fast. Its batches are random, with SQuAD's lengths.
"""

import argparse
import copy
import math
import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import iterqa_fast as iq

PAD = 0
VOCABULARY = 5000


def masked_softmax(scores: Tensor, mask: Tensor, dim: int) -> Tensor:
    return scores.masked_fill(~mask, -1e30).softmax(dim)


class Highway(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.gate = nn.Linear(size, size)
        self.transform = nn.Linear(size, size)

    def forward(self, x: Tensor) -> Tensor:
        gate = self.gate(x).sigmoid()
        return gate * self.transform(x).relu() + (1 - gate) * x


class Encoder(nn.Module):
    """Sort, pack, run a bi-LSTM, unpack, unsort. Without `pack`, padding is read as input."""

    def __init__(self, inputs: int, hidden: int, layers: int, dropout: float, pack: bool) -> None:
        super().__init__()
        self.pack = pack
        between = dropout if layers > 1 else 0.0
        self.lstm = nn.LSTM(
            inputs, hidden, layers, batch_first=True, dropout=between, bidirectional=True
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, lengths: Tensor) -> Tensor:
        self.lstm.flatten_parameters()
        if not self.pack:
            return self.dropout(self.lstm(x)[0])
        lengths, order = lengths.sort(descending=True)
        packed, _ = self.lstm(pack_padded_sequence(x[order], lengths.cpu(), batch_first=True))
        y, _ = pad_packed_sequence(packed, batch_first=True, total_length=x.size(1))
        return self.dropout(y[order.argsort()])


class AttentionFlow(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.passage_score = nn.Linear(size, 1, bias=False)
        self.question_score = nn.Linear(size, 1, bias=False)
        self.product_weight = nn.Parameter(torch.randn(size) / math.sqrt(size))

    def forward(self, p: Tensor, q: Tensor, p_mask: Tensor, q_mask: Tensor) -> Tensor:
        scores = torch.bmm(p * self.product_weight, q.transpose(1, 2))
        scores = scores + self.passage_score(p) + self.question_score(q).transpose(1, 2)
        scores = scores.masked_fill(~q_mask.unsqueeze(1), -1e30)
        a = torch.bmm(scores.softmax(2), q)
        b = torch.bmm(masked_softmax(scores.max(2).values, p_mask, 1).unsqueeze(1), p)
        return torch.cat([p, a, p * a, p * b], dim=2)


class BiDAF(nn.Module):
    """Seo et al.'s reader, over frozen word vectors and without characters."""

    def __init__(self, hidden: int = 100, dropout: float = 0.2, pack: bool = True) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, hidden, padding_idx=PAD).requires_grad_(False)
        self.highway = nn.Sequential(nn.Dropout(dropout), Highway(hidden), Highway(hidden))
        self.context = Encoder(hidden, hidden, 1, dropout, pack)
        self.attention = AttentionFlow(2 * hidden)
        self.modeling = Encoder(8 * hidden, hidden, 2, dropout, pack)
        self.end_modeling = Encoder(2 * hidden, hidden, 1, dropout, pack)
        self.from_attention = nn.Linear(8 * hidden, 2, bias=False)
        self.start = nn.Linear(2 * hidden, 1, bias=False)
        self.end = nn.Linear(2 * hidden, 1, bias=False)

    def forward(self, passages: Tensor, questions: Tensor) -> tuple[Tensor, Tensor]:
        """Word ids [B, M] and [B, N] -> start and end logits [B, M]."""
        p_mask, q_mask = passages != PAD, questions != PAD
        p_lengths, q_lengths = p_mask.sum(1), q_mask.sum(1)
        p = self.context(self.highway(self.embedding(passages)), p_lengths)
        q = self.context(self.highway(self.embedding(questions)), q_lengths)
        g = self.attention(p, q, p_mask, q_mask)
        m = self.modeling(g, p_lengths)
        m_end = self.end_modeling(m, p_lengths)
        logits = self.from_attention(g) + torch.cat([self.start(m), self.end(m_end)], dim=2)
        start, end = logits.masked_fill(~p_mask.unsqueeze(2), -1e30).unbind(2)
        return start, end


class Batch(NamedTuple):
    passages: Tensor
    questions: Tensor
    starts: Tensor
    ends: Tensor


def make_batch(seed: int, size: int = 32, longest: int = 300, device: str = "cpu") -> Batch:
    """Random words and answers. Passages have a median of 131 tokens, and questions of 11."""
    generator = torch.Generator().manual_seed(seed)

    def texts(median: int, sigma: float, limit: int) -> tuple[Tensor, Tensor]:
        lengths = torch.empty(size).log_normal_(math.log(median), sigma, generator=generator)
        lengths = lengths.round().long().clamp(1, limit)
        words = torch.randint(1, VOCABULARY, (size, int(lengths.max())), generator=generator)
        return words.masked_fill(torch.arange(words.size(1)) >= lengths[:, None], PAD), lengths

    (passages, lengths), (questions, _) = texts(131, 0.41, longest), texts(11, 0.32, 30)
    starts = (torch.rand(size, generator=generator) * lengths).long()
    ends = torch.minimum(starts + 2, lengths - 1)
    return Batch(*(x.to(device) for x in (passages, questions, starts, ends)))


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer, batch: Batch) -> Tensor:
    """Forward, backward, clipping and the update. Returns the loss."""
    optimizer.zero_grad()
    start, end = model(batch.passages, batch.questions)
    loss = F.cross_entropy(start, batch.starts) + F.cross_entropy(end, batch.ends)
    loss.backward()
    nn.utils.clip_grad_norm_(model.parameters(), 5.0)
    optimizer.step()
    return loss.detach()


def train(name: str, model: nn.Module, batches: list[Batch]) -> float:
    """Print the losses, and return the median seconds of a step after the first."""
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    losses, seconds = [], []
    for batch in batches:
        began = time.perf_counter()
        losses.append(train_step(model, optimizer, batch).item())  # .item() waits for a GPU
        seconds.append(time.perf_counter() - began)
    median = statistics.median(seconds[1:] or seconds)
    print(f"{name:12}{median * 1e3:8.1f} ms a step; losses", *(f"{x:.4f}" for x in losses))
    return median


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description="Train a stock BiDAF, then an accelerated copy.")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    options = parser.parse_args(arguments)
    if min(options.steps, options.batch_size) < 1:
        parser.error("--steps and --batch-size must be at least 1")

    torch.manual_seed(0)
    stock = BiDAF(dropout=0.0)  # so that the two runs' losses can be compared
    fast = copy.deepcopy(stock)
    print(iq.accelerate(fast))

    size, device = options.batch_size, options.device
    batches = [make_batch(seed, size, device=device) for seed in range(options.steps)]
    before = train("stock", stock.to(device), batches)
    after = train("accelerated", fast.to(device), batches)
    print(f"{before / after:.1f} times as fast on {device}")


if __name__ == "__main__":
    main()
