"""Match-LSTM with Hong and Wan's bilinear pointer."""

import torch
from torch import Tensor

from ..nn import BiLSTM, MatchLSTM
from ..ops.layout import Ragged
from .config import Config
from .pointer import Pointer
from .reader import Maps, SpanModel


@torch.no_grad()
def _start_by_matching(matcher: MatchLSTM) -> None:
    """Make the first attention peak where Q_j is most like P_i, so that it finds shared words.

    Its units come in pairs: tanh(b + d) + tanh(b - d), for d = W (Q_j - P_i), is greatest at d = 0.
    """
    hidden, width = matcher.hidden_size, matcher.input_size
    w = torch.randn(2, (hidden + 1) // 2, width) * 2.5 / width**0.5
    w = torch.cat([w, -w], 1)[:, :hidden]
    matcher.weight_q.view(2, 5, hidden, width)[:, 4] = w
    matcher.weight_p.view(2, 5, hidden, width)[:, 4] = -w
    matcher.bias.view(2, 5, hidden)[:, 4] = 0.66  # where tanh curves most
    matcher.weight_score.fill_(4 / hidden**0.5)


class MatchLSTMReader(SpanModel):
    def __init__(self, word_vectors: Tensor, config: Config) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        self.encoder = BiLSTM(self.input_size, hidden)
        self.matcher = MatchLSTM(2 * hidden, hidden)
        _start_by_matching(self.matcher)
        self.pointer = Pointer(2 * hidden)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p = self.drop(self.encoder.on_rows(p, at_p.layout), at_p)
        q = self.drop(self.encoder.on_rows(q, at_q.layout), at_q)
        r, alpha = self.matcher.on_rows(p, q, at_p.layout, at_q.layout, maps is not None)
        if maps is not None:
            maps["forward"], maps["backward"] = alpha.unbind(2)
        return self.pointer(self.drop(r, at_p), q, at_p.layout, at_q.layout)
