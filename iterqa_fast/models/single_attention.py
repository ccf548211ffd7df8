"""Henighan's ablation: the iterative network's three stages of LSTMs, with one attention."""

from torch import Tensor, nn

from ..ops.layout import Ragged
from .iterative import PaperConfig, paper_bilstm, question_twin
from .reader import Maps, SpanModel, attend_and_join


class SingleAttention(SpanModel):
    def __init__(self, word_vectors: Tensor, config: PaperConfig) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        self.passage_encoder = paper_bilstm(self.input_size, hidden)
        self.question_encoder = question_twin(self.passage_encoder, config)
        self.mixer = paper_bilstm(4 * hidden, hidden)
        self.decoder = paper_bilstm(2 * hidden, hidden)
        self.output = nn.Linear(2 * hidden, 2, bias=False)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p = self.passage_encoder.on_rows(p, at_p.layout)
        q = self.question_encoder.on_rows(q, at_q.layout)
        p, _ = attend_and_join(p, q, at_p, at_q, maps)
        p = self.mixer.on_rows(self.drop(p, at_p), at_p.layout)
        p = self.decoder.on_rows(self.drop(p, at_p), at_p.layout)
        return self.output(self.drop(p, at_p))
