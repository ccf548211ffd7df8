"""The pages whose examples need a run or files, followed as a user would."""

import csv
import io
import re
import shlex
import shutil
from pathlib import Path
from unittest import mock

import pytest

from iterqa_fast.data import download, tokenize
from iterqa_fast.data.demo import demo_task
from iterqa_fast.runs import builtin
from iterqa_fast.runs.settings import read_config
from tests.commands import ROOT, iterqa, process

PAGES_WITH_FILES = ("analysis.md", "answering.md", "export.md", "own-data.md", "training.md")
BLOCK = re.compile(r"^```(\w+)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
NOT_RUN = ("pip", "torchrun")  # tests/test_install.py and tests/training/test_ranks.py run these

pytestmark = pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")


def page(name):
    return (ROOT / "docs" / name).read_text(encoding="utf-8")


def follow(name):
    """Runs a page's examples in order, and returns what its last command printed."""
    names, printed = {}, None
    for language, code in BLOCK.findall(page(name)):
        if language == "python":
            exec(code, names)
        elif language == "sh":
            for line in code.splitlines():
                printed = run_command(line)
        elif language == "csv":
            Path("train.csv").write_text(code)
            Path("test.csv").write_text(code)
        elif language == "toml":
            Path("settings.toml").write_text(code)
            assert read_config("settings.toml")
    return printed


def run_command(line):
    command, _, source = line.partition(" < ")
    program, *arguments = shlex.split(command, comments=True)
    if program in NOT_RUN:
        return None
    if program == "iterqa":
        typed = Path(source).read_bytes() if source else b""
        with mock.patch("sys.stdin", io.TextIOWrapper(io.BytesIO(typed))):
            return iterqa(*arguments)
    assert program == "python"
    with process(Path(arguments[0]).resolve(), *arguments[1:]) as child:
        return child.communicate(timeout=120)[0]


@pytest.fixture
def with_files(files, tmp_path, monkeypatch):
    """The files that the pages name. Small ones also stand in for the downloads."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(download, "fetch", lambda name: getattr(files, name))
    shutil.copy(files.dev, "dev.json")
    shutil.copy(files.vectors, "glove.txt")
    task = demo_task(40, 10)
    for name, examples in ("train.csv", task.train), ("dev.csv", task.dev):
        with open(name, "w", newline="") as file:
            rows = [(e.question, e.context, e.answers[0][0]) for e in examples]
            csv.writer(file).writerows([("question", "context", "answer"), *rows])
    Path("questions.csv").write_text("question\nWho wrote it?\n")
    Path("manuals").mkdir()
    for name in "notes.txt", "letter.txt", "pump.txt", "valve.txt", "manuals/pump.txt":
        Path(name).write_text("Ada wrote it. The filter is changed every 300 hours.")


@pytest.fixture
def with_a_run(with_files, trained, monkeypatch):
    """A small run also stands in for the built-in one, which needs a download."""
    shutil.copytree(trained, "runs/max")
    monkeypatch.setitem(builtin.FOLDERS, builtin.SQUAD, trained)


@pytest.mark.usefixtures("with_a_run")
def test_asking_searching_and_scoring():
    assert '"exact_match"' in follow("answering.md")


def test_the_tokens_are_as_shown():
    section = page("answering.md").partition("## Tokens")[2].partition("\n## ")[0]
    rows = re.findall(r"^\| `(.*?)` \| `(.*?)` \|", section, re.MULTILINE)
    assert len(rows) == 4
    for text, tokens in rows:
        assert tokenize(text).words == tokens.lower().split("` `")


@pytest.mark.usefixtures("with_a_run")
def test_the_way_from_a_spreadsheet_to_a_search():
    follow("own-data.md")
    assert Path("predictions.json").exists()
    assert "manuals/pump.txt" in Path("answers.csv").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.usefixtures("with_files")
def test_every_kind_of_training():
    follow("training.md")
    assert Path("runs/ensemble/best.safetensors").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("with_a_run")
def test_the_exported_script_answers():
    assert follow("export.md").startswith('{"score": ')


@pytest.mark.slow
@pytest.mark.usefixtures("with_a_run")
def test_the_analysis_has_the_pictures_that_are_listed():
    follow("analysis.md")
    pictures = set(re.findall(r"`([\w-]+\.png)`", page("analysis.md")))
    assert pictures
    assert pictures <= {path.name for path in Path("analysis").iterdir()}
