"""R-Net (Wang et al., 2017, "Gated Self-Matching Networks") as a model of your own.

    iterqa train --model examples.r_net:RNet --out runs/r-net

Its gated attention is an ordinary cell, which `iq.nn.Recurrent` turns into one fused loop.
`--option loop=true` runs the same cell in a Python loop, and `python -m bench.r_net` times both.

So that an epoch on SQuAD takes minutes on one core, it departs from the paper:

- Words have no character vectors, and both texts share an encoder of one layer, not three.
- Self-matching scores by dot products. The paper's tanh costs M × M × H for M tokens.
- Layers have 64 units, not 75. Dropout is 0.1, not 0.2, and the optimiser is Adam, not AdaDelta.
- The gated attention starts as a search for shared words, not at random.

B is the batch size, M and N are the padded lengths of passage and question, and D = 2H.
"""

import torch
from torch import Tensor, nn

import iterqa_fast as iq


def masked_softmax(scores: Tensor, mask: Tensor) -> Tensor:
    return scores.masked_fill(~mask, -1e30).softmax(1)


def weighted_sum(weights: Tensor, rows: Tensor) -> Tensor:
    """[B, N] and [B, N, D] -> [B, D]."""
    return torch.bmm(weights.unsqueeze(1), rows).squeeze(1)


def mask_of(ids: Tensor, lengths: Tensor) -> Tensor:
    return torch.arange(ids.shape[1], device=ids.device) < lengths[:, None]


class Gate(nn.Module):
    """Joins a token to the context that it attended to, and lets through what matters of both."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.linear = nn.Linear(2 * width, 2 * width, bias=False)

    def forward(self, token: Tensor, context: Tensor) -> Tensor:
        joined = torch.cat([token, context], -1)
        return self.linear(joined).sigmoid() * joined


class GatedAttentionCell(nn.Module):
    """Reads one passage token: attends to the question, gates, and takes a step of a GRU."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.from_token = nn.Linear(width, hidden)
        self.from_state = nn.Linear(hidden, hidden, bias=False)
        self.score = nn.Linear(hidden, 1, bias=False)
        self.gate = Gate(width)
        self.gru = nn.GRUCell(2 * width, hidden)

    def forward(
        self, token: Tensor, state: Tensor, keys: Tensor, question: Tensor, mask: Tensor
    ) -> Tensor:
        """[B, D], [B, H], and the question's [B, N, H], [B, N, D], [B, N] -> the next state."""
        query = self.from_token(token) + self.from_state(state)
        scores = self.score(torch.tanh(keys + query.unsqueeze(1))).squeeze(2)
        context = weighted_sum(masked_softmax(scores, mask), question)
        return self.gru(self.gate(token, context), state)


