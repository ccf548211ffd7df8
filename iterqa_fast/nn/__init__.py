"""Layers on the fused kernels. Masks are True, or non-zero, where a token is real."""

from .attention import BiDAFAttention, CoAttention
from .dropout import Dropout
from .match_lstm import MatchLSTM
from .recurrent import Recurrent
from .rnn import GRU, LSTM, BiGRU, BiLSTM

__all__ = [
    "GRU",
    "LSTM",
    "BiDAFAttention",
    "BiGRU",
    "BiLSTM",
    "CoAttention",
    "Dropout",
    "MatchLSTM",
    "Recurrent",
]
