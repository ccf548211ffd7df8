"""The texts that the command line reads, and what `iterqa ask` prints."""

import dataclasses
import json
import sys
from collections.abc import Sequence

from iterqa_fast.answering.decoding import MAX_CHARACTERS
from iterqa_fast.answering.prediction_files import has_our_header
from iterqa_fast.answering.search import DocumentAnswer
from iterqa_fast.answering.spans import Answer
from iterqa_fast.console import Terminal
from iterqa_fast.data.documents import read_document, read_text
from iterqa_fast.errors import InputError, LimitError


def read_passage() -> str:
    """The passage on standard input, with its line ends as they are."""
    name = "The passage on standard input"
    text, notices = read_text(sys.stdin.buffer, name, MAX_CHARACTERS)
    for notice in notices:
        Terminal(stderr=True).say(f"{name}: {notice}")
    return text


def read_documents(files: list[str], terminal: Terminal) -> list[str]:
    """The text of each file. One that gives none is named, and counts as empty."""
    texts = []
    with terminal.counting("Read", len(files)) as progress:
        for file in files:
            try:
                text, notices = read_document(file)
                if has_our_header(text):  # It would match its own questions best.
                    raise InputError(f"{file} holds earlier answers.")
            except LimitError:
                raise
            except InputError as error:
                terminal.say(f"Passed over: {error}")
                text, notices = "", []
            for notice in notices:
                terminal.say(f"{file}: {notice}")
            texts.append(text)
            progress(len(texts))
    return texts


def print_answers(
    answers: Sequence[Answer], files: list[str] | None, *, as_json: bool, abstains: bool
) -> None:
    """`files` has the names of the documents, if the answers come from a search."""
    rows = [dataclasses.asdict(answer) for answer in answers]
    for row, answer in zip(rows, answers):
        if files and isinstance(answer, DocumentAnswer):
            row["file"] = files[answer.document]
    if as_json:
        print(json.dumps(rows, indent=2))
    elif not rows:
        cause = ": the passage has no words" if files is None else " in these documents"
        remedy = (
            " --no-abstain gives the best guess, if there is one." if files and abstains else ""
        )
        Terminal(stderr=True).say(f"No answer{cause}.{remedy}")
    else:
        terminal = Terminal()
        for row in rows:
            file = f"{row['file']}, " if files else ""
            place = f", {file}characters {row['start']} to {row['end']}" if row["text"] else ""
            terminal.say(f"{row['text'] or '[no answer]'}  (score {row['score']:.3f}{place})")
