"""Measures what a reader does with documents: windows, search, start-up, abstaining and export.

python -m bench.documents search runs/plus dev-v1.1.json

Each command prints its figures as JSON. docs/results.md has them all, with their commands.
"""

import json
import random
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

import iterqa_fast as iq
from iterqa_fast.answering import Answer, Reader
from iterqa_fast.data import Corpus, Example, GoldAnswer, read_examples
from iterqa_fast.evaluation import best_threshold, evaluate, evaluate_v2
from iterqa_fast.runs.folder import as_row

app = typer.Typer(help=__doc__.splitlines()[0], add_completion=False)

TIMED_PASSAGES = 1000
TIMED_QUESTIONS = 200

# It runs in the folder of an export, on pairs from standard input.
_EXPORTED_READER = """
import importlib.util, json, sys
from answer import Reader
reader = Reader()
answers = [reader.answer(*pair) for pair in json.load(sys.stdin)]
present = [name for name in ("iterqa_fast", "torch") if importlib.util.find_spec(name)]
json.dump({"answers": answers, "importable": present}, sys.stdout)
"""


@app.command()
def windows(run: Path, questions: Path) -> None:
    """Join each article into one passage, and count the questions that training keeps."""
    examples = _read(questions)
    articles = _articles(examples)
    whole = {title: "\n\n".join(paragraphs) for title, paragraphs in articles.items()}
    joined = []
    for example in examples:
        paragraphs = articles[example.title]
        before = sum(len(text) + 2 for text in paragraphs[: paragraphs.index(example.context)])
        answers = tuple(GoldAnswer(text, before + start) for text, start in example.answers)
        joined.append(replace(example, context=whole[example.title], answers=answers))
    corpus = Corpus.encode(joined, iq.load(run).vectors)
    _show(
        questions=len(corpus),
        longest_article_tokens=int(corpus.passage_lengths.max()),
        kept_in_windows=len(corpus.in_windows()),
        kept_by_truncation=len(corpus.for_training()),
    )


@app.command()
def search(run: Path, questions: Path, passages: int = 6, sample: int | None = None) -> None:
    """Compare the F1 of searching a question's whole article with that of its own paragraph."""
    reader, examples = iq.load(run), _read(questions)
    indexes = {title: reader.index(texts) for title, texts in _articles(examples).items()}
    examples = _sample(examples, sample)
    searched, right_paragraph = {}, 0
    for example in examples:
        index = indexes[example.title]
        for found in reader.search(example.question, index, k=1, passages=passages):
            searched[example.id] = found.text
            right_paragraph += index.documents[found.document] == example.context
    own_f1 = evaluate(examples, _texts(examples, _answer(reader, examples)))["f1"]
    search_f1 = evaluate(examples, searched)["f1"]
    _show(
        questions=len(examples),
        paragraphs_an_article=statistics.mean(len(index.documents) for index in indexes.values()),
        own_paragraph_f1=own_f1,
        search_f1=search_f1,
        percent_kept=100 * search_f1 / own_f1,
        percent_from_own_paragraph=100 * right_paragraph / len(examples),
    )


@app.command()
def search_time(run: Path, questions: Path) -> None:
    """Time the indexing of the first 1,000 paragraphs, and searches for their questions."""
    reader, examples = iq.load(run), _read(questions)
    paragraphs = list(dict.fromkeys(example.context for example in examples))[:TIMED_PASSAGES]
    indexed = set(paragraphs)
    asked = _sample([e for e in examples if e.context in indexed], TIMED_QUESTIONS)
    reader.search(asked[0].question, paragraphs[:1])  # loads the libraries
    began = time.perf_counter()
    index = reader.index(paragraphs)
    index_seconds = time.perf_counter() - began
    milliseconds = []
    for example in asked:
        began = time.perf_counter()
        reader.search(example.question, index)
        milliseconds.append(1000 * (time.perf_counter() - began))
    _show(
        threads=torch.get_num_threads(),
        passages=len(index),
        index_seconds=index_seconds,
        median_ms=statistics.median(milliseconds),
        percentile_95_ms=np.percentile(milliseconds, 95),
    )


@app.command()
def startup(run: str, documents: Path, question: str, repeats: int = 7) -> None:
    """Time `iterqa ask` from its start to its end, in turns with a process that imports torch."""
    asked = ["ask", run, "--question", question, "--documents", str(documents)]
    commands = {
        "ask_seconds": ["-m", "iterqa_fast", *asked],
        "torch_seconds": ["-c", "import torch"],
    }
    seconds = defaultdict(list)
    for _ in range(repeats):
        for name, arguments in commands.items():
            began = time.perf_counter()
            subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
            seconds[name].append(time.perf_counter() - began)
    _show(**{name: statistics.median(times) for name, times in seconds.items()})


