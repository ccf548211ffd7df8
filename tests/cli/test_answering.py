"""The files, output and errors of ask, predict and evaluate."""

import gzip
import io
import json
import shutil
import sys
import zipfile

import pytest

import iterqa_fast as iq
from iterqa_fast.console import Terminal
from iterqa_fast.data import Example, GoldAnswer, read_examples
from tests.commands import (
    attempt,
    iterqa,
    read_json,
    refusal,
    write_rows,
)


@pytest.mark.parametrize("decoding", ["joint", "separate"])
def test_predict_answers_every_id(trained, tmp_path, decoding):
    rows = [
        {"id": 1, "question": "Who?", "context": "Zoë"},
        {"id": "empty", "question": "Who?", "context": ""},
        {"id": "unasked", "question": "", "context": " Ada "},
    ]
    questions, out = tmp_path / "questions.json", tmp_path / "new/answers.json"
    questions.write_text(json.dumps(rows))
    iterqa("predict", trained, questions, "--out", out, "--decoding", decoding)
    assert read_json(out) == {"1": "Zoë", "empty": "", "unasked": "Ada"}


def test_quantize_gives_the_quantised_readers_answers(trained, files, tmp_path):
    """This run's best spans are nearly tied, so it is their scores that must stay close."""
    with iq.ops.record_backends() as used:
        iterqa("predict", trained, files.dev, "--out", tmp_path / "out.json", "--quantize")
        iterqa("ask", trained, "--question", "Who?", "--context", "Ada", "--quantize")
    assert used["int8_recurrence"] == {"cpu"}
    assert "lstm" not in used
    pairs = list(zip(*((e.question, e.context) for e in read_examples(files.dev)[0])))
    exact, rounded = (
        iq.load(trained, device="cpu", quantize=quantize).answer_batch(*pairs)
        for quantize in (False, True)
    )
    assert list(read_json(tmp_path / "out.json").values()) == [a.text for a in rounded]
    assert [a.score for a in rounded] == pytest.approx([a.score for a in exact], rel=2e-2)


def test_predict_refuses_and_loses_nothing(trained, files, tmp_path):
    out = tmp_path / "answers.json"
    out.write_text("{}")
    huge = write_rows(tmp_path / "huge.jsonl", [Example("big", "", "a " * 2000, "Ada")])
    assert "of id 'big'" in refusal("predict", trained, huge, "--out", out)
    assert "decoding must be" in refusal(
        "predict", trained, files.dev, "--out", out, "--decoding", "x"
    )
    assert "Cannot write" in refusal("predict", trained, files.dev, "--out", tmp_path)
    assert out.read_text() == "{}"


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


def test_ask_prints_the_librarys_answers(trained, monkeypatch):
    question, context = "Where does Ada live?", "Ada lives\r\nin New York."
    expected = iq.load(trained).top_answers(question, context, 3)
    ask = ["ask", trained, "--question", question, "--context"]
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(context.encode("utf-8-sig"))))
    assert json.loads(iterqa(*ask, "-", "--top-k", 3, "--json")) == [vars(a) for a in expected]
    assert iterqa(*ask, "Oslo").startswith("Oslo  (score 1.000, characters 0 to 4)")
    assert "No answer" in attempt(*ask, "").err


def test_markup_and_escape_codes_stay_text(trained):
    context = "[bold]a\x1b[2J :smile:"
    output = iterqa("ask", trained, "--question", "?", "--context", context, "--top-k", 100)
    assert "[bold]a\\x1b[2J :smile:" in output
    assert "\x1b" not in output + refusal("ask", "\x1b[2J", "--question", "?", "--context", "a")


