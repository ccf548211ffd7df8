"""The flags, output and errors of train and analyze."""

from pathlib import Path

import pytest
import torch

import iterqa_fast as iq
from iterqa_fast.data import Example, GoldAnswer, download
from tests.commands import (
    iterqa,
    refusal,
    write_rows,
)


def test_training_says_what_it_does(files, tmp_path, monkeypatch):
    monkeypatch.setattr("iterqa_fast.console._SECONDS_BETWEEN_LINES", 0)
    with iq.use_backend("reference"):
        flags = ["--epochs", 1, "--log-every", 1, "--max-passage-tokens", 20]
        output = iterqa("train", *files.flags, *flags, "--out", tmp_path)
    for part in ["lstm on reference", "covering 100.0%", "loss", "questions/s", "left", "dev F1"]:
        assert part in output
    assert "100 train" in output
    assert "trained on a window of 20 tokens" in output


def test_a_terminal_gets_a_progress_bar(files, tmp_path, monkeypatch):
    monkeypatch.setattr("iterqa_fast.console._SECONDS_BETWEEN_FRAMES", 0)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    output = iterqa("train", *files.flags, "--epochs", 1, "--out", tmp_path)
    assert "━" in output
    assert output.rindex("\x1b[?25h") > output.rindex("\x1b[?25l")  # the cursor is shown again


def test_without_data_flags_it_fetches_all_three_files(files, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "fetch", files._asdict().get)
    output = iterqa("train", "--max-steps", 1, "--hidden-size", 4, "--out", tmp_path)
    assert "100 train, 25 dev" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--model", "bert"], "model must be one of iterative"),
        (["--option", "colour=3"], "colour"),
        (["--dropout", 2], "dropout"),
        (["--demo"], "--demo makes its own data"),
        (["--device", "cuda:99"], "cuda:99 does not exist"),
        (["--config", "absent.toml"], "Cannot read absent.toml"),
        (["--train", "absent.json"], "absent.json"),
        (["--hidden-size", 100_000], "hidden_size must be at most 4,096"),
        (["--rounds", 10**9], "rounds must be at most 100"),
        (["--epochs", 10**400], "below 2**63"),
        (["--learning-rate", 1e300], "below 2**63"),
        (["--option", "rounds=" + "[" * 5000], "nested too deeply"),
        (["--no-answer", "--holdout", 0], "--holdout must be above 0"),
        (["--from", "absent"], "absent is not a run folder"),
    ],
)
def test_a_bad_training_flag_is_one_message_and_leaves_no_folder(files, tmp_path, flags, message):
    assert message in refusal("train", *files.flags, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_file_whose_answers_are_all_absent_is_refused(files, tmp_path):
    example = Example("1", "", "Who?", "Ada", [GoldAnswer("Boris", 0)])
    flags = ["--train", write_rows(tmp_path / "absent.jsonl", [example]), "--out", tmp_path]
    assert "Nothing to train on" in refusal("train", *files.flags, *flags)


@pytest.mark.parametrize(
    "allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: bytearray(2**60)]
)
def test_running_out_of_memory_is_one_message(files, tmp_path, monkeypatch, allocate):
    monkeypatch.setattr(iq.models, "build", lambda *_, **__: allocate())
    assert "out of memory" in refusal("train", *files.flags, "--out", tmp_path)


def test_train_needs_a_folder_that_it_can_write(files):
    assert "--out" in refusal("train", *files.flags)
    assert "Cannot write" in refusal("train", *files.flags, "--out", files.train)


def test_analyze_takes_its_last_argument_as_the_questions(monkeypatch):
    calls = []
    monkeypatch.setattr("iterqa_fast.analysis.analyze", lambda *a, **k: calls.append((a, k)))
    iterqa("analyze", "a", "b", "dev.json", "--out", "pictures", "--example", "q1")
    assert calls == [
        (
            (["a", "b"], "dev.json", Path("pictures")),
            {"model": None, "example_id": "q1", "device": None},
        )
    ]
    assert "then a file" in refusal("analyze", "a", "--out", "pictures")
