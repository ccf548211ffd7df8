"""A torch that lacks our private names, and the length of a call's way to its kernel."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.utils.rnn import pack_padded_sequence

import iterqa_fast as iq
import iterqa_kernels

WITHOUT_PRIVATE_NAMES = """
import copy, functools, torch, torch._dynamo
from unittest import mock

with mock.patch("functools.reduce", lambda f, *rest, real=functools.reduce: (
    getattr(None, "gone") if f is getattr and rest[-1] is torch else real(f, *rest)
)):
    import iterqa_fast as iq
from iterqa_fast.ops._dispatch import compat
assert compat._frames is None and compat._list_modes is list

stock = torch.nn.Sequential(torch.nn.Dropout(1e-12), torch.nn.LSTM(4, 3, 2))
ours, x = copy.deepcopy(stock), torch.randn(5, 2, 4)
iq.accelerate(ours, dropout=True)
with iq.ops.record_backends() as used:
    for model in (stock, ours):
        model(x)[0].sum().backward()
assert used == {"lstm": {"cpu"}, "dropout": {"cpu"}}, used
torch.testing.assert_close(*([w.grad for w in m.parameters()] for m in (ours, stock)))
"""


def test_the_layers_import_and_train_where_torch_lacks_the_private_names():
    subprocess.run([sys.executable, "-c", WITHOUT_PRIVATE_NAMES], check=True, timeout=300)


@pytest.mark.parametrize("packs", [False, True])
def test_an_accelerated_lstm_reaches_its_kernel_in_at_most_100_calls(packs):
    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(homes):
            calls.append(frame.f_code.co_name)

    homes = tuple(str(Path(package.__file__).parent) for package in (iq, iterqa_kernels))
    layer, calls = torch.nn.LSTM(4, 3, bidirectional=True), []
    iq.accelerate(layer)
    layer(torch.randn(5, 2, 4))
    x = torch.randn(7, 3, 4)
    x = pack_padded_sequence(x, [2, 7, 4], enforce_sorted=False) if packs else x
    sys.setprofile(note)
    try:
        layer(x)
    finally:
        sys.setprofile(None)
    assert "forward" in calls
    assert len(calls) <= 100, calls
