"""Read questions: SQuAD's nested JSON, MRQA's JSON Lines, and flat rows as JSON or as a table."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, partial
from itertools import cycle
from pathlib import Path
from typing import Any, NamedTuple

from iterqa_fast.data import tables
from iterqa_fast.data.examples import Example, GoldAnswer
from iterqa_fast.data.files import FilePath, decode, parse_json_values, read_bytes
from iterqa_fast.data.placing import Passage
from iterqa_fast.data.tokenizer import FOLDED
from iterqa_fast.errors import InputError

_TRUTH = {"true": True, "1": True, "yes": True, "false": False, "0": False, "no": False, "": False}
_JSON_START = re.compile(r"\s*(?:[{\[]|\Z)")


class _Row(NamedTuple):
    """A question's JSON object, with what it inherits from its article and paragraph."""

    fields: dict[str, Any]
    title: str
    context: str
    place: str


def read_examples(
    path: FilePath, *, keep_unanswerable: bool = False, rule: str = FOLDED
) -> tuple[list[Example], list[str]]:
    """The examples in a file, and notices that count what was repaired or left out.

    Args:
        path: a file in any form that docs/data.md lists.
        keep_unanswerable: whether to return the questions that the file marks as unanswerable.
        rule: the tokeniser's rule, by which an answer without a right offset is placed.
    """
    rows = list(_rows_of_file(path))
    labelled = any(_listed_answers(row) for row in rows)
    counts: Counter[str] = Counter()
    places: dict[str, str] = {}
    passage_of = cache(partial(Passage, rule=rule))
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
        if _is_impossible(row) or (labelled and listed == []):
            if keep_unanswerable:
                examples.append(Example(identifier, row.title, question, row.context, (), True))
            else:
                counts["unanswerable"] += 1
            continue
        counts["unlabelled"] += labelled and listed is None
        counts["empty"] += not row.context
        answers = tuple(_placed(answer, passage_of(row.context), counts) for answer in listed or ())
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
    if counts["empty"]:
        notices.append(f"Questions with an empty passage: {counts['empty']:,}.")
    return notices


def _rows_of_file(path: FilePath) -> Iterator[_Row]:
    """The content tells the format, so that pipes and archives need no telling name."""
    content = read_bytes(path)
    if content.startswith(tables.PARQUET_MARK):
        records = tables.read_parquet(content, path)
    else:
        text = decode(content, path)
        del content
        if _is_json(text, path):
            yield from _rows_of_json(parse_json_values(text, path), path)
            return
        records = tables.read_csv(text, path)
    for place, record in records:
        yield from _rows_of_record(record, place)


def _is_json(text: str, path: FilePath) -> bool:
    suffixes = set(Path(path).name.lower().split(".")[1:])
    if suffixes & {"json", "jsonl"}:
        return True
    # The title above a table may begin with a bracket too.
    return bool(_JSON_START.match(text)) and not suffixes & {"csv", "tsv"}


def _rows_of_json(values: list[tuple[int, Any]], path: FilePath) -> Iterator[_Row]:
    is_mrqa = False
    for line, value in values:
        place = f"{path}, line {line}" if len(values) > 1 else str(path)
        if isinstance(value, dict) and value.keys() == {"header"}:
            is_mrqa = True
        elif is_mrqa:
            yield from map(_from_mrqa, _rows_of_record(value, place))
        else:
            yield from _rows_of_value(value, place)


def _rows_of_value(value: Any, place: str) -> Iterator[_Row]:
    if isinstance(value, list):
        name, records = "", value
    elif isinstance(value, dict) and "data" in value and "context" not in value:
        name, records = "data", _field(value, "data", list, place)
    else:
        yield from _rows_of_record(value, place)
        return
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


def _from_mrqa(row: _Row) -> _Row:
    """MRQA's scorer goes by "qid", and the places of its answers are in "detected_answers"."""
    fields = dict(row.fields)
    if "qid" in fields:
        fields["id"] = fields["qid"]
    place = f"{row.place}, detected_answers"
    detected = defaultdict(list)
    for answer in _checked(fields.get("detected_answers", []), list, place):
        for span in _field(answer, "char_spans", list, place):
            if len(_checked(span, list, place)) != 2:
                raise InputError(f"{place}: expected [first, last], but found {span!r:.40}.")
            first, last = (_offset(end, place) for end in span)
            text = _field(answer, "text", str, place)
            # The text may be an alias, or in another case: the passage has what is to be learnt.
            written = row.context[first : last + 1] if 0 <= first <= last else ""
            detected[text].append({"text": written or text, "answer_start": first})
    if detected:
        texts = [text for text, _ in _listed_answers(row) or ()]
        texts += [text for text in detected if text not in texts]
        places = {text: cycle(found) for text, found in detected.items()}
        fields["answers"] = [next(places[text]) if text in places else text for text in texts]
    return row._replace(fields=fields)


def _identifier(row: _Row) -> str:
    value = row.fields.get("id")
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    return _field(row.fields, "id", str, row.place)


def _is_impossible(row: _Row) -> bool:
    value = row.fields.get("is_impossible")
    spelt = str(value or "").strip().lower().removesuffix(".0")
    if spelt not in _TRUTH:
        raise InputError(
            f"{row.place}: expected true or false as 'is_impossible', but found {value!r:.40}."
        )
    return _TRUTH[spelt]


def _listed_answers(row: _Row) -> list[GoldAnswer] | None:
    """The answers as the file gives them, or None if it says nothing about them."""
    answers = row.fields.get("answers")
    if answers is None:
        return _plain_answer(row) if "answer" in row.fields else None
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


def _plain_answer(row: _Row) -> list[GoldAnswer] | None:
    """A table's "answer" and "answer_start". An empty cell says that there is no answer."""
    text = row.fields["answer"]
    if type(text) in (int, float):  # a column of years
        text = str(text).removesuffix(".0")
    if text in (None, ""):
        return []
    if not isinstance(text, str):
        return None
    return [GoldAnswer(text, _offset(row.fields.get("answer_start"), row.place))]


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
    if value in (None, ""):
        return -1
    # A column with empty cells is often written as floats.
    with suppress(TypeError, ValueError, OverflowError):
        return int(float(value))
    raise InputError(
        f"{place}: expected a whole number as 'answer_start', but found {value!r:.40}."
    )


def _placed(answer: GoldAnswer, passage: Passage, counts: Counter[str]) -> GoldAnswer:
    """The answer where the file says that it is, or else where it is found."""
    text, start = answer
    if text.strip() and start >= 0 and passage.text.startswith(text, start):
        return answer
    found = passage.find(answer)
    if found is None:
        counts["absent"] += 1
        return GoldAnswer(text, -1)
    counts["moved"] += start != -1
    return found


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
