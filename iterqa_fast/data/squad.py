"""Read questions: SQuAD's nested JSON, MRQA's JSON Lines, and flat rows as JSON or as a table."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from iterqa_fast.data.examples import Example, GoldAnswer
from iterqa_fast.data.fields import checked, field
from iterqa_fast.data.files import FilePath, begins_as_json, decode, parse_json_values, read_bytes
from iterqa_fast.data.gold import is_empty, may_hold_answers, stated_answers
from iterqa_fast.data.mrqa import detected_answers
from iterqa_fast.data.placing import place_answers
from iterqa_fast.data.tables import parse_table
from iterqa_fast.errors import InputError

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
_NOTICES = {
    "unanswerable": "Unanswerable questions (as in SQuAD 2.0), left out",
    "unlabelled": "Questions without 'answers', neither trained on nor scored",
    "empty": "Questions with an empty passage",
}


class _Row(NamedTuple):
    """A question's JSON object, with what it inherits from its article and paragraph."""

    fields: dict[str, Any]
    title: str
    context: str
    place: str


def read_examples(
    path: FilePath, *, keep_unanswerable: bool = False, passages: bool = True
) -> tuple[list[Example], list[str]]:
    """The examples in a file, and notices that count what was repaired or left out.

    Args:
        path: a file in any form that docs/data.md lists.
        keep_unanswerable: whether to return the questions that the file marks as unanswerable.
        passages: whether the questions need them. If not, no answer is placed in one.
    """
    rows, notices = _rows_of_file(path, passages)
    listed = [stated_answers(row.fields, row.context, row.place) for row in rows]
    labelled = any(listed)
    counts: Counter[str] = Counter()
    examples = []
    for row, identifier, answers in zip(rows, _identifiers(rows), listed):
        question = field(row.fields, "question", str, row.place)
        example = Example(identifier, row.title, question, row.context, tuple(answers or ()))
        # Flat SQuAD 2.0 rows have no flag: an empty list among real answers is all that shows.
        if _is_impossible(row) or (labelled and answers == []):
            if keep_unanswerable:
                examples.append(replace(example, answers=(), unanswerable=True))
            else:
                counts["unanswerable"] += 1
            continue
        if detected := detected_answers(row.fields, row.context, row.place):
            example = replace(example, answers=tuple(detected), accepted=tuple(example.golds))
        counts["unlabelled"] += labelled and answers is None and not detected
        counts["empty"] += passages and not row.context
        examples.append(example)
    if not examples:
        found = "only unanswerable ones" if rows else "none"
        raise InputError(f"{path}: expected questions, but found {found}.")
    if passages:
        placed, misplaced = place_answers(examples)
        examples = list(map(_with_answers, examples, placed))
        notices += misplaced
    notices += _unread_keys([row for row, found in zip(rows, listed) if not found])
    notices += [f"{words}: {counts[kind]:,}." for kind, words in _NOTICES.items() if counts[kind]]
    return examples, notices


def _with_answers(example: Example, placed: tuple[GoldAnswer, ...]) -> Example:
    """Placing changes no score: what counts as right is still the file's own text."""
    same = example.golds == [answer.text for answer in placed]
    return replace(example, answers=placed, accepted=() if same else tuple(example.golds))


def _unread_keys(unanswered: Sequence[_Row]) -> list[str]:
    """A notice for each key that seems to have answers for questions that have none."""
    filled = Counter(
        key for row in unanswered for key, value in row.fields.items() if not is_empty(value)
    )
    return [
        f"{key!r} is not read, but is filled for questions without an answer: {count:,}. "
        "If it holds their answers, move those to 'answer'."
        for key, count in filled.items()
        if may_hold_answers(key)
    ]


