"""The answers that a row states, in any of the shapes in which tools write them."""

import ast
import json
import math
import re
from contextlib import suppress
from typing import Any

from iterqa_fast.data.examples import GoldAnswer
from iterqa_fast.data.fields import checked, field
from iterqa_fast.errors import InputError

# The dotted names are those of a flattened Hugging Face table.
TEXT_KEYS = ("answers", "answer", "answer_text", "answers.text")
START_KEYS = ("answer_start", "answers.answer_start", "answers.start")
_INNER_START_KEYS = ("answer_start", "start", "start_offset")
_NO_NUMBER = ("", "nan", "na", "n/a", "#n/a", "none", "null")

_ANSWER_LIKE = re.compile(r"(?<!plausible_)(?<!detected_)(?<!has_)answers?[\W_]*(text|\d+)?\W*$")

_LIST_START = re.compile(
    r"""[\[({]\s*["']|\[\s*+(?:\{|np\.|(?:nan|NaN|None|null)?\s*\]$|[\d\s,.-]+\]$)|array\(\["""
)
# A string needs no closing quote here, or each later quote would start another search for one.
_PIECE = re.compile(
    r"""(?P<value>'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?|-?\d[\d.e+]*|None\b|nan\b)"""
    r"|(?P<numpy>\s+|,\s*dtype=[^)]*|(?:array|np\.\w+)(?=\())|.",
    re.DOTALL,
)


def stated_answers(fields: dict[str, Any], context: str, place: str) -> list[GoldAnswer] | None:
    """The answers under the first key that has any, or None if the row has none of the keys.

    An answer without an offset has the start -1. Empty texts are no answers.
    """
    keys = [key for key in TEXT_KEYS if key in fields]
    for key in keys:
        value = fields[key]
        if isinstance(value, str) and _is_written_list(value, context):
            value = _parse_list(value, key, place)
        entries = _entries(value, fields, place)
        answers = [_answer(entry, f"{place}, {key}") for entry in entries]
        if answers := [answer for answer in answers if answer.text.strip()]:
            return answers
    return [] if keys else None


def may_hold_answers(key: str) -> bool:
    """Whether a key that is not read, such as "gold_answer" or "Answer 2", sounds as if it does."""
    return key not in TEXT_KEYS and _ANSWER_LIKE.search(key.lower()) is not None


def is_empty(value: Any) -> bool:
    """Whether `value` is what some tool writes for an empty cell."""
    return value in (None, "", []) or (isinstance(value, float) and math.isnan(value))


def offset(value: Any, place: str) -> int:
    """`value` as a whole number, and -1 if it is empty."""
    if is_empty(value) or str(value).strip().lower() in _NO_NUMBER:
        return -1
    # A column with empty cells is often written as floats.
    with suppress(TypeError, ValueError, OverflowError):
        return int(float(value))
    raise InputError(
        f"{place}: expected a whole number as 'answer_start', but found {value!r:.40}."
    )


def _entries(value: Any, fields: dict[str, Any], place: str) -> list[dict[str, Any]]:
    """One object for each answer. Texts that stand alone have their offsets in a parallel list."""
    if isinstance(value, dict):
        texts = _as_list(field(value, "text", object, place))
        starts = _first_of(value, _INNER_START_KEYS)
    else:
        texts, starts = _as_list(value), _first_of(fields, START_KEYS)
    if isinstance(starts, str) and starts.startswith("["):
        starts = _parse_list(starts, "answer_start", place)
    if is_empty(starts) or not isinstance(starts, list):
        starts = [starts] + [None] * len(texts)
    elif texts and len(starts) != len(texts):
        raise InputError(
            f"{place}: expected one 'answer_start' for each 'text', "
            f"but found {len(starts)} for {len(texts)}."
        )
    return [
        text if isinstance(text, dict) else {"text": text, "answer_start": start}
        for text, start in zip(texts, starts)
    ]


def _answer(entry: dict[str, Any], place: str) -> GoldAnswer:
    text = field(entry, "text", object, place)
    if is_empty(text):
        return GoldAnswer("", -1)
    if isinstance(text, int | float):  # a column of years
        text = str(text).removesuffix(".0")
    return GoldAnswer(checked(text, str, place), offset(_first_of(entry, _INNER_START_KEYS), place))


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _first_of(fields: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((fields[key] for key in keys if not is_empty(fields.get(key))), None)


def _is_written_list(cell: str, context: str) -> bool:
    """What the passage itself says, such as "[1]", is an answer and no list."""
    cell = cell.strip()
    return cell == "[]" or (_LIST_START.match(cell) is not None and cell not in context)


def _parse_list(cell: str, key: str, place: str) -> Any:
    """A list that was written into one cell, as JSON or as Python or numpy print it."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(_without_numpy(cell))
    raise InputError(
        f"{place}: cannot read the list in {key!r}, which begins {cell[:40]!r}. Export the table "
        "as Parquet or JSON Lines with its lists as lists, or give it an 'answer' column with "
        "plain text."
    )


def _without_numpy(cell: str) -> str:
    """`array(['a' 'b'], dtype=object)` as `(['a','b'])`. Python would join those two strings."""
    pieces = []
    after_value = False
    for match in _PIECE.finditer(cell):
        if match["numpy"]:
            continue
        if after_value and (match["value"] or match[0] in "[({"):
            pieces.append(",")
        pieces.append("None" if match[0] == "nan" else match[0])
        after_value = bool(match["value"]) or match[0] in "])}"
    return "".join(pieces)
