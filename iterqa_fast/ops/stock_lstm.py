"""The variable-length LSTM on torch's own kernels, for the calls that ours do not serve.

Both functions take the arguments of the reference, with zeros as padding.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from ..reference import lstm as reference
from ..reference.lstm import Weights
from ..reference.masking import length_mask, zero_padding


def _reversed_within(x: Tensor, lengths: Tensor) -> Tensor:
    t = torch.arange(x.shape[1], device=x.device)
    source = torch.where(t < lengths[:, None], lengths[:, None] - 1 - t, t)
    return x[torch.arange(x.shape[0], device=x.device)[:, None], source]


def padded(
    x: Tensor, lengths: Tensor, weights: Sequence[Weights], h0: Tensor, c0: Tensor
) -> Tensor:
    """y alone, from one padded call for each direction. Never waits for the host."""
    if x.numel() == 0:
        return reference.lstm(x, lengths, weights, h0, c0)[0]
    ys = []
    for k, direction in enumerate(weights):
        state = (h0[k : k + 1].contiguous(), c0[k : k + 1].contiguous())
        tokens = _reversed_within(x, lengths) if k else x
        biased, train = len(direction) == 4, torch.is_grad_enabled()
        y = torch.lstm(tokens, state, list(direction), biased, 1, 0.0, train, False, True)[0]
        ys.append(_reversed_within(y, lengths) if k else y)
    return zero_padding(torch.cat(ys, -1), length_mask(lengths, x.shape[1]))


def packed(
    x: Tensor, lengths: Tensor, weights: Sequence[Weights], h0: Tensor, c0: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """y and the final states, which only a packed call gives. Reads the lengths on the host."""
    if x.numel() == 0:
        return reference.lstm(x, lengths, weights, h0, c0)
    pack = pack_padded_sequence(x, lengths.clamp(min=1).cpu(), True, enforce_sorted=False)
    data, sizes, order, inverse = pack
    state = (h0[:, order], c0[:, order])
    flat = [w for direction in weights for w in direction]
    biased, train, both = len(weights[0]) == 4, torch.is_grad_enabled(), len(weights) == 2
    data, hn, cn = torch.lstm(data, sizes, state, flat, biased, 1, 0.0, train, both)
    pack = PackedSequence(data, sizes, order, inverse)
    y, _ = pad_packed_sequence(pack, batch_first=True, total_length=x.shape[1])
    empty = (lengths == 0)[:, None]
    y = zero_padding(y, length_mask(lengths, x.shape[1]))
    return y, torch.where(empty, h0, hn[:, inverse]), torch.where(empty, c0, cn[:, inverse])