@app.command()
def abstain(run: Path, questions: Path, sample: int | None = None) -> None:
    """Ask each question of its own paragraph, and of a random other one of its article."""
    reader, examples = iq.load(run), _read(questions)
    articles, draw = _articles(examples), random.Random(0)
    examples = _sample(examples, sample)
    mismatched = [
        replace(e, context=draw.choice([text for text in articles[e.title] if text != e.context]))
        for e in examples
    ]
    own, other = (_texts(pairs, _answer(reader, pairs)) for pairs in (examples, mismatched))
    forced = _texts(examples, _answer(reader, examples, abstain=False))
    _show(
        questions=len(examples),
        threshold=reader.no_answer_threshold,
        percent_answered_on_own=100 * statistics.mean(map(bool, own.values())),
        percent_abstained_on_other=100 * statistics.mean(not text for text in other.values()),
        own_paragraph_f1=evaluate(examples, own)["f1"],
        own_paragraph_f1_never_abstaining=evaluate(examples, forced)["f1"],
    )


@app.command()
def halve(questions: Path, first: Path, second: Path) -> None:
    """Deal a file's articles in turn into two new files of JSON Lines."""
    examples = _read(questions)
    titles = list(_articles(examples))
    for path, dealt in ((first, titles[::2]), (second, titles[1::2])):
        with path.open("x", encoding="utf-8") as file:
            file.writelines(json.dumps(as_row(e)) + "\n" for e in examples if e.title in dealt)


@app.command()
def squad2(plain_run: Path, tuned_run: Path, first: Path, second: Path) -> None:
    """Score on `second` a run that was tuned on `first`, and what can be done without it."""
    plain, tuned = iq.load(plain_run), iq.load(tuned_run)
    fitted, tested = _read(first), _read(second)
    of_fitted, of_tested = _answer(plain, fitted), _answer(plain, tested)

    def thresholded(examples: list[Example], answers: list[Answer]) -> dict[str, Any]:
        scores = {example.id: answer.score for example, answer in zip(examples, answers)}
        threshold = best_threshold(examples, _texts(examples, answers), scores)
        texts = {e.id: a.text if a.score >= threshold else "" for e, a in zip(tested, of_tested)}
        return {"threshold": threshold, **evaluate_v2(tested, texts)}

    _show(
        never_abstaining=evaluate_v2(tested, _texts(tested, of_tested)),
        always_abstaining=evaluate_v2(tested, {example.id: "" for example in tested}),
        threshold_from_first=thresholded(fitted, of_fitted),
        threshold_from_second=thresholded(tested, of_tested),
        tuned=evaluate_v2(tested, _texts(tested, _answer(tuned, tested))),
    )


@app.command()
def onnx(run: Path, export: Path, questions: Path, python: Path) -> None:
    """Compare a run's answers with those of its export, in the environment of `python`."""
    examples = _read(questions)
    printed = subprocess.run(
        [python.absolute(), "-E", "-c", _EXPORTED_READER],
        input=json.dumps([(example.question, example.context) for example in examples]),
        cwd=export,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    exported = json.loads(printed)
    pairs = list(zip(_answer(iq.load(run), examples), exported["answers"], strict=True))
    _show(
        questions=len(pairs),
        same_answers=sum(
            (ours.text, ours.start, ours.end) == (theirs["answer"], theirs["start"], theirs["end"])
            for ours, theirs in pairs
        ),
        largest_score_difference=max(abs(ours.score - theirs["score"]) for ours, theirs in pairs),
        importable_there=exported["importable"],
    )


def _read(questions: Path) -> list[Example]:
    return read_examples(questions, keep_unanswerable=True)[0]


def _articles(examples: Iterable[Example]) -> dict[str, list[str]]:
    """Each title's paragraphs, in the file's order."""
    articles = defaultdict(list)
    for title, context in dict.fromkeys((e.title, e.context) for e in examples):
        articles[title].append(context)
    return articles


def _sample(examples: list[Example], size: int | None) -> list[Example]:
    return random.Random(0).sample(examples, min(size, len(examples))) if size else examples


def _answer(reader: Reader, examples: list[Example], *, abstain: bool = True) -> list[Answer]:
    questions, contexts = zip(*((example.question, example.context) for example in examples))
    return reader.answer_batch(questions, contexts, abstain=abstain)


def _texts(examples: list[Example], answers: list[Answer]) -> dict[str, str]:
    return {example.id: answer.text for example, answer in zip(examples, answers)}


def _show(**figures: object) -> None:
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    app()
