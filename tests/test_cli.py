"""The commands' files, output and errors. tests/training has what they do to run folders."""

import io
import json
import sys
from pathlib import Path

import pytest

import iterqa_fast as iq
from iterqa_fast.data import Example, GoldAnswer, download
from tests.training.helpers import (
    attempt,
    iterqa,
    read_json,
    refusal,
    write_files,
    write_rows,
)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ITERQA_CACHE", str(folder))
        yield write_files(folder)


@pytest.fixture(scope="module")
def run(files):
    path = files.train.with_name("run")
    iterqa("train", *files.flags, "--epochs", 1, "--out", path)
    return path


@pytest.mark.parametrize(
    "command", ["train", "ensemble", "predict", "evaluate", "ask", "analyze", "doctor"]
)
def test_every_command_has_help(command):
    assert command in iterqa("--help")
    assert "Usage" in iterqa(command, "--help")


def test_training_says_what_it_does(files, tmp_path, monkeypatch):
    monkeypatch.setattr("iterqa_fast.training.report._SECONDS_BETWEEN_LINES", 0)
    with iq.use_backend("reference"):
        flags = ["--epochs", 1, "--log-every", 1, "--max-passage-tokens", 20]
        output = iterqa("train", *files.flags, *flags, "--out", tmp_path)
    for part in ["lstm on reference", "covering 100.0%", "loss", "questions/s", "left", "dev F1"]:
        assert part in output
    assert "first 20 tokens, left out of training" in output


def test_a_terminal_gets_a_progress_bar(files, tmp_path, monkeypatch):
    monkeypatch.setattr("iterqa_fast.training.report._SECONDS_BETWEEN_FRAMES", 0)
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
        (["--max-passage-tokens", 1], "Nothing to train on"),
    ],
)
def test_a_bad_training_flag_is_one_message_and_leaves_no_folder(files, tmp_path, flags, message):
    assert message in refusal("train", *files.flags, *flags, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_train_needs_a_folder_that_it_can_write(files):
    assert "--out" in refusal("train", *files.flags)
    assert "Cannot write" in refusal("train", *files.flags, "--out", files.train)


@pytest.mark.parametrize("decoding", ["joint", "separate"])
def test_predict_answers_every_id(run, tmp_path, decoding):
    rows = [
        {"id": 1, "question": "Who?", "context": "Zoë"},
        {"id": "empty", "question": "Who?", "context": ""},
        {"id": "unasked", "question": "", "context": " Ada "},
    ]
    questions, out = tmp_path / "questions.json", tmp_path / "new/answers.json"
    questions.write_text(json.dumps(rows))
    iterqa("predict", run, questions, "--out", out, "--decoding", decoding)
    assert read_json(out) == {"1": "Zoë", "empty": "", "unasked": "Ada"}


def test_predict_refuses_and_loses_nothing(run, files, tmp_path):
    out = tmp_path / "answers.json"
    out.write_text("earlier")
    huge = write_rows(tmp_path / "huge.jsonl", [Example("big", "", "a " * 2000, "Ada")])
    assert "of id 'big'" in refusal("predict", run, huge, "--out", out)
    assert "decoding must be" in refusal("predict", run, files.dev, "--out", out, "--decoding", "x")
    assert "file of questions" in refusal("predict", run, files.dev, "--out", files.dev)
    assert "Cannot write" in refusal("predict", run, files.dev, "--out", tmp_path)
    assert out.read_text() == "earlier"


def test_evaluate_prints_only_json(tmp_path):
    gold = [GoldAnswer("New York", 0)]
    asked = {"a": "Where?", "b": "Where?", "c": "Who?", "d": "Who?"}
    examples = [Example(key, "", question, "New York", gold) for key, question in asked.items()]
    (tmp_path / "answers.json").write_text(json.dumps({"a": "new york", "b": "York", "c": "no"}))
    result = attempt("evaluate", write_rows(tmp_path / "dev", examples), tmp_path / "answers.json")
    scores = json.loads(result.out)
    assert [scores[key] for key in ("exact_match", "f1", "score")] == pytest.approx(
        [25, 125 / 3, 31.25]
    )
    assert scores["by_type"]["where"]["exact_match"] == 50
    assert "scored as zero: 1" in result.err


def test_ask_prints_the_librarys_answers(run, monkeypatch):
    question, context = "Where does Ada live?", "Ada lives\r\nin New York."
    expected = iq.load(run).top_answers(question, context, 3)
    ask = ["ask", run, "--question", question, "--context"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(context.encode("utf-8-sig"))))
    assert json.loads(iterqa(*ask, "-", "--top-k", 3, "--json")) == [vars(a) for a in expected]
    assert iterqa(*ask, "Oslo").startswith("Oslo  (score 1.000, characters 0 to 4)")
    assert "No answer" in attempt(*ask, "").err


def test_markup_and_escape_codes_stay_text(run):
    context = "[bold]a\x1b[2J :smile:"
    output = iterqa("ask", run, "--question", "?", "--context", context, "--top-k", 100)
    assert "[bold]a\\x1b[2J :smile:" in output
    assert "\x1b" not in output + refusal("ask", "\x1b[2J", "--question", "?", "--context", "a")


def test_analyze_takes_its_last_argument_as_the_questions(monkeypatch):
    calls = []
    monkeypatch.setattr("iterqa_fast.analysis.analyze", lambda *a, **k: calls.append((a, k)))
    iterqa("analyze", "a", "b", "dev.json", "--out", "pictures", "--example", "q1")
    assert calls == [
        ((["a", "b"], "dev.json", Path("pictures")), {"example_id": "q1", "device": None})
    ]
    assert "then a file" in refusal("analyze", "a", "--out", "pictures")


@pytest.mark.parametrize(("healthy", "status"), [(True, 0), (False, 1)])
def test_doctor_exits_with_its_verdict(monkeypatch, healthy, status):
    monkeypatch.setattr("iterqa_fast.doctor.run", lambda _console: healthy)
    assert attempt("doctor").status == status
