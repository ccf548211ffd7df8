"""The iterative attention network (Henighan): encode, co-attend, re-encode, attend, decode."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..nn import BiLSTM
from ..ops.layout import Ragged
from .config import Config
from .pointer import Pointer
from .reader import Maps, SpanModel, attend_and_join


@dataclass(frozen=True)
class PaperConfig(Config):
    copied_encoders: bool = True  # each question encoder starts as a copy of the passage's


@dataclass(frozen=True)
class IterativeConfig(PaperConfig):
    rounds: int = 2
    shared_encoders: bool = False  # one bi-LSTM for both texts at each stage
    pointer: bool = False  # an end that depends on the start, in place of two dot products


def paper_bilstm(inputs: int, hidden: int) -> BiLSTM:
    """A bi-LSTM with one bias for each direction, and weights that preserve the input's norm."""
    lstm = BiLSTM(inputs, hidden)
    bound = (3 / (inputs + hidden)) ** 0.5
    with torch.no_grad():
        for name, parameter in lstm.named_parameters():
            if name.startswith("bias_hh"):
                parameter.zero_().requires_grad_(False)
            else:
                parameter.uniform_(-bound, bound)
    return lstm


def question_twin(encoder: BiLSTM, config: PaperConfig) -> BiLSTM:
    """The question's encoder for a passage's.

    When the two start alike, the dot product of their outputs finds shared words from the first
    step.
    """
    twin = paper_bilstm(encoder.input_size, encoder.hidden_size)
    if config.copied_encoders:
        twin.load_state_dict(encoder.state_dict())
    return twin


class Iterative(SpanModel):
    def __init__(self, word_vectors: Tensor, config: IterativeConfig) -> None:
        super().__init__(word_vectors, config)
        hidden = config.hidden_size
        widths = [self.input_size] + [4 * hidden] * (config.rounds - 1)
        encoders = [paper_bilstm(width, hidden) for width in widths]
        self.passage_encoders = nn.ModuleList(encoders)
        self.question_encoders = None
        if not config.shared_encoders:
            twins = [question_twin(lstm, config) for lstm in encoders]
            self.question_encoders = nn.ModuleList(twins)
        self.decoder = paper_bilstm(4 * hidden, hidden)
        self.output = (
            Pointer(2 * hidden) if config.pointer else nn.Linear(2 * hidden, 2, bias=False)
        )

    def read(self, p: Tensor, q: Tensor, at_p: Ragged, at_q: Ragged, maps: Maps) -> Tensor:
        p_encoders = self.passage_encoders
        q_encoders = p_encoders if self.question_encoders is None else self.question_encoders
        for k, (p_encoder, q_encoder) in enumerate(zip(p_encoders, q_encoders)):
            assert isinstance(p_encoder, BiLSTM)
            assert isinstance(q_encoder, BiLSTM)
            if k:
                p, q = attend_and_join(p, q, at_p, at_q, maps, both=True)
                p, q = self.drop(p, at_p), self.drop(q, at_q)
            p, q = p_encoder.on_rows(p, at_p.layout), q_encoder.on_rows(q, at_q.layout)
        p, _ = attend_and_join(p, q, at_p, at_q, maps)
        p = self.drop(self.decoder.on_rows(self.drop(p, at_p), at_p.layout), at_p)
        if isinstance(self.output, Pointer):
            return self.output(p, q, at_p.layout, at_q.layout)
        return self.output(p)
