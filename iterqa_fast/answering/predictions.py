"""The files and the notices of `iterqa predict` and `iterqa evaluate`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from iterqa_fast import evaluation
from iterqa_fast.answering import prediction_files
from iterqa_fast.answering.asking import read_documents
from iterqa_fast.answering.decoding import NEVER_ABSTAIN, find_answers
from iterqa_fast.answering.encoding import encode
from iterqa_fast.answering.reader import Reader
from iterqa_fast.answering.search import DocumentAnswer
from iterqa_fast.answering.spans import NO_ANSWER, Answer
from iterqa_fast.console import Terminal
from iterqa_fast.data import Example, read_examples
from iterqa_fast.data.documents import find_documents
from iterqa_fast.errors import InputError
from iterqa_fast.runs.outputs import check_output, write_output

# English data has a few names in Chinese among its answers, which call for no notice.
_NOTABLE_UNSPACED_SHARE = 0.05


def write_predictions(
    reader: Reader,
    run: str,
    file: str,
    out: Path,
    *,
    documents: Sequence[str],
    decoding: str,
    max_answer_tokens: int | None,
    abstain: bool,
) -> None:
    """Answers every question in `file`, from its own passage or else from `documents`."""
    if documents and decoding != "joint":
        raise InputError(f"--documents are searched with --decoding joint, got {decoding!r}.")
    prediction_files.check_format(out)
    terminal = Terminal(stderr=True)
    examples = _read(file, terminal, passages=not documents)
    # A folder may hold the questions and earlier answers too, which are not to be searched.
    files = find_documents(documents, without=[file, out])
    inputs = [run, file, *documents]
    kind = prediction_files.predictions_kind({example.id for example in examples})
    check_output(out, kind, inputs)
    if not reader.vectors.no_answer and (count := _unanswerable(examples)):
        terminal.say(
            f"Unanswerable questions: {count:,}. This run answers them all the same: only one that "
            "was trained with --no-answer can abstain."
        )
    if max_answer_tokens is None:
        max_answer_tokens = reader.max_answer_tokens
    columns: Sequence[str] = prediction_files.COLUMNS
    if documents:
        answers = _search(reader, examples, files, max_answer_tokens, abstain, terminal)
        columns = prediction_files.SEARCH_COLUMNS
    else:
        answers = _answer(reader, examples, decoding, max_answer_tokens, abstain, terminal)
    rows = (_row(example, answer, files) for example, answer in zip(examples, answers))
    out = write_output(out, prediction_files.format_predictions(rows, columns, out), kind, inputs)
    terminal.say(f"Wrote {len(answers):,} answers to {out}.")


def _answer(
    reader: Reader,
    examples: list[Example],
    decoding: str,
    max_answer_tokens: int,
    abstain: bool,
    terminal: Terminal,
) -> list[Answer]:
    corpus = encode(examples, reader.vectors).to(reader.device)
    with terminal.counting("Answered", len(corpus)) as progress:
        answers = find_answers(
            reader.model,
            corpus,
            decoding=decoding,
            max_answer_tokens=max_answer_tokens,
            threshold=reader.no_answer_threshold if abstain else NEVER_ABSTAIN,
            progress=progress,
        )
    return [found[0] if found else NO_ANSWER for found in answers]


def _search(
    reader: Reader,
    examples: list[Example],
    files: list[str],
    max_answer_tokens: int,
    abstain: bool,
    terminal: Terminal,
) -> list[Answer]:
    index = reader.index(read_documents(files, terminal))
    if not len(index):
        raise InputError("--documents has no file with any text. Name other files or folders.")
    questions = [example.question for example in examples]
    answers: list[Answer] = []
    with terminal.counting("Answered", len(questions)) as progress:
        for found in reader.search_each(
            questions, index, k=1, max_answer_tokens=max_answer_tokens, abstain=abstain
        ):
            answers.append(found[0] if found else NO_ANSWER)
            progress(len(answers))
    return answers


def _row(example: Example, answer: Answer, files: list[str]) -> dict[str, Any]:
    return {
        "id": example.id,
        "question": example.question,
        "answer": answer.text,
        "score": float(f"{answer.score:.6g}"),
        "start": answer.start,
        "end": answer.end,
        "file": files[answer.document] if isinstance(answer, DocumentAnswer) else "",
    }


def score_predictions(file: str, predictions: str, *, v2: bool) -> dict[str, Any]:
    """SQuAD's scores. Notices go to stderr, to leave stdout to the JSON."""
    terminal = Terminal(stderr=True)
    examples = _read(file, terminal, passages=False)
    evaluate = evaluation.evaluate_v2 if v2 else evaluation.evaluate
    scores = evaluate(examples, prediction_files.read_predictions(predictions))
    if not v2 and (count := _unanswerable(examples)):
        terminal.say(f"Unanswerable questions, left out: {count:,}. Pass --v2 to score them too.")
    if scores["missing"]:
        terminal.say(f"Questions without a prediction, scored as zero: {scores['missing']:,}.")
    if (share := evaluation.unspaced_share(examples)) > _NOTABLE_UNSPACED_SHARE:
        terminal.say(
            f"F1 counts words between spaces, so it does not suit the {share:.0%} of gold answers "
            "that are in a script without them, such as Chinese or Japanese. Go by exact match."
        )
    return scores


def _read(file: str, terminal: Terminal, *, passages: bool) -> list[Example]:
    examples, notices = read_examples(file, keep_unanswerable=True, passages=passages)
    for notice in notices:
        terminal.say(f"{file}: {notice}")
    return examples


def _unanswerable(examples: list[Example]) -> int:
    return sum(example.unanswerable for example in examples)
