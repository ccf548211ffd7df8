"""Match-LSTM with Hong and Wan's bilinear pointer."""

from torch import Tensor

from ..nn import BiLSTM, MatchLSTM
from ..ops.layout import Ragged
from .pointer import Pointer
from .reader import Config, Maps, Reader


class MatchLSTMReader(Reader):
    def __init__(self, word_vectors: Tensor, config: Config) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        self.encoder = BiLSTM(self.input_size, hidden)
        self.matcher = MatchLSTM(2 * hidden, hidden)
        self.pointer = Pointer(2 * hidden)

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p = self.drop(self.encoder.on_rows(p, at_p.layout), at_p)
        q = self.drop(self.encoder.on_rows(q, at_q.layout), at_q)
        r, alpha = self.matcher.on_rows(p, q, at_p.layout, at_q.layout, maps is not None)
        if maps is not None:
            maps["forward"], maps["backward"] = alpha.unbind(2)
        return self.pointer(self.drop(r, at_p), q, at_p.layout, at_q.layout)
