"""A run that was damaged or edited gives an error that names the file, never other answers."""

import json
import shutil

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.errors import InputError
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.record import Record
from tests.commands import read_json, refusal


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


def change_first_tensor(run, name, change):
    folder = RunFolder(run)
    tensors = folder.read_tensors(name)
    record = Record(**folder.read_record(name))
    tensors[min(tensors)] = change(tensors[min(tensors)])
    folder.write_tensors(name, tensors, record)


def with_one_nan(tensor):
    return tensor.flatten().index_fill(0, torch.tensor(3), torch.nan).view_as(tensor)


@pytest.mark.parametrize(
    "name", ["config.json", "vocabulary.json", "vectors.safetensors", "best.safetensors"]
)
def test_a_cut_off_file(run, name):
    (run / name).write_bytes((run / name).read_bytes()[:-20])
    with pytest.raises(InputError, match=f"{name} is damaged"):
        iq.load(run)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("best", with_one_nan),
        ("best", lambda tensor: tensor[:1]),
        ("latest", with_one_nan),
        ("latest", lambda tensor: tensor[:1]),
        ("vectors", with_one_nan),
        ("vectors", lambda matrix: matrix[:, :-1]),
        ("vectors", lambda matrix: matrix[:-1]),
        ("vectors", lambda matrix: matrix[:, 0]),
        ("vectors", lambda matrix: matrix.flip(0)),
        ("vectors", lambda matrix: matrix.bfloat16()),
    ],
)
def test_changed_tensors(run, name, change):
    change_first_tensor(run, f"{name}.safetensors", change)
    with pytest.raises(InputError, match=rf"{name}\.safetensors (is damaged|does not fit)"):
        iq.load(run, weights="latest" if name == "latest" else "best")
    if name != "best":
        assert f"{name}.safetensors is damaged" in refusal("train", "--resume", "--out", run)


@pytest.mark.parametrize("change", [lambda w: w[::-1], lambda w: [*w[1:], 5], len])
def test_a_changed_vocabulary(run, change):
    words = read_json(run / "vocabulary.json")
    (run / "vocabulary.json").write_text(json.dumps(change(words)))
    with pytest.raises(InputError, match=r"vocabulary\.json is damaged"):
        iq.load(run)


@pytest.mark.parametrize(
    "change",
    [
        {"model": []},
        {"model": "ensemble", "members": []},
        {"options": None},
        {"options": {"dropout": 7}},
        {"options": {"hidden_size": 100_000}},
        {"options": {"hidden_size": 9}},
        {"settings": {"batch_size": 0}},
        {"tokenizer": 5},
        {"max_answer_tokens": 0},
        {"no_answer": True},
        {"data": {"train": 5}},
        {"fingerprints": 5},
        {"format_version": "2"},
    ],
    ids=repr,
)
def test_an_impossible_config(run, change):
    (run / "config.json").write_text(json.dumps(read_json(run / "config.json") | change))
    with pytest.raises(InputError, match=r"config\.json"):
        iq.load(run)
    assert "config.json" in refusal("train", "--resume", "--out", run)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model": "qanet"}, "model 'qanet'"),
        ({"options": {"heads": 8}}, "option 'heads'"),
        ({"settings": {"colour": 1}}, "setting 'colour'"),
        ({"tokenizer": "bpe"}, "tokenizer 'bpe'"),
    ],
)
def test_a_run_of_a_later_release_is_not_called_damaged(run, change, named):
    config = read_json(run / "config.json")
    member = config | change
    for stored in (member, config | {"model": "ensemble", "members": [member]}):
        (run / "config.json").write_text(json.dumps(stored))
        with pytest.raises(InputError, match=f"config.json names the {named}, which this release"):
            iq.load(run)


def test_other_faults_of_a_folder(run, tmp_path):
    with pytest.raises(InputError, match="not a run folder"):
        iq.load(tmp_path)
    (run / "metrics.jsonl").write_text("5\n")
    assert "metrics.jsonl is damaged" in refusal("train", "--resume", "--out", run)
    (run / "vectors.safetensors").unlink()
    with pytest.raises(InputError, match=r"vectors\.safetensors is missing"):
        iq.load(run)
    for text, message in [
        ('{"format_version": 3}', "version 3.*Upgrade"),
        ("[" * 10**5, "damaged"),
    ]:
        (run / "config.json").write_text(text)
        with pytest.raises(InputError, match=message):
            iq.load(run)
