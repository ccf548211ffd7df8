"""What all formats of tables share: the columns that are read, and how cells become a row."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from iterqa_fast.data.files import FilePath
from iterqa_fast.data.gold import START_KEYS, TEXT_KEYS, may_hold_answers
from iterqa_fast.errors import InputError

COLUMNS = ("question", "context", "id", "qid", "title", "is_impossible", *TEXT_KEYS, *START_KEYS)
MOST_TITLE_LINES = 100

Row = dict[str, Any]


class Table(NamedTuple):
    """Each row with its place in the file. Rows without an id are numbered from 1."""

    rows: list[tuple[str, Row]]
    notices: Sequence[str] = ()


def _letters(name: str) -> str:
    return re.sub(r"[\s\ufeff_.-]", "", name.lower())


_BY_LETTERS = {_letters(name): name for name in COLUMNS}


def column_name(cell: str) -> str | None:
    """The one of `COLUMNS` that a header's cell names, in any case and with any spacing."""
    return _BY_LETTERS.get(_letters(cell))


def is_header(cells: Sequence[str], needed: Sequence[str]) -> bool:
    return set(needed) <= set(map(column_name, cells))


def name_columns(needed: Sequence[str]) -> str:
    """For messages: "the columns 'question' and 'context'"."""
    return f"the column{'s' * (len(needed) > 1)} {' and '.join(map(repr, needed))}"


def column_numbers(header: Sequence[str], path: FilePath) -> dict[str, int]:
    """Where each known column stands, and each other one that may hold answers."""
    numbers: dict[str, int] = {}
    for number, cell in enumerate(header):
        if name := column_name(cell):
            if name in numbers:
                raise InputError(f"{path}: two columns are called {name!r}. Rename or delete one.")
            numbers[name] = number
        elif may_hold_answers(cell):
            numbers[cell] = number
    return numbers


def holds_data(cells: Sequence[str], header: Sequence[str]) -> bool:
    """Empty rows hold none, nor does a header that is repeated where two tables were joined."""
    return bool("".join(cells).strip()) and cells != header


def row_of_cells(
    cells: Sequence[str], columns: dict[str, int], needed: Sequence[str], place: str
) -> Row:
    """Cells that are missing at the row's end count as empty."""
    row = {name: cells[number] if number < len(cells) else "" for name, number in columns.items()}
    return tidied(row, needed, place)


def tidied(row: Row, needed: Sequence[str], place: str) -> Row:
    """`row` without spaces around its texts. A passage keeps them, as answer_start counts them."""
    row = {
        name: value.strip() if isinstance(value, str) and name != "context" else value
        for name, value in row.items()
    }
    if not any(str(row.get(name, "")).strip() for name in (*needed, "context")):
        raise InputError(f"{place}: this row has nothing in {name_columns(needed)}. Delete it.")
    if row.get("id") == "":
        raise InputError(f"{place}: the id is empty. Fill it in, or delete the whole column.")
    return row
