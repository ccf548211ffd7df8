"""Layers on the fused kernels. Masks are True, or non-zero, where a token is real."""

from .attention import BiDAFAttention, CoAttention
from .bilstm import BiLSTM
from .lstm import LSTM
from .match_lstm import MatchLSTM

__all__ = ["LSTM", "BiDAFAttention", "BiLSTM", "CoAttention", "MatchLSTM"]
