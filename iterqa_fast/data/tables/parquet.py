"""Read a Parquet file, in which a cell may hold a list."""

import math
from collections.abc import Sequence
from typing import Any

from iterqa_fast.data.files import FilePath, check_expansion, decode
from iterqa_fast.data.tables.columns import (
    Row,
    Table,
    column_numbers,
    is_header,
    name_columns,
    tidied,
)
from iterqa_fast.errors import InputError

MARK = b"PAR1"

_ROWS_AT_ONCE = 64


def read(content: bytes, path: FilePath, needed: Sequence[str]) -> Table:
    """The rows of a Parquet file, without those that are empty."""
    rows = []
    for number, typed in enumerate(_typed_rows(content, path, needed), start=1):
        place = f"{path}, row {number}"
        row = {name: _as_in_json(value, place) for name, value in typed.items()}
        if any(str(value).strip() for value in row.values() if value):
            rows.append((place, tidied(row, needed, place)))
    return Table(rows)


def _typed_rows(content: bytes, path: FilePath, needed: Sequence[str]) -> list[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError as error:
        raise InputError(f"{path}: reading Parquet needs pyarrow: pip install pyarrow") from error
    rows: list[Row] = []
    size = 0
    try:
        file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(content))
        header = file.schema_arrow.names
        if not is_header(header, needed):
            raise InputError(f"{path}: expected {name_columns(needed)}, but found {header[:10]}.")
        names = {header[number]: name for name, number in column_numbers(header, path).items()}
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_expansion(path, len(content), sum(group.total_byte_size for group in groups))
        for batch in file.iter_batches(_ROWS_AT_ONCE, columns=list(names)):
            size += batch.nbytes  # The metadata counts a repeated value only once.
            check_expansion(path, len(content), size)
            rows += batch.rename_columns([names[name] for name in batch.schema.names]).to_pylist()
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise InputError(
            f"{path}: cannot read this Parquet file, which seems to be cut off or damaged "
            f"({str(error).splitlines()[0]})."
        ) from error
    return rows


def _as_in_json(value: Any, place: str) -> Any:
    """Null and NaN are empty cells. Dates, decimals, UUIDs and bytes become text."""
    if isinstance(value, bytes):
        return decode(value, place)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return value if isinstance(value, int | float | str | list | dict) else str(value)
