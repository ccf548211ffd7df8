"""Modules that each release pickled whole, with the results that it gave for them."""

import copy
import functools
import gzip
from pathlib import Path

import pytest
import torch

import iterqa_fast as iq
from tests.nn.released.tagger import Tagger

LAYERS = ["accelerated", "LSTM", "BiLSTM", "CoAttention", "BiDAFAttention", "MatchLSTM"]


@functools.cache
def released(commit):
    with gzip.open(Path(__file__).parent / "released" / f"{commit}.pt.gz") as file:
        return torch.load(file, weights_only=False)[0]


@pytest.mark.filterwarnings("ignore:This model reads characters")
@pytest.mark.parametrize("commit", ["e1f4485", "c8b22af"])
def test_every_layer_and_model_gives_its_results_on_the_kernels(commit):
    cases = released(commit)
    assert {*LAYERS, "iterative", "bidaf"} < cases.keys()
    for name, (module, inputs, results) in cases.items():
        with iq.ops.record_backends() as used:
            torch.testing.assert_close(module(*inputs), results, msg=name)
        assert name == "trial" or any("cpu" in backends for backends in used.values()), name

    model = copy.deepcopy(cases["accelerated"][0])
    assert iq.restore(model).converted == ["0"]
    assert type(model[0]) is torch.nn.LSTM


def test_a_model_saved_after_dropout_true_has_its_own_class_and_keeps_our_dropout():
    model, inputs, _ = copy.deepcopy(released("c8b22af")["dropout=True"])
    assert type(model) is Tagger
    with iq.ops.record_backends() as used:
        model.train()(*inputs).sum().backward()
    assert used == {"gru": {"cpu"}, "dropout": {"cpu"}}
    assert iq.restore(model).converted == ["rnn", "drop"]
