"""Read CSV, TSV, workbooks and Parquet as the flat rows that JSON Lines would hold."""

from collections.abc import Sequence

from iterqa_fast.data.files import FilePath, read_bytes
from iterqa_fast.data.tables import delimited, parquet, workbooks
from iterqa_fast.data.tables.columns import Table

__all__ = ["Table", "parse_table", "read_table"]


def read_table(path: FilePath, needed: Sequence[str]) -> Table:
    """The table in `path`, whose header must have the `needed` ones of `columns.COLUMNS`."""
    return parse_table(read_bytes(path), path, needed)


def parse_table(content: bytes, path: FilePath, needed: Sequence[str]) -> Table:
    """`read_table` for the content of `path`, which tells its format whatever its name is."""
    if content.startswith(parquet.MARK):
        table = parquet.read(content, path, needed)
    elif content.startswith(workbooks.MARKS):
        table = workbooks.read(content, path, needed)
    else:
        table = delimited.read(content, path, needed)
    for number, (_, row) in enumerate(table.rows, start=1):
        row.setdefault("id", row.get("qid", str(number)))
    return table
