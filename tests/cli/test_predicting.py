"""The tables that `iterqa predict` writes, what it replaces, and its search of a folder."""

import csv
import gzip
import json
import shutil
import stat

import pytest

import iterqa_fast as iq
from iterqa_fast.answering.prediction_files import read_predictions
from iterqa_fast.console import Terminal
from iterqa_fast.data.documents import read_document
from iterqa_fast.errors import InputError
from tests.commands import attempt, iterqa, read_json, refusal
from tests.documents import PNG, docx, pdf

pytestmark = pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")


def rows_of(path, **dialect):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file, **dialect))


@pytest.mark.parametrize(("name", "delimiter"), [("p.csv", ","), ("P.TSV", "\t")])
def test_a_table_of_predictions_stays_text_and_is_scored(trained, tmp_path, name, delimiter):
    cases = {"=1+1": "=", "'@a": "+", "-7": "@", "007": "Zoë", "a,b": '"', "x": "ob-\nserve"}
    rows = [{"id": k, "question": ' =A("?")', "context": v, "answer": v} for k, v in cases.items()]
    questions, out = tmp_path / "q.json", tmp_path / name
    questions.write_text(json.dumps(rows))
    iterqa("predict", trained, questions, "--out", out)
    table = rows_of(out, delimiter=delimiter)
    assert list(table[0].values()) == ["'=1+1", '\' =A("?")', "'=", "1.0", "0", "1"]
    assert list(table[0]) == ["id", "question", "answer", "score", "start", "end"]
    assert not [cell for row in table for cell in row.values() if cell.lstrip()[0] in "=+-@"]
    assert read_predictions(out) == cases
    assert json.loads(iterqa("evaluate", questions, out))["exact_match"] == 100


def test_a_table_with_two_answers_for_one_id_is_refused(tmp_path):
    (tmp_path / "p.csv").write_text("ID;Answer\n1;Ada\n2;\n1;Chen\n")
    with pytest.raises(InputError, match="line 4: the id '1' has an answer already"):
        read_predictions(tmp_path / "p.csv")


OTHER_FILES = {
    "train.csv": b"id,question,context,answer\n1,Who?,Ada,Ada\n",
    "gold.csv": b"id,question,answer\n1,Who?,Ada\n",
    "checked.csv": b"id,question,answer,score,start,end,my notes\n",
    "row.json": b'{"id": "1", "question": "Who?", "context": "Ada", "answer": "Ada"}',
    "settings.json": b'{\n  "theme": "dark"\n}\n',
    "train.json.gz": gzip.compress(b'{"data": []}'),
    "notes.txt": b"mine",
    "picture": PNG,
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_predict_replaces_no_other_kind_of_file(trained, files, tmp_path, name):
    out = tmp_path / name
    out.write_bytes(OTHER_FILES[name])
    assert "not a file of predictions" in refusal("predict", trained, files.dev, "--out", out)
    assert out.read_bytes() == OTHER_FILES[name]


def test_predict_leaves_the_training_file_alone_and_writes_no_workbook(trained, files, tmp_path):
    train = shutil.copy(files.train, tmp_path)
    assert "not a file of predictions" in refusal("predict", trained, files.dev, "--out", train)
    assert "End --out in" in refusal("predict", trained, files.dev, "--out", tmp_path / "p.xlsx")


@pytest.mark.parametrize("name", ["p.json", "p.csv", "p.tsv.gz"])
def test_predict_replaces_predictions_and_keeps_their_mode(trained, files, tmp_path, name):
    out = tmp_path / name
    out.touch(0o600)
    for questions, count in ((files.train, 100), (files.dev, 25)):
        iterqa("predict", trained, questions, "--out", out)
        assert len(read_predictions(out)) == count
    assert stat.S_IMODE(out.stat().st_mode) == 0o600


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    contents = {
        "a.html": b"<p class='boris'><b>Ada</b> lives in Oslo.</p>",
        "more/b.pdf": pdf(["Boris speaks Thai."]),
        "more/c.docx": docx("Chen plays the harp."),
        "d.txt": "Zoë runs a café.".encode("cp1252"),
        "e.png": PNG,
        "questions.csv": b"question,answer\nAda?,Oslo\nBoris?,Thai\nChen?,harp\nZoe?,x\nZed?,y\n",
    }
    for name, content in contents.items():
        (tmp_path / "docs" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "docs" / name).write_bytes(content)
    return tmp_path / "docs"


def test_predict_answers_a_table_from_a_folder(trained, folder, monkeypatch):
    monkeypatch.setattr(Terminal, "wants_progress", lambda self: True)
    predict = ["predict", trained, "docs/questions.csv", "--documents", "docs", "--out"]
    iterqa(*predict, "docs/answers.csv")
    result = attempt(*predict, "docs/answers.csv")  # It must not search its own answers.
    for notice in (
        "Passed over: docs/e.png",
        "d.txt: It is not UTF-8",
        "Read 5 of 5",
        "Answered 2 of 5",
    ):
        assert notice in result.err
    *found, unanswered = table = rows_of(folder / "answers.csv")
    files = ["docs/a.html", "docs/more/b.pdf", "docs/more/c.docx", "docs/d.txt"]
    assert [row["file"] for row in found] == files
    assert (unanswered["answer"], unanswered["file"]) == ("", "")
    reader, texts = iq.load(trained), [read_document(file)[0] for file in files]
    for row, text in zip(found, texts):
        [best] = reader.search(row["question"], texts, 1)
        assert row["answer"] == best.text == text[int(row["start"]) : int(row["end"])]
        assert float(row["score"]) == pytest.approx(best.score, abs=1e-5)
    scores = json.loads(iterqa("evaluate", "docs/questions.csv", "docs/answers.csv"))
    assert (scores["questions"], scores["missing"]) == (5, 0)
    assert "answers.csv holds earlier answers" in attempt(*predict, "p.json").err
    assert read_json(folder.parent / "p.json") == {row["id"]: row["answer"] for row in table}


def test_ask_searches_a_folder(trained, folder):
    result = attempt(
        "ask", trained, "--question", "Thai?", "--documents", "docs/more", "docs/e.png"
    )
    assert "docs/more/b.pdf, characters" in result.out
    assert "docs/e.png is a picture" in result.err


def test_predict_explains_what_it_cannot_search(trained, folder):
    predict = ["predict", trained, "docs/questions.csv", "--out", "p.csv"]
    assert "'context'" in refusal(*predict)
    assert "dosc: cannot read it" in refusal(*predict, "--documents", "dosc")
    assert "joint" in refusal(*predict, "--documents", "docs", "--decoding", "separate")
    assert "no file with any text" in attempt(*predict, "--documents", "docs/e.png").err
    assert not (folder.parent / "p.csv").exists()
