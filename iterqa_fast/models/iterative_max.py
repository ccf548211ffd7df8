"""Our strongest reader: residual rounds of co-attention, whose keys see every lower layer."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..nn import BiLSTM
from ..ops.attention import attention_rows, weights_of_rows
from ..ops.interaction import interaction
from ..ops.layout import Layout, Ragged
from ..ops.pair import stacked
from .config import Config
from .pair import Pair
from .pointer import Pointer
from .reader import Maps, SpanModel


@dataclass(frozen=True)
class MaxConfig(Config):
    rounds: int = 2
    deep_keys: bool = True  # attention compares the inputs and all lower layers, not just the last
    self_attention: bool = False  # a last round in which the passage attends to itself


class Round(nn.Module):
    """Makes a round's keys, and reads each row again beside the context that it attended to."""

    def __init__(self, seen: int, keys: int, hidden: int) -> None:
        super().__init__()
        self.keys = nn.Linear(seen, keys, bias=False)
        self.fuse = nn.Linear(6 * hidden, 2 * hidden)
        self.encoder = BiLSTM(2 * hidden, hidden)

    def forward(self, x: Tensor, contexts: tuple[Tensor, ...], layout: Layout) -> Tensor:
        """`contexts` has one block of rows for each text in x."""
        fused = self.fuse(interaction(x, *contexts)).relu()
        return self.encoder.on_rows(fused, layout)


class IterativeMax(SpanModel):
    """Both texts pass through the same layers, as the rows of one matrix."""

    config: MaxConfig

    def __init__(self, word_vectors: Tensor, config: MaxConfig) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size

        def seen(below: int) -> int:
            return self.input_size + (below + 1) * 2 * hidden if config.deep_keys else 2 * hidden

        self.encoder = BiLSTM(self.input_size, hidden)
        self.rounds = nn.ModuleList(Round(seen(k), hidden, hidden) for k in range(config.rounds))
        if config.self_attention:
            self.self_round = Round(seen(config.rounds), 2 * hidden, hidden)
        self.pointer = Pointer(2 * hidden)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        return self.read_pair(torch.cat([p, q]), Pair(at_p, at_q, *stacked(at_p, at_q)), maps)

    def read_pair(self, x: Tensor, pair: Pair, maps: Maps) -> Tensor:
        config, at_p, layouts = self.config, pair.at_p, (pair.at_p.layout, pair.at_q.layout)
        rate = config.dropout if self.training else 0.0
        seen, total = x, self.encoder.on_rows(x, pair.layout)
        x = pair.drop(total, rate, config.dropout_per_text)
        for number, round_ in enumerate(self.rounds, start=1):
            assert isinstance(round_, Round)
            seen = torch.cat([seen, x], 1) if config.deep_keys else x
            keys = round_.keys(seen).relu()
            if maps is not None:
                maps[f"round {number}"] = weights_of_rows(*pair.split(keys), *layouts)[0]
            total = total + round_(x, pair.attend(keys, x), pair.layout)
            x = pair.drop(total, rate, config.dropout_per_text)
        p, q = pair.split(x)
        if config.self_attention:
            seen = torch.cat([pair.split(seen)[0], p], 1) if config.deep_keys else p
            # With the same keys on both sides, each token would attend mostly to itself.
            queries, keys = self.self_round.keys(seen).chunk(2, 1)
            scale = config.hidden_size**-0.25
            context, _, _ = attention_rows(
                queries, keys, at_p.layout, at_p.layout, q_values=p, scale=scale, both=False
            )
            p = self.drop(pair.split(total)[0] + self.self_round(p, (context,), at_p.layout), at_p)
        return self.pointer(p, q, *layouts)
