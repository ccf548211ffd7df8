"""Hong and Wan's baseline: dot-product attention, one more bi-LSTM, linear start and end."""

from torch import Tensor, nn

from ..nn import BiLSTM
from ..ops.layout import Ragged
from .config import Config
from .reader import Maps, SpanModel, attend_and_join


class Baseline(SpanModel):
    def __init__(self, word_vectors: Tensor, config: Config) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        self.encoder = BiLSTM(self.input_size, hidden)
        self.decoder = BiLSTM(4 * hidden, hidden)
        self.output = nn.Linear(2 * hidden, 2, bias=False)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p, q = self.encoder.on_rows(p, at_p.layout), self.encoder.on_rows(q, at_q.layout)
        p, _ = attend_and_join(p, q, at_p, at_q, maps)
        p = self.decoder.on_rows(self.drop(p, at_p), at_p.layout)
        return self.output(self.drop(p, at_p))