def _rows_of_file(path: FilePath, passages: bool) -> tuple[list[_Row], list[str]]:
    """The content tells the format, so that pipes and archives need no telling name."""
    content = read_bytes(path)
    if _is_json(content, path):
        values = parse_json_values(decode(content, path), path)
        return list(_rows_of_json(values, path, passages)), []
    needed = ("question", "context") if passages else ("question",)
    records, notices = parse_table(content, path, needed)
    rows = [row for place, record in records for row in _rows_of_record(record, place, passages)]
    return rows, list(notices)


def _is_json(content: bytes, path: FilePath) -> bool:
    suffixes = set(Path(path).name.lower().split(".")[1:])
    if suffixes & {"json", "jsonl"}:
        return True
    # The title above a table may begin with a bracket too.
    return begins_as_json(content) and not suffixes & {"csv", "tsv"}


def _rows_of_json(values: list[tuple[int, Any]], path: FilePath, passages: bool) -> Iterator[_Row]:
    is_mrqa = False
    for line, value in values:
        place = f"{path}, line {line}" if len(values) > 1 else str(path)
        if isinstance(value, dict) and value.keys() == {"header"}:
            is_mrqa = True
        elif is_mrqa:
            yield from map(_named_by_qid, _rows_of_record(value, place, passages))
        else:
            yield from _rows_of_value(value, place, passages)


def _rows_of_value(value: Any, place: str, passages: bool) -> Iterator[_Row]:
    if isinstance(value, list):
        name, records = "", value
    elif isinstance(value, dict) and "data" in value and "context" not in value:
        name, records = "data", field(value, "data", list, place)
    else:
        yield from _rows_of_record(value, place, passages)
        return
    for index, record in enumerate(records):
        yield from _rows_of_record(record, f"{place}, {name}[{index}]", passages)


def _rows_of_record(record: Any, place: str, passages: bool) -> Iterator[_Row]:
    """The questions of an article, of a paragraph, or of one flat row."""
    record = checked(record, dict, place)
    title = "" if is_empty(record.get("title")) else str(record["title"])
    if "paragraphs" in record:
        for index, paragraph in enumerate(field(record, "paragraphs", list, place)):
            yield from _rows_of_paragraph(paragraph, title, f"{place}.paragraphs[{index}]")
    elif "qas" in record:
        yield from _rows_of_paragraph(record, title, place)
    elif "context" in record or "question" in record:
        has_none = not passages and is_empty(record.get("context"))
        yield _Row(record, title, "" if has_none else field(record, "context", str, place), place)
    else:
        raise InputError(
            f"{place}: expected SQuAD's 'data' and 'paragraphs', or a row with 'id', 'question' "
            f"and 'context', but found the keys {list(record)[:6]}."
        )


def _rows_of_paragraph(paragraph: Any, title: str, place: str) -> Iterator[_Row]:
    context = field(paragraph, "context", str, place)
    for index, fields in enumerate(field(paragraph, "qas", list, place)):
        inner = f"{place}.qas[{index}]"
        yield _Row(checked(fields, dict, inner), title, context, inner)


def _named_by_qid(row: _Row) -> _Row:
    """MRQA's scorer goes by "qid"."""
    return (
        row._replace(fields=row.fields | {"id": row.fields["qid"]}) if "qid" in row.fields else row
    )


def _identifiers(rows: Sequence[_Row]) -> list[str]:
    places: dict[str, str] = {}
    for row in rows:
        if (identifier := _identifier(row)) in places:
            raise InputError(
                f"{row.place}: the id {identifier!r} is already used at {places[identifier]}. "
                "Give every question its own id."
            )
        places[identifier] = row.place
    return list(places)


def _identifier(row: _Row) -> str:
    value = row.fields.get("id")
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return field(row.fields, "id", str, row.place)


def _is_impossible(row: _Row) -> bool:
    value = row.fields.get("is_impossible")
    spelt = str(value or "").strip().lower().removesuffix(".0")
    if spelt not in _TRUTH:
        raise InputError(
            f"{row.place}: expected true or false as 'is_impossible', but found {value!r:.40}."
        )
    return _TRUTH[spelt]
