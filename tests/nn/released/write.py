"""Pickles modules whole, with their results. Run it with a release installed, and name the file:

python tests/nn/released/write.py tests/nn/released/e1f4485.pt.gz
"""

import gzip
import io
import sys
from pathlib import Path

import torch
from torch import nn

import iterqa_fast as iq
from tests.nn.released.tagger import Tagger


def later_layers(p, lengths):
    """What the second release added."""
    dropping, tried = Tagger(), Tagger()
    iq.accelerate(dropping, dropout=True)
    iq.accelerate(tried, trial=lambda: tried(p).sum())
    layers = {
        "dropout=True": (dropping, (p,)),
        "trial": (tried, (p,)),
        "Dropout": (nn.Sequential(iq.nn.Dropout(), iq.nn.BiGRU(4, 2)), (p,)),
    }
    for name in ("LSTM", "GRU", "BiLSTM", "BiGRU"):
        inputs = (p, lengths) if name.startswith("Bi") else (p,)
        layers[name] = getattr(iq.nn, name)(4, 2, 2), inputs
        layers[f"int8 {name}"] = getattr(iq.nn, name)(4, 2, 2), inputs
        iq.quantize(layers[f"int8 {name}"][0])
    return layers


def main(path):
    torch.manual_seed(0)
    p, q = torch.randn(2, 5, 4), torch.randn(2, 3, 4)
    p_lengths, q_lengths = torch.tensor([5, 3]), torch.tensor([2, 3])
    masks = torch.arange(5) < p_lengths[:, None], torch.arange(3) < q_lengths[:, None]
    batch = torch.randint(9, (2, 5)), p_lengths, torch.randint(9, (2, 3)), q_lengths
    accelerated = nn.Sequential(nn.LSTM(4, 2, 2, bidirectional=True))
    report = iq.accelerate(accelerated)
    calls = {
        "accelerated": (accelerated, (p,)),
        "LSTM": (iq.nn.LSTM(4, 2), (p,)),
        "BiLSTM": (iq.nn.BiLSTM(4, 2, 2), (p, p_lengths)),
        "CoAttention": (iq.nn.CoAttention(second_level=True), (p, q, *masks)),
        "BiDAFAttention": (iq.nn.BiDAFAttention(4, bias=True), (p, q, *masks)),
        "MatchLSTM": (iq.nn.MatchLSTM(4, 2), (p, q, p_lengths, q_lengths)),
    }
    for name in iq.models.NAMES:
        calls[name] = iq.models.build(name, torch.randn(9, 4), hidden_size=2), batch
    if hasattr(iq, "quantize"):
        calls |= later_layers(p, p_lengths)
    with torch.no_grad():
        cases = {name: (m.eval(), inputs, m(*inputs)) for name, (m, inputs) in calls.items()}
    file = io.BytesIO()
    torch.save((cases, report), file)
    Path(path).write_bytes(gzip.compress(file.getvalue(), mtime=0))


if __name__ == "__main__":
    main(sys.argv[1])