@torch.no_grad()
def start_by_matching(to_keys: nn.Linear, cells: list[GatedAttentionCell]) -> None:
    """Makes the first attention peak at the question token that is most like the passage's.

    Units come in pairs, tanh(b + d) + tanh(b - d) for d = W (q - p), which is greatest at d = 0.
    """
    hidden, width = to_keys.weight.shape
    half = torch.randn((hidden + 1) // 2, width) * 2.5 / width**0.5
    to_keys.weight.copy_(torch.cat([half, -half])[:hidden])
    for cell in cells:
        cell.from_token.weight.copy_(-to_keys.weight)
        cell.from_token.bias.fill_(0.66)  # where tanh curves most
        cell.score.weight.fill_(4 / hidden**0.5)


class PythonLoop(nn.Module):
    """What `iq.nn.Recurrent` computes for two cells, as one would write it without that."""

    def __init__(self, cell: nn.Module, reverse_cell: nn.Module) -> None:
        super().__init__()
        self.cell, self.reverse_cell = cell, reverse_cell

    def forward(
        self, xs: Tensor, initial: Tensor, *context: Tensor, lengths: Tensor
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        mask = mask_of(xs, lengths)[:, :, None]
        steps, outputs, finals = list(zip(xs.unbind(1), mask.unbind(1))), [], []
        for cell, order in (self.cell, 1), (self.reverse_cell, -1):
            state, states = initial, []
            for x, real in steps[::order]:
                state = torch.where(real, cell(x, state, *context), state)
                states.append(state)
            outputs.append(torch.stack(states[::order], 1))
            finals.append(state)
        return torch.cat(outputs, 2) * mask, tuple(finals)


class SelfMatching(nn.Module):
    """Lets each token gather evidence from the whole passage."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.to_queries = nn.Linear(width, hidden, bias=False)
        self.to_keys = nn.Linear(width, hidden, bias=False)
        self.gate = Gate(width)
        self.gru = iq.nn.BiGRU(2 * width, hidden)

    def forward(self, p: Tensor, mask: Tensor, lengths: Tensor) -> Tensor:
        queries, keys = self.to_queries(p), self.to_keys(p)
        context, _, _ = iq.ops.attention(
            queries, keys, mask, mask, q_values=p, scale=keys.shape[2] ** -0.5, both=False
        )
        return self.gru(self.gate(p, context), lengths)


class Pointer(nn.Module):
    """Points at the start from a summary of the question, reads what is there, and points again."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.summary_score = nn.Sequential(
            nn.Linear(width, hidden), nn.Tanh(), nn.Linear(hidden, 1, bias=False)
        )
        self.to_keys = nn.Linear(width, hidden, bias=False)
        self.from_state = nn.Linear(width, hidden)
        self.score = nn.Linear(hidden, 1, bias=False)
        self.gru = nn.GRUCell(width, width)

    def forward(
        self, p: Tensor, q: Tensor, p_mask: Tensor, q_mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        keys = self.to_keys(p)

        def point(state: Tensor) -> Tensor:
            return self.score(torch.tanh(keys + self.from_state(state).unsqueeze(1))).squeeze(2)

        state = weighted_sum(masked_softmax(self.summary_score(q).squeeze(2), q_mask), q)
        start = point(state)
        return start, point(self.gru(weighted_sum(masked_softmax(start, p_mask), p), state))


class RNet(nn.Module):
    def __init__(
        self, word_vectors: Tensor, hidden_size: int = 64, dropout: float = 0.1, loop: bool = False
    ) -> None:
        super().__init__()
        hidden, width = hidden_size, 2 * hidden_size
        with_unknown_word = nn.functional.pad(word_vectors, (0, 0, 0, 1))
        self.register_buffer("words", with_unknown_word, persistent=False)
        self.drop = nn.Dropout(dropout)
        self.encoder = iq.nn.BiGRU(word_vectors.shape[1], hidden)
        self.to_keys = nn.Linear(width, hidden, bias=False)
        cells = [GatedAttentionCell(width, hidden) for _ in range(2)]
        start_by_matching(self.to_keys, cells)
        self.matching = (PythonLoop if loop else iq.nn.Recurrent)(*cells)
        self.self_matching = SelfMatching(width, hidden)
        self.pointer = Pointer(width, hidden)

    def encode(self, ids: Tensor, lengths: Tensor) -> Tensor:
        words = nn.functional.embedding(ids, self.words)
        return self.drop(self.encoder(self.drop(words), lengths))

    def forward(
        self, p_ids: Tensor, p_lengths: Tensor, q_ids: Tensor, q_lengths: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Ids [B, M] and [B, N], lengths [B] -> start and end logits [B, M]."""
        p_mask, q_mask = mask_of(p_ids, p_lengths), mask_of(q_ids, q_lengths)
        p, q = self.encode(p_ids, p_lengths), self.encode(q_ids, q_lengths)
        keys = self.to_keys(q)
        p, _ = self.matching(p, torch.zeros_like(keys[:, 0]), keys, q, q_mask, lengths=p_lengths)
        p = self.self_matching(self.drop(p), p_mask, p_lengths)
        return self.pointer(self.drop(p), q, p_mask, q_mask)
