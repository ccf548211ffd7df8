"""How commands find `builtin:squad`, with a small run in its place."""

import json
import shutil

import pytest

import iterqa_fast as iq
from iterqa_fast.runs import builtin
from iterqa_fast.runs.builtin import SQUAD
from tests.commands import assert_same_tensors, contents, iterqa, read_json, refusal, tensors

QUESTION, CONTEXT = "Where does Ada live?", "Ada lives in New York."


@pytest.fixture(autouse=True)
def package(trained, tmp_path, monkeypatch):
    """A stand-in for the installed package, which no test may change."""
    package = tmp_path.resolve() / "package"
    run = package / "squad"
    shutil.copytree(trained, run, ignore=shutil.ignore_patterns("latest.*", "holdout.*"))
    monkeypatch.setattr(builtin, "PACKAGE", package)
    monkeypatch.setitem(builtin.FOLDERS, SQUAD, run)
    monkeypatch.chdir(tmp_path)
    before = contents(run)
    yield package
    assert list(package.iterdir()) == [run]
    assert contents(run) == before


@pytest.mark.parametrize("options", [{}, {"quantize": True}, {"weights": "latest"}])
def test_it_is_the_default_of_load(package, options):
    expected = iq.load(package / "squad", **options).answer(QUESTION, CONTEXT)
    assert iq.load(**options).answer(QUESTION, CONTEXT) == expected
    assert iq.load(SQUAD, **options).answer(QUESTION, CONTEXT) == expected


@pytest.mark.parametrize(
    ("arguments", "run", "documents"),
    [
        ("--documents a", SQUAD, "a"),
        ("--documents a b c", SQUAD, "abc"),
        ("--documents=a b", SQUAD, "ab"),
        ("--documents a --top-k 9 b", SQUAD, "ab"),
        (f"{SQUAD} --documents a b", SQUAD, "ab"),
        ("own --documents a b", "own", "ab"),
        ("--documents a own", "own", "a"),
    ],
)
def test_ask_tells_its_run_from_its_documents(files, tmp_path, arguments, run, documents):
    if run == "own":
        iterqa("train", *files.flags, "--epochs", 1, "--seed", 1, "--out", run)
    for name in "abc":
        (tmp_path / name).write_text(f"Ada lives in {name}.")
    said = iterqa("ask", "--top-k", 9, *arguments.split(), "--question", QUESTION, "--json")
    texts = [(tmp_path / name).read_text() for name in documents]
    found = iq.load(run).search(QUESTION, texts, 9)
    assert [(a["file"], a["score"]) for a in json.loads(said)] == [
        (documents[a.document], a.score) for a in found
    ]
    assert {a.document for a in found} == set(range(len(documents)))


@pytest.mark.parametrize("run", ["notes", "builtin:other"])
def test_a_mistaken_run_is_not_taken_for_a_document(tmp_path, run):
    (tmp_path / "notes").mkdir()
    message = refusal("ask", run, "--question", QUESTION, "--documents", "notes")
    assert f"{run} is not a run folder" in message
    assert SQUAD in message


def test_every_command_takes_it(files, trained, tmp_path):
    asked = ["--question", QUESTION, "--context", CONTEXT]
    assert iterqa("ask", *asked) == iterqa("ask", trained, *asked)
    for run, name in (SQUAD, "builtin"), (trained, "folder"):
        iterqa("predict", run, files.dev, "--out", f"{name}.json")
        iterqa("export", run, "--out", name)
    assert read_json(tmp_path / "builtin.json") == read_json(tmp_path / "folder.json")
    assert contents(tmp_path / "builtin") == contents(tmp_path / "folder")
    iterqa("analyze", SQUAD, files.dev, "--out", "analysis")
    assert list(read_json(tmp_path / "analysis" / "analysis.json")["runs"]) == [SQUAD]


def test_a_fine_tuned_run_records_its_name_and_resumes(files, trained, tmp_path):
    flags = ["train", "--train", files.train, "--epochs", 1, "--batch-size", 16]
    iterqa(*flags, "--from", trained, "--out", "whole")
    iterqa(*flags, "--from", SQUAD, "--out", "tuned", "--max-steps", 2)
    iterqa("train", "--resume", "--out", "tuned")
    assert read_json(tmp_path / "tuned" / "config.json")["from"] == SQUAD
    assert_same_tensors(tensors(tmp_path / "tuned"), tensors(tmp_path / "whole"))


@pytest.mark.parametrize(
    "command",
    [
        f"train --demo --overwrite --out {SQUAD}",
        f"train --resume --out {SQUAD}",
        "train --demo --out package/new",
        "train --demo --overwrite --out link",
        f"ensemble {SQUAD} other --out package/new",
        f"predict {SQUAD} DEV --out link/answers.json",
        f"export {SQUAD} --out package/new",
        f"analyze {SQUAD} DEV --out package/new",
    ],
)
def test_nothing_is_written_into_the_package(package, files, tmp_path, command):
    (tmp_path / "link").symlink_to(package / "squad")
    arguments = [files.dev if word == "DEV" else word for word in command.split()]
    assert "inside the installed package" in refusal(*arguments)
