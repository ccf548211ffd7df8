"""Runs that earlier releases trained. Each folder's make.py tells how its files were made."""

import shutil
from pathlib import Path

import pytest

import iterqa_fast as iq
from iterqa_fast.data import read_examples
from tests.commands import iterqa, metrics, read_json, refusal, tensors

FORMAT_1, FORMAT_2 = (Path(__file__).with_name(f"format-{number}") for number in (1, 2))

pytestmark = pytest.mark.usefixtures("files")  # for its cache
both_formats = pytest.mark.parametrize("stored", [FORMAT_1, FORMAT_2], ids=lambda path: path.name)


def data_of(stored):
    return ["--train", stored / "train.jsonl", "--dev", stored / "dev.jsonl", "--device", "cpu"]


@both_formats
def test_it_answers_as_it_did(stored):
    reader = iq.load(stored / "run", device="cpu")
    expected = read_json(stored / "answers.json")
    for example in read_examples(stored / "dev.jsonl")[0]:
        answer = reader.answer(example.question, example.context, abstain=False)
        then = expected[example.id]
        assert vars(answer) == then | {"score": pytest.approx(then["score"], rel=1e-4)}


def test_it_abstains_as_it_did():
    threshold = read_json(FORMAT_2 / "run/summary.json")["no_answer_threshold"]
    assert iq.load(FORMAT_2 / "run", device="cpu").no_answer_threshold == threshold


@both_formats
@pytest.mark.parametrize("with_vectors", [False, True])
def test_it_resumes_to_its_end_and_keeps_its_config(tmp_path, stored, with_vectors):
    run = shutil.copytree(stored / "run", tmp_path / "run")
    vectors = ["--vectors", stored / "vectors.txt"] * with_vectors
    output = iterqa("train", "--resume", *data_of(stored), *vectors, "--out", run)
    assert "Resuming after step" in output
    assert "the --train data gives other labels" in output
    assert ("the --dev data gives other labels" in output) == (stored == FORMAT_1)
    assert len(metrics(run, "epoch")) == 2
    before, after = tensors(stored / "run"), tensors(run)
    weights = [name for name in before if name.startswith("trainer/weight/")]
    # A few more steps move the weights a little. A fresh start would leave them far apart.
    assert 1e-4 < max((after[name] - before[name]).abs().max() for name in weights) < 0.05
    before, after = (read_json(folder / "config.json") for folder in (stored / "run", run))
    assert after | {"data": None} == before | {"data": None}


def test_it_ends_even_if_it_is_now_past_its_last_step(tmp_path):
    run = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    fewer = tmp_path / "fewer.jsonl"
    fewer.write_text((FORMAT_2 / "train.jsonl").read_text().replace('"text": "2', '"text": "9'))
    output = iterqa("train", "--resume", *data_of(FORMAT_2), "--train", fewer, "--out", run)
    assert "Saved to" in output
    assert [row["step"] for row in metrics(run, "epoch")] == [6, 7]


def test_it_does_not_resume_on_other_questions(tmp_path):
    run = shutil.copytree(FORMAT_2 / "run", tmp_path / "run")
    assert "--train data differs" in refusal("train", "--resume", *data_of(FORMAT_1), "--out", run)


def test_fine_tuning_format_1_makes_a_run_of_todays_format(tmp_path):
    flags = ["--from", FORMAT_1 / "run", "--holdout", 0.25, "--max-passage-tokens", 20]
    data = data_of(FORMAT_1)
    assert "18 train" in iterqa("train", *data, *flags, "--epochs", 1, "--out", tmp_path / "new")
    config = read_json(tmp_path / "new/config.json")
    assert (config["format_version"], config["tokenizer"]) == (2, "folded")
    held_out = (run / "holdout.jsonl" for run in (FORMAT_1 / "run", tmp_path / "new"))
    old, new = (read_examples(path)[0][0] for path in held_out)
    assert old.answers[0].start < len("In 1915") < new.answers[0].start

    members = [FORMAT_1 / "run", tmp_path / "new"]
    output = iterqa("ensemble", *members, *data[2:], "--out", tmp_path / "both")
    assert "takes the newest" in output
    assert iq.load(tmp_path / "both").answer("Who?", "Ada").text == "Ada"
