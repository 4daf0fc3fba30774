"""Reading a table from a file of any supported format."""

from collections.abc import Callable
from pathlib import Path

from hedgelens.datasets.tables import delimited, parquet, records, workbooks
from hedgelens.datasets.tables.rows import ColumnNames, Table
from hedgelens.datasets.textfiles import check_file_size
from hedgelens.errors import InputError

_READERS: dict[str, Callable[[Path, ColumnNames], Table]] = {
    ".txt": delimited.read_plain_text,
    ".csv": delimited.read_delimited,
    ".tsv": delimited.read_delimited,
    ".xlsx": workbooks.read_workbook,
    ".json": records.read_json,
    ".jsonl": records.read_json_lines,
    ".ndjson": records.read_json_lines,
    ".parquet": parquet.read_parquet,
}


def read_table(path: Path, expected_names: ColumnNames) -> Table:
    """Read the table in `path`, with normalized column names.

    `expected_names` identify the header. Values with no header go in the first of those columns.
    """
    reader = _READERS.get(path.suffix.lower())
    if not reader:
        raise InputError(f"{path}: tables are read from {', '.join(_READERS)} files.")
    check_file_size(path)
    return reader(path, expected_names)
