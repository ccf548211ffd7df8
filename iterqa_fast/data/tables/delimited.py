"""Read CSV and TSV, and refuse a file in which rows were cut off or have run together."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from iterqa_fast.data.files import FilePath, decode_or_guess
from iterqa_fast.data.tables.columns import (
    MOST_TITLE_LINES,
    Table,
    column_name,
    column_numbers,
    holds_data,
    is_header,
    name_columns,
    row_of_cells,
)
from iterqa_fast.errors import InputError

# The first wins a tie, so a table of one column may have commas in its cells.
_DELIMITERS = "\t,;|"
_LONGEST_HEADER = 10_000
_LONGEST_CELL = 2**31 - 1

_QUOTING_ADVICE = 'put such a cell in "quotes", and double those inside.'


class _Header(NamedTuple):
    line: int  # from 1
    cells: list[str]
    delimiter: str
    spaced: bool  # whether a space follows each delimiter


class _Record(NamedTuple):
    place: str
    cells: list[str]
    lines: list[str]


def read(content: bytes, path: FilePath, needed: Sequence[str]) -> Table:
    """The rows under the first line that names the `needed` columns."""
    text, notices = decode_or_guess(content, path)
    lines = io.StringIO(text, newline="").readlines()
    header = _find_header(lines, path, needed)
    columns = column_numbers(header.cells, path)
    width, fewest = len(header.cells), max(columns[name] for name in needed) + 1
    records = [r for r in _records(lines, header, path) if holds_data(r.cells, header.cells)]
    for record in records:
        if _has_run_together(record, header, fewest, columns.get("question", 0)):
            raise InputError(
                f"{record.place}: a cell begins with a quotation mark, and takes in the cells "
                f"after it up to the next one. If that is not meant, {_QUOTING_ADVICE} If it is, "
                "save the table as a workbook."
            )
        if "".join(record.cells[width:]).strip() or len(record.cells) < fewest:
            raise InputError(
                f"{record.place}: expected {width} cells, as in the header, but found "
                f"{len(record.cells)}. Put a cell that holds the separator or a line break in "
                '"quotes".'
            )
    if records and _seems_cut_off(records, width, columns.get("context")):
        raise InputError(
            f"{records[-1].place}: the file seems to be cut off in this row. If the row is whole, "
            f"give it all {width} cells and end it with a line break."
        )
    rows = [(place, row_of_cells(cells, columns, needed, place)) for place, cells, _ in records]
    return Table(rows, notices)


def _find_header(lines: list[str], path: FilePath, needed: Sequence[str]) -> _Header:
    """The delimiter is the one at which the line falls into the most known columns."""
    for number, line in enumerate(lines[:MOST_TITLE_LINES], start=1):
        if len(line) > _LONGEST_HEADER:
            continue
        readings = []
        for delimiter in _DELIMITERS:
            spaced = 0 < line.count(delimiter) == line.count(delimiter + " ")
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=spaced))
            if is_header(cells, needed):
                readings.append(_Header(number, cells, delimiter, spaced))
        if readings:
            return max(readings, key=lambda header: len({*map(column_name, header.cells)} - {None}))
    first = next(filter(None, map(str.strip, lines)), "")
    found = f"the file begins {first[:80]!r}" if first else "the file is empty"
    raise InputError(
        f"{path}: expected JSON, Parquet, a workbook, or a table whose header has "
        f"{name_columns(needed)} between commas, semicolons or tabs; but {found}."
    )


def _records(lines: list[str], header: _Header, path: FilePath) -> Iterator[_Record]:
    body = lines[header.line :]
    reader = csv.reader(
        body, strict=True, delimiter=header.delimiter, skipinitialspace=header.spaced
    )
    usual_limit = csv.field_size_limit(_LONGEST_CELL)
    done = 0
    try:
        for cells in reader:
            yield _Record(
                f"{path}, line {header.line + done + 1}", cells, body[done : reader.line_num]
            )
            done = reader.line_num
    except csv.Error as error:
        raise InputError(
            f"{path}, line {header.line + done + 1}: cannot read this row ({error}). Either the "
            f"file is cut off, or a cell begins with a quotation mark: {_QUOTING_ADVICE}"
        ) from error
    finally:
        csv.field_size_limit(usual_limit)


def _has_run_together(record: _Record, header: _Header, fewest: int, question: int) -> bool:
    """Whether the record's lines would be rows of their own, if quotation marks were mere text.

    A file that quotes nothing may open one cell with a quotation and end a later one in `12"`.
    """
    width, delimiter = len(header.cells), header.delimiter
    plain = [line.split(delimiter) for line in record.lines if line.strip()]
    if len(plain) == 1:
        return delimiter == "\t" and len(record.cells) < len(plain[0]) == width
    if width == 1 or not all(max(fewest, question + 1) <= len(cells) <= width for cells in plain):
        return False
    if delimiter == "\t" and all(len(cells) == width for cells in plain):
        return True
    # Passages are full of commas, so there it takes a question on every line.
    return all(cells[question].rstrip().endswith("?") for cells in plain)


def _seems_cut_off(records: list[_Record], width: int, context: int | None) -> bool:
    """Whether the last row stops early, in a way in which the rows before it do not."""
    *others, last = records
    is_short, is_open = len(last.cells) < width, not last.lines[-1].endswith(("\r", "\n"))
    if is_short and is_open and all(len(record.cells) >= width for record in others):
        return True
    ends_in_passage = len(last.cells) - 1 == context and not last.lines[-1].rstrip().endswith('"')
    if not (ends_in_passage and (is_short or is_open) and others):
        return False
    passage = len(last.cells) - 1
    return _stops_in_a_sentence(last.cells[passage]) and not any(
        _stops_in_a_sentence(record.cells[passage]) for record in others[-3:]
    )


def _stops_in_a_sentence(passage: str) -> bool:
    return bool(re.match(r"[\w,]", passage.rstrip()[-1:]))
