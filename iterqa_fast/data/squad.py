"""Read questions from SQuAD's nested JSON or from flat rows, as JSON or JSON Lines."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from iterqa_fast.data.files import FilePath, read_json_values
from iterqa_fast.errors import InputError


class GoldAnswer(NamedTuple):
    """A right answer and its first character in the passage: -1 if it does not occur there."""

    text: str
    start: int


@dataclass(frozen=True, slots=True)
class Example:
    """One question about one passage. `title` may be empty, and so may `answers`."""

    id: str
    title: str
    question: str
    context: str
    answers: Sequence[GoldAnswer] = ()


class _Row(NamedTuple):
    """A question's JSON object, with what it inherits from its article and paragraph."""

    fields: dict[str, Any]
    title: str
    context: str
    place: str


def read_examples(path: FilePath) -> tuple[list[Example], list[str]]:
    """The examples in a file, and notices that count what was repaired or left out."""
    rows = list(_rows_of_file(path))
    labelled = any(_listed_answers(row) for row in rows)
    counts: Counter[str] = Counter()
    places: dict[str, str] = {}
    examples = []
    for row in rows:
        identifier = _identifier(row)
        if identifier in places:
            raise InputError(
                f"{row.place}: the id {identifier!r} is already used at {places[identifier]}. "
                "Give every question its own id."
            )
        places[identifier] = row.place
        question = _field(row.fields, "question", str, row.place)
        listed = _listed_answers(row)
        # Flat SQuAD 2.0 rows have no flag: an empty list among real answers is all that shows.
        if row.fields.get("is_impossible") is True or (labelled and listed == []):
            counts["unanswerable"] += 1
            continue
        counts["unlabelled"] += labelled and listed is None
        answers = tuple(_placed(answer, row.context, counts) for answer in listed or ())
        examples.append(Example(identifier, row.title, question, row.context, answers))
    if not examples:
        found = "only unanswerable ones" if rows else "none"
        raise InputError(f"{path}: expected questions, but found {found}.")
    return examples, _notices(counts)


def _notices(counts: Counter[str]) -> list[str]:
    notices = []
    if counts["moved"] or counts["absent"]:
        notices.append(
            f"Answers moved to the nearest occurrence of their text: {counts['moved']:,}. "
            f"Answers absent from their passage, skipped in training: {counts['absent']:,}."
        )
    if counts["unanswerable"]:
        notices.append(
            f"Unanswerable questions (as in SQuAD 2.0), left out: {counts['unanswerable']:,}."
        )
    if counts["unlabelled"]:
        notices.append(
            f"Questions without 'answers', neither trained on nor scored: {counts['unlabelled']:,}."
        )
    return notices


def _rows_of_file(path: FilePath) -> Iterator[_Row]:
    values = read_json_values(path)
    for line, value in values:
        place = f"{path}, line {line}" if len(values) > 1 else str(path)
        if isinstance(value, list):
            name, records = "", value
        elif isinstance(value, dict) and "data" in value and "context" not in value:
            name, records = "data", _field(value, "data", list, place)
        else:
            yield from _rows_of_record(value, place)
            continue
        for index, record in enumerate(records):
            yield from _rows_of_record(record, f"{place}, {name}[{index}]")


def _rows_of_record(record: Any, place: str) -> Iterator[_Row]:
    """The questions of an article, of a paragraph, or of one flat row."""
    record = _checked(record, dict, place)
    title = "" if record.get("title") is None else str(record["title"])
    if "paragraphs" in record:
        for index, paragraph in enumerate(_field(record, "paragraphs", list, place)):
            yield from _rows_of_paragraph(paragraph, title, f"{place}.paragraphs[{index}]")
    elif "qas" in record:
        yield from _rows_of_paragraph(record, title, place)
    elif "context" in record or "question" in record:
        yield _Row(record, title, _field(record, "context", str, place), place)
    else:
        raise InputError(
            f"{place}: expected SQuAD's 'data' and 'paragraphs', or a row with 'id', 'question' "
            f"and 'context', but found the keys {list(record)[:6]}."
        )


def _rows_of_paragraph(paragraph: Any, title: str, place: str) -> Iterator[_Row]:
    context = _field(paragraph, "context", str, place)
    for index, fields in enumerate(_field(paragraph, "qas", list, place)):
        inner = f"{place}.qas[{index}]"
        yield _Row(_checked(fields, dict, inner), title, context, inner)


def _identifier(row: _Row) -> str:
    value = row.fields.get("id")
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return _field(row.fields, "id", str, row.place)


def _listed_answers(row: _Row) -> list[GoldAnswer] | None:
    """The answers as the file gives them, or None if it says nothing about them."""
    answers = row.fields.get("answers")
    if answers is None:
        return None
    place = f"{row.place}, answers"
    if isinstance(answers, dict):
        answers = _transposed(answers, place)
    listed = []
    for index, answer in enumerate(_checked(answers, list, place)):
        if isinstance(answer, str):
            answer = {"text": answer}
        inner = f"{place}[{index}]"
        text = _field(answer, "text", str, inner)
        listed.append(GoldAnswer(text, _offset(answer.get("answer_start"), inner)))
    return listed


def _transposed(columns: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """Hugging Face's `{"text": [...], "answer_start": [...]}` as one object an answer."""
    if isinstance(columns.get("text"), str):
        return [columns]
    texts = _field(columns, "text", list, place)
    starts = _checked(columns.get("answer_start") or [None] * len(texts), list, place)
    if len(starts) != len(texts):
        raise InputError(
            f"{place}: expected one 'answer_start' for each 'text', "
            f"but found {len(starts)} for {len(texts)}."
        )
    return [{"text": text, "answer_start": start} for text, start in zip(texts, starts)]


def _offset(value: Any, place: str) -> int:
    if value is None:
        return -1
    try:
        return int(value)
    except (TypeError, ValueError, OverflowError):
        raise InputError(
            f"{place}: expected a whole number as 'answer_start', but found {value!r:.40}."
        ) from None


def _placed(answer: GoldAnswer, context: str, counts: Counter[str]) -> GoldAnswer:
    """The answer at its occurrence nearest to the stated offset. Any spaces match any others."""
    words = answer.text.split()
    if words and answer.start >= 0 and context.startswith(answer.text, answer.start):
        return answer
    pattern = r"\s+".join(map(re.escape, words))
    occurrences = re.finditer(f"(?=({pattern}))", context) if words else ()
    nearest = min(occurrences, key=lambda match: abs(match.start() - answer.start), default=None)
    if nearest is None:
        counts["absent"] += 1
        return GoldAnswer(answer.text, -1)
    counts["moved"] += 1
    return GoldAnswer(nearest[1], nearest.start())


_JSON_NAMES: dict[type, str] = {dict: "an object", list: "a list", str: "a string"}


def _checked(value: Any, kind: type, place: str) -> Any:
    if not isinstance(value, kind):
        found = "null" if value is None else f"{value!r:.40}"
        raise InputError(f"{place}: expected {_JSON_NAMES[kind]}, but found {found}.")
    return value


def _field(fields: Any, key: str, kind: type, place: str) -> Any:
    if key not in _checked(fields, dict, place):
        raise InputError(f"{place}: the key {key!r} is missing; found {list(fields)[:6]}.")
    return _checked(fields[key], kind, f"{place}, {key}")
