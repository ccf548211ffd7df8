"""Read the sheet of a workbook (xlsx, xlsb, xls or ods) that has the wanted header."""

import io
import zipfile
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from iterqa_fast.data.files import FilePath, check_expansion
from iterqa_fast.data.tables.columns import (
    MOST_TITLE_LINES,
    Table,
    column_numbers,
    holds_data,
    is_header,
    name_columns,
    row_of_cells,
)
from iterqa_fast.errors import InputError

_ZIP_MARK, _XLS_MARK = b"PK\x03\x04", b"\xd0\xcf\x11\xe0"
MARKS = (_ZIP_MARK, _XLS_MARK)

# A sheet is read as a rectangle, which one stray cell can make huge.
_MOST_CELLS = 20_000_000

_Range = tuple[tuple[int, int], tuple[int, int]]  # the first and the last cell's row and column


class _Sheet(NamedTuple):
    name: str
    rows: list[list[str]]
    header_number: int  # from 1, as a spreadsheet shows it


def read(content: bytes, path: FilePath, needed: Sequence[str]) -> Table:
    """The rows under the header. Two sheets with one may be a training and a test set."""
    sheets = _sheets_with_header(content, path, needed)
    if not sheets:
        raise InputError(f"{path}: no visible sheet has a header with {name_columns(needed)}.")
    if len(sheets) > 1:
        raise InputError(
            f"{path}: the sheets {[sheet.name for sheet in sheets]} all have "
            f"{name_columns(needed)}. Hide all but one, or save that one as a file of its own."
        )
    ((name, rows, header_number),) = sheets
    header = rows[header_number - 1]
    columns = column_numbers(header, path)
    placed = []
    for number, cells in enumerate(rows[header_number:], start=header_number + 1):
        if holds_data(cells, header):
            place = f"{path}, sheet {name!r}, row {number}"
            placed.append((place, row_of_cells(cells, columns, needed, place)))
    return Table(placed)


def _sheets_with_header(content: bytes, path: FilePath, needed: Sequence[str]) -> list[_Sheet]:
    sheets = []
    for sheet, merged in _visible_sheets(content, path):
        top = sheet.to_python(skip_empty_area=False, nrows=MOST_TITLE_LINES)
        for number, cells in enumerate(top, start=1):
            if is_header([_as_text(cell) for cell in cells], needed):
                _check_size(sheet, path)
                sheets.append(_Sheet(sheet.name, _texts(sheet, merged), number))
                break
    return sheets


def _check_size(sheet: Any, path: FilePath) -> None:
    height, width = (last + 1 for last in sheet.end)
    if height * width > _MOST_CELLS:
        raise InputError(
            f"{path}: the sheet {sheet.name!r} spans {height:,} rows and {width:,} columns, and "
            f"the limit is {_MOST_CELLS:,} cells. Delete its stray cells, or save it as CSV UTF-8."
        )


def _visible_sheets(content: bytes, path: FilePath) -> Iterator[tuple[Any, list[_Range]]]:
    """Each sheet, with its ranges of merged cells."""
    try:
        import python_calamine as calamine
    except ImportError as error:
        raise InputError(f"{path}: to read a workbook, pip install python-calamine") from error
    try:
        if content.startswith(_ZIP_MARK):
            members = zipfile.ZipFile(io.BytesIO(content)).infolist()
            check_expansion(path, len(content), sum(member.file_size for member in members))
        book = calamine.CalamineWorkbook.from_filelike(io.BytesIO(content))
        for about in book.sheets_metadata:
            is_table = about.typ == calamine.SheetTypeEnum.WorkSheet
            if is_table and about.visible == calamine.SheetVisibleEnum.Visible:
                try:
                    sheet = book.get_sheet_by_name(about.name, load_merged_cells=True)
                    yield sheet, sheet.merged_cell_ranges
                except calamine.MergedCellsNotSupported:  # in an ods file
                    yield book.get_sheet_by_name(about.name, load_merged_cells=False), []
    except (calamine.CalamineError, zipfile.BadZipFile, OSError) as error:
        raise InputError(
            f"{path}: cannot read it as a workbook ({error}). It is cut off, has a password, or "
            "is another kind of file. If it is an archive, give it the suffix .zip."
        ) from error


def _texts(sheet: Any, merged: list[_Range]) -> list[list[str]]:
    """A cell that is merged over several rows, as a title or a passage may be, is in them all."""
    rows = [list(map(_as_text, cells)) for cells in sheet.to_python(skip_empty_area=False)]
    for (top, column), (bottom, _) in merged:
        for cells in rows[top + 1 : bottom + 1]:
            if column < len(cells) and any(cells):
                cells[column] = rows[top][column]
    return rows


def _as_text(cell: Any) -> str:
    """A workbook has only floats, and shows 15 of their digits: 1915.0 was typed as 1915."""
    return f"{cell:.15g}" if isinstance(cell, float) else str(cell)
