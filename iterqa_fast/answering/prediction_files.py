"""Files of predictions: SQuAD's JSON object, or a table that a spreadsheet opens."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from iterqa_fast.data.files import (
    FilePath,
    begins_as_json,
    decode,
    open_binary,
    parse_json_values,
    read_bytes,
)
from iterqa_fast.data.tables import parse_table
from iterqa_fast.errors import InputError
from iterqa_fast.runs.outputs import Kind

COLUMNS = ("id", "question", "answer", "score", "start", "end")
SEARCH_COLUMNS = (*COLUMNS, "file")

_DELIMITERS = {".csv": ",", ".tsv": "\t"}
_LONGEST_HEADER = 1000
_UNWRITTEN = {".xlsx", ".xls", ".ods", ".parquet"}
# A spreadsheet would run such a cell as a formula, unless an apostrophe comes first.
_FORMULA = re.compile(r"'*\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")


def check_format(path: Path) -> None:
    """Refuses a name that promises a format which `format_predictions` does not write."""
    if path.suffix.lower() in _UNWRITTEN:
        raise InputError(f"Cannot write {path.suffix} files. End --out in .csv, .tsv or .json.")


def format_predictions(
    rows: Iterable[Mapping[str, Any]], columns: Collection[str], path: Path
) -> bytes:
    """A table of `columns` if `path` is named as one, and else `{id: answer text}` as JSON."""
    suffixes = [suffix.lower() for suffix in path.suffixes]
    suffix = next((s for s in reversed(suffixes) if s not in (".gz", ".bz2", ".xz")), "")
    if suffix not in _DELIMITERS:
        return _as_json({row["id"]: row["answer"] for row in rows})
    text = io.StringIO()
    csv.writer(text, delimiter=_DELIMITERS[suffix]).writerow(columns)
    writer = csv.writer(text, delimiter=_DELIMITERS[suffix], quoting=csv.QUOTE_NONNUMERIC)
    writer.writerows([_as_cell(row[name]) for name in columns] for row in rows)
    # Without the mark, Excel takes the file for Windows-1252.
    return codecs.BOM_UTF8 + text.getvalue().encode(errors="backslashreplace")


def _as_json(answers: Mapping[str, str]) -> bytes:
    return (json.dumps(answers, indent=0) + "\n").encode()


def _as_cell(value: Any) -> Any:
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def _from_cell(value: Any) -> str:
    text = "" if value is None else str(value)
    return text.removeprefix("'") if _FORMULA.match(text) else text


def read_predictions(path: FilePath) -> dict[str, str]:
    """Each question's id with its answer text, from a JSON object or a table with those columns."""
    content = read_bytes(path)
    if begins_as_json(content):
        return _from_json(content, path)
    predictions = {}
    for place, row in parse_table(content, path, needed=("id", "answer")).rows:
        if (identifier := _from_cell(row["id"])) in predictions:
            raise InputError(f"{place}: the id {identifier!r:.40} has an answer already.")
        predictions[identifier] = _from_cell(row["answer"])
    return predictions


def _from_json(content: bytes, path: FilePath) -> dict[str, str]:
    values = parse_json_values(decode(content, path), path)
    predictions = values[0][1]
    expected = f"{path}: expected one JSON object of the form {{id: answer text}}"
    if len(values) > 1:
        raise InputError(f"{expected}, but a second value begins on line {values[1][0]}.")
    if not isinstance(predictions, dict):
        raise InputError(f"{expected}, but found {predictions!r:.40}.")
    for identifier, answer in predictions.items():
        if not isinstance(answer, str):
            raise InputError(f"{expected}, but {identifier!r:.40} has {answer!r:.40}.")
    return predictions


def has_our_header(text: str) -> bool:
    """Whether `text` begins as a table of predictions does, with any delimiter."""
    names = re.findall(r'[^\s",;\ufeff]+', text[:_LONGEST_HEADER].partition("\n")[0])
    return tuple(names) in (COLUMNS, SEARCH_COLUMNS)


def predictions_kind(ids: Collection[str]) -> Kind:
    """The files that predictions for the questions `ids` may replace.

    A table of gold answers has `id` and `answer` too, and many a file of settings is an object of
    strings. So a table must have exactly our columns, and an object our layout or one of the `ids`.
    """

    def includes(path: Path) -> bool:
        with suppress(InputError), open_binary(path) as stream:
            first = stream.readline(_LONGEST_HEADER)
            if not begins_as_json(first):
                return has_our_header(first.decode(errors="replace"))
            content = first + stream.read()
            answers = _from_json(content, path)
            return not answers or content == _as_json(answers) or not answers.keys().isdisjoint(ids)
        return False

    return Kind("a file of predictions", includes)
