import shutil
from html.parser import HTMLParser

import pytest

from iterqa_fast.analysis import analyze
from iterqa_fast.answering.prediction_files import read_predictions
from iterqa_fast.data import Example, read_examples
from iterqa_fast.errors import InputError
from iterqa_fast.evaluation import evaluate
from tests.commands import iterqa, read_json, write_rows


class Parsed(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.pictures, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.pictures += [value for name, value in attributes if name == "src"]

    def handle_data(self, data):
        self.text += data


def test_each_run_gets_the_analyses_that_apply_to_it(files, runs, tmp_path):
    out = tmp_path / "new" / "analysis"
    names = ["iterative", "match-lstm", "ensemble"]
    printed = iterqa("analyze", *(runs / name for name in names), files.dev, "--out", out)
    assert str(out / "index.html") in printed

    page = Parsed(out / "index.html")
    kinds = ["probabilities", "attention1", "attention2", "gradient-norms"]
    expected = [f"run{number}-{kind}" for number in (1, 2) for kind in kinds]
    expected += ["run3-probabilities", "f1-by-type", "training-curves", "lengths"]
    assert sorted(page.pictures) == sorted(f"{stem}.png" for stem in expected)
    assert all((out / name).read_bytes().startswith(b"\x89PNG") for name in page.pictures)

    numbers = read_json(out / "analysis.json")["runs"]
    assert [list(numbers[name]["attention_shift"]) for name in names] == [
        ["round 1 to round 2"],
        [],
        [],
    ]
    shifts = numbers["iterative"]["attention_shift"]["round 1 to round 2"]
    for row in shifts[0], shifts[-1]:
        assert f"{row['word']}{row['shift']:+.2f}{row['questions']}" in page.text
    iterqa("predict", runs / "match-lstm", files.dev, "--out", tmp_path / "answers.json")
    scores = evaluate(read_examples(files.dev)[0], read_predictions(tmp_path / "answers.json"))
    assert numbers["match-lstm"]["scores"] == scores


@pytest.mark.filterwarnings("ignore::iterqa_fast.errors.CoverageWarning")
def test_markup_stays_text_in_a_file_without_answers(runs, tmp_path):
    text = '<script>"$5 to $9"</script> &amp; \x1b[31m'
    examples = [Example("empty", "", "Why?", ""), Example(text, "", text, text)]
    run = shutil.copytree(runs / "iterative", tmp_path / '_"><b>$\\nosuch{$')
    page = Parsed(analyze(run, write_rows(tmp_path / "<i>.jsonl", examples), tmp_path / "out"))
    assert not page.tags & {"script", "b", "i"}
    assert page.text.count('<script>"$5 to $9"</script> &amp; \\x1b[31m') >= 3
    assert "no scores" in page.text
    assert "No word occurs in enough questions" in page.text


def test_an_earlier_analysis_is_replaced_and_namesakes_are_told_apart(files, runs, tmp_path):
    twins = [shutil.copytree(runs / "ensemble", tmp_path / side / "run") for side in "ab"]
    analyze(runs / "iterative", files.dev, tmp_path)
    (tmp_path / "run1-notes.png").write_text("mine")
    analyze(twins, files.dev, tmp_path, example_id="dev-2-1")
    numbers = read_json(tmp_path / "analysis.json")
    assert (numbers["example"], list(numbers["runs"])) == ("dev-2-1", ["a/run", "b/run"])
    shown = Parsed(tmp_path / "index.html").pictures
    assert {path.name for path in tmp_path.glob("*.png")} == {*shown, "run1-notes.png"}


@pytest.mark.parametrize("name", ["index.html", "analysis.json", "lengths.png"])
def test_someone_elses_file_is_left_alone(files, runs, tmp_path, name):
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="not an earlier analysis"):
        analyze(runs / "iterative", files.dev, tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_bad_arguments_are_named(files, runs, tmp_path):
    run, out = runs / "iterative", tmp_path / "out"
    wordless = write_rows(tmp_path / "blank.jsonl", [Example("1", "", "Why?", " ")])
    for arguments, example_id, message in [
        (([], files.dev, out), None, "at least one run"),
        (([run, tmp_path], files.dev, out), None, "not a run folder"),
        ((run, files.dev, out), "absent", "no question with the id 'absent'"),
        ((run, wordless, out), None, "no question that has words"),
        ((run, wordless, out), "1", "no words in .* id '1'"),
        ((run, files.dev, wordless), None, "Cannot write"),
    ]:
        with pytest.raises(InputError, match=message):
            analyze(*arguments, example_id=example_id)
    assert not out.exists()
