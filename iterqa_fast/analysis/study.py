"""Measure each run on a file of questions, and lay out every analysis that applies."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from iterqa_fast.analysis import charts, measures, strips
from iterqa_fast.analysis.measures import Reading, Shift
from iterqa_fast.analysis.page import Page
from iterqa_fast.analysis.style import drawing, label
from iterqa_fast.answering import Reader
from iterqa_fast.answering.decoding import check_tokens, predict
from iterqa_fast.answering.encoding import encode
from iterqa_fast.answering.reader import open_reader
from iterqa_fast.console import Terminal
from iterqa_fast.data import Corpus, Example, read_examples, tokenize
from iterqa_fast.data.files import FilePath
from iterqa_fast.errors import InputError
from iterqa_fast.evaluation import evaluate
from iterqa_fast.runs.builtin import lasting_name
from iterqa_fast.runs.config import settings_of
from iterqa_fast.runs.folder import RunFolder
from iterqa_fast.runs.metrics import read_metrics
from iterqa_fast.runs.rebuilding import Blueprints, Models, find_blueprints

_SHIFT_ROWS = 10
_QUOTED_CHARACTERS = 5000


@dataclass(frozen=True)
class _Findings:
    """What was measured on one run. What does not apply to it is empty."""

    config: dict[str, Any]
    log: list[dict[str, Any]]
    scores: dict[str, Any]
    reading: Reading
    shifts: dict[str, list[Shift]]
    gradient_norms: list[float]


def analyze(
    runs: FilePath | Iterable[FilePath],
    file: FilePath,
    out_dir: FilePath,
    *,
    model: Models = None,
    example_id: str | None = None,
    device: str | torch.device | None = None,
) -> Path:
    """Write pictures, `analysis.json` and `index.html` to `out_dir`, and return the page's path.

    Args:
        runs: one run folder, or several to compare.
        file: questions, in any form that training reads. Scores need their answers.
        out_dir: a folder, made if need be. An earlier analysis in it is replaced.
        model: the class of each run of your own model, as for `load`.
        example_id: the question whose passage is drawn. The default is the first with an answer.
        device: as for `load`.
    """
    folders = _named([runs] if isinstance(runs, str | os.PathLike) else list(runs))
    blueprints = find_blueprints(folders.values(), model)
    terminal = Terminal(stderr=True)
    examples, notices = read_examples(file)
    for notice in notices:
        terminal.say(f"{file}: {notice}")
    index = _chosen_example(examples, example_id, file)
    page = Page(Path(os.path.expanduser(out_dir)), [file])

    findings = {}
    for name, folder in folders.items():
        terminal.say(f"Analysing {name} (questions: {len(examples):,}).")
        reader = open_reader(folder, blueprints, device)
        corpus = encode(examples, reader.vectors).to(reader.device)
        check_tokens(corpus)
        findings[name] = _measure(reader, folder, blueprints, corpus, index)

    page.add("h1", f"Analysis of {Path(file).name}")
    for notice in notices:
        page.add("p", notice)
    with drawing():
        _show_scores(page, findings)
        _show_training(page, findings)
        _show_example(page, findings, examples[index])
        _show_shifts(page, findings)
        _show_histograms(page, findings, corpus)
    numbers = {name: _numbers(found) for name, found in findings.items()}
    return page.save({"file": str(file), "example": examples[index].id, "runs": numbers})


def _named(runs: list[FilePath]) -> dict[str, RunFolder]:
    """The runs under the shortest ends of their paths that tell them apart."""
    if not runs:
        raise InputError("Name at least one run folder to analyse.")
    folders = {Path(lasting_name(run)): RunFolder(run) for run in runs}
    depth = 1
    while len({path.parts[-depth:] for path in folders}) < len(folders):
        depth += 1
    return {str(Path(*path.parts[-depth:])): folder for path, folder in folders.items()}


def _chosen_example(examples: list[Example], example_id: str | None, file: FilePath) -> int:
    if example_id is None:
        candidates = sorted(range(len(examples)), key=lambda index: not examples[index].answers)
        missing = "has no question that has words both in itself and in its passage"
    else:
        candidates = [n for n, example in enumerate(examples) if example.id == str(example_id)]
        missing = f"has no question with the id {example_id!r}; the first is {examples[0].id!r}"
        if candidates:
            missing = f"has no words in the question or the passage of id {example_id!r}"
    for index in candidates:
        if tokenize(examples[index].question).words and tokenize(examples[index].context).words:
            return index
    raise InputError(f"{file} {missing}.")


def _measure(
    reader: Reader, folder: RunFolder, blueprints: Blueprints, corpus: Corpus, index: int
) -> _Findings:
    config, model = reader.config, reader.model
    rules: dict[str, Any] = {
        "max_answer_tokens": reader.max_answer_tokens,
        "threshold": reader.no_answer_threshold,
    }
    labelled = any(example.answers for example in corpus.examples)
    reading = measures.read_example(model, corpus, index, **rules)
    has_rounds = len(reading.attention) > 1 and all(
        n.startswith("round") for n in reading.attention
    )
    blueprint = blueprints.get(config["model"])  # An ensemble has none.
    return _Findings(
        config=config,
        log=read_metrics(folder),
        scores=evaluate(corpus.examples, predict(model, corpus, **rules)) if labelled else {},
        reading=reading,
        shifts=measures.attention_shifts(model, corpus) if has_rounds else {},
        gradient_norms=measures.initial_gradient_norms(reader, blueprint, corpus)
        if blueprint
        else [],
    )


def _numbers(found: _Findings) -> dict[str, Any]:
    return {
        "model": found.config["model"],
        "scores": found.scores,
        "answer": found.reading.answer.text,
        "attention_shift": {
            rounds: [row._asdict() for row in rows] for rounds, rows in found.shifts.items()
        },
        "gradient_norms": found.gradient_norms,
    }


def _show_scores(page: Page, findings: dict[str, _Findings]) -> None:
    page.add("h2", "Scores")
    scores = {name: found.scores for name, found in findings.items()}
    if not all(scores.values()):
        page.add("p", "The file has no answers, so there are no scores and no gradients.")
        return
    keys = ("f1", "exact_match", "score")
    rows = (
        [name, found.config["model"], *(f"{found.scores[key]:.1f}" for key in keys)]
        for name, found in findings.items()
    )
    page.table(["Run", "Model", "F1", "Exact match", "Harmonic mean"], rows)
    page.picture("f1-by-type", charts.f1_by_type(scores), "F1 by question type")


def _show_training(page: Page, findings: dict[str, _Findings]) -> None:
    logs = {name: found.log for name, found in findings.items()}
    if any(logs.values()):
        page.add("h2", "Training curves")
        page.add("p", "From each run's own log, on the data that it was trained and scored on.")
        page.picture("training-curves", charts.training_curves(logs), "Loss and scores by epoch")


def _show_example(page: Page, findings: dict[str, _Findings], example: Example) -> None:
    page.add("h2", f"One question: {example.id}")
    page.add("blockquote", label(example.context, _QUOTED_CHARACTERS))
    page.add("p", f"Question: {label(example.question, _QUOTED_CHARACTERS)}")
    if golds := dict.fromkeys(text for text, _ in example.answers):
        page.add("p", f"Gold answers: {' | '.join(golds)}")
    for number, (name, found) in enumerate(findings.items(), start=1):
        reading = found.reading
        page.add("h3", name)
        answer = reading.answer.text or "none"
        page.add("p", f"Answer: {answer} (probability {reading.answer.score:.2f})")
        figure = strips.span_probabilities(reading, name)
        page.picture(f"run{number}-probabilities", figure, f"{name}: start and end probabilities")
        if reading.attention:
            page.add("p", "Each passage token spreads a weight of 1 over the question's tokens.")
        for position, kind in enumerate(reading.attention, start=1):
            figure = strips.attention_map(reading, kind, name)
            page.picture(f"run{number}-attention{position}", figure, f"{name}: attention, {kind}")


def _show_shifts(page: Page, findings: dict[str, _Findings]) -> None:
    if not any(found.shifts for found in findings.values()):
        return
    page.add("h2", "Attention shift")
    page.add(
        "p",
        "A question word's weight, summed over the passage, in one round minus that in the round "
        f"before; averaged over its occurrences, for words in at least {measures.MIN_QUESTIONS} "
        "questions.",
    )
    for name, found in findings.items():
        for rounds, rows in found.shifts.items():
            page.add("h3", f"{name}: {rounds}")
            if not rows:
                page.add("p", "No word occurs in enough questions.")
                continue
            gains = [row for row in rows if row.shift >= 0]
            losses = rows[len(gains) :][::-1]
            for title, part in ("Gains most", gains), ("Loses most", losses):
                cells = ([w, f"{shift:+.2f}", f"{n:,}"] for w, shift, n in part[:_SHIFT_ROWS])
                page.table([title, "Shift", "Questions"], cells)


def _show_histograms(page: Page, findings: dict[str, _Findings], corpus: Corpus) -> None:
    page.add("h2", "Lengths")
    figure = charts.length_histograms(corpus.passage_lengths, corpus.question_lengths)
    page.picture("lengths", figure, "Histograms of passage and question lengths")
    if any(found.gradient_norms for found in findings.values()):
        page.add("h2", "Gradient norms at initialisation")
        page.add("p", "Before clipping, on random batches of this file, from each run's seed.")
    for number, (name, found) in enumerate(findings.items(), start=1):
        if found.gradient_norms:
            clip_norm = settings_of(found.config).clip_norm
            figure = charts.gradient_histogram(found.gradient_norms, clip_norm, name)
            page.picture(f"run{number}-gradient-norms", figure, f"{name}: gradient norms")