def test_predict_never_replaces_its_input_or_the_run(trained, files, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    run = shutil.copytree(trained, tmp_path / "run")
    shutil.copy(files.dev, tmp_path / "dev.jsonl")
    with zipfile.ZipFile(tmp_path / "all.zip", "w") as archive:
        archive.write(files.dev, "dev.jsonl")
    (tmp_path / "link.json").symlink_to(run / "config.json")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for file, out in [
        ("~/dev.jsonl", tmp_path / "dev.jsonl"),
        (tmp_path / "dev.jsonl", "~/dev.jsonl"),
        (tmp_path / "all.zip/dev.jsonl", tmp_path / "all.zip"),
    ]:
        assert "is an input" in refusal("predict", run, file, "--out", out)
    inside = tmp_path / "all.zip/dev.jsonl"
    assert "Cannot write" in refusal("predict", run, inside, "--out", inside)
    for out in [*run.iterdir(), "~/run/best.safetensors", tmp_path / "link.json"]:
        assert "file of the run" in refusal("predict", "~/run", files.dev, "--out", out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*.*")} == before


def test_unanswerable_questions_go_through_a_gzip_file(trained, tmp_path):
    rows = [
        {"id": "a", "question": "Who?", "context": "Ada", "answers": ["Ada"]},
        {"id": "b", "question": "Why?", "context": "Ada", "answers": []},
        {"id": "c", "question": "Why?", "context": "", "is_impossible": True},
    ]
    questions, out = tmp_path / "v2.json", tmp_path / "p.json.gz"
    questions.write_text(json.dumps(rows))
    assert "--no-answer" in attempt("predict", trained, questions, "--out", out).err
    assert json.loads(gzip.decompress(out.read_bytes())) == {"a": "Ada", "b": "Ada", "c": ""}
    scores = json.loads(iterqa("evaluate", "--v2", questions, out))
    assert (scores["total"], scores["HasAns_f1"], scores["NoAns_exact"]) == (3, 100, 50)
    result = attempt("evaluate", questions, out)
    scores = json.loads(result.out)
    assert (scores["questions"], scores["unanswerable_left_out"]) == (1, 2)
    assert "--v2" in result.err


def test_predict_shows_progress(trained, files, tmp_path, monkeypatch):
    monkeypatch.setattr(Terminal, "wants_progress", lambda self: True)
    result = attempt("predict", trained, files.dev, "--out", tmp_path / "p.json")
    assert "Answered 7 of 25" in result.err


def test_notices_for_chinese(trained, tmp_path):
    example = Example("a", "", "Where?", "他住在北京.", [GoldAnswer("北京", 3)])
    questions, out = write_rows(tmp_path / "zh.jsonl", [example]), tmp_path / "p.json"
    ask = ["ask", trained, "--question", example.question, "--context", example.context]
    assert "cover only 38%" in attempt("predict", trained, questions, "--out", out).err
    assert "cover only 38%" in attempt(*ask).err
    assert "F1 counts words between spaces" in attempt("evaluate", questions, out).err


def test_ask_searches_documents(trained, tmp_path):
    question, texts = "Where does Ada live?", ["Chen speaks Thai.", "", "Ada lives\r\nin Oslo."]
    paths = [tmp_path / name for name in ("a.txt", "b.md", "c.txt.gz")]
    paths[0].write_text(texts[0], encoding="utf-16")
    paths[1].touch()
    paths[2].write_bytes(gzip.compress(texts[2].encode("utf-8-sig")))
    expected = iq.load(trained).search(question, texts, 4)
    ask = ["ask", trained, "--question", question, "--documents"]
    found = json.loads(iterqa(*ask, *paths, "--top-k", 4, "--json"))
    assert found == [vars(a) | {"file": str(paths[a.document])} for a in expected]
    assert f"{paths[2]}, characters" in iterqa(*ask, paths[2])
    assert "No answer in these documents" in attempt(*ask, paths[1]).err


def test_ask_explains_bad_input(trained, tmp_path):
    ask = ["ask", trained, "--question", "Who?"]
    assert "either --context" in refusal(*ask)
    assert "either --context" in refusal(*ask, "--context", "a", "--documents", "b")
    assert "in quotes" in refusal(*ask, "--context", "Ada", "lives")
    assert "No answer in these documents" in attempt(*ask, "--documents", tmp_path).err
    (tmp_path / "file").write_bytes(b"a" * 10_000_001)
    assert "file is past the limit of 10,000,000" in refusal(*ask, "--documents", tmp_path)
