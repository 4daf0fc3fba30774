"""Excel workbooks."""

from pathlib import Path

from hedgelens.datasets.tables.limits import MAX_CELL_COUNT, check_count
from hedgelens.datasets.tables.rows import (
    METADATA_COLUMNS,
    ColumnNames,
    Table,
    build_table,
    check_valid_cells,
    find_header,
    select_single_table,
)
from hedgelens.errors import InputError
lazy from hedgelens.datasets.tables.worksheets import read_sheets


def read_workbook(path: Path, expected_names: ColumnNames) -> Table:
    """Read the one sheet of `path` whose header has one of `expected_names`."""
    try:
        sheets = read_sheets(path)
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise
        raise InputError(f"{path} is not a readable xlsx workbook: {error}") from None
    tables, cell_count = {}, 0
    for title, sparse_rows in sheets.items():
        used_columns = sorted({column for cells in sparse_rows.values() for column in cells})
        cell_count += len(sparse_rows) * len(used_columns)
        check_count(path, cell_count, MAX_CELL_COUNT, "cells in its nonempty rows and columns")
        rows = [
            (number, [cells.get(column, "") for column in used_columns])
            for number, cells in sparse_rows.items()
        ]
        header = find_header(rows, expected_names)
        if header.names:
            tables[title] = build_table(rows, header, expected_names, path, str.strip)
    table = select_single_table(tables, "sheets", path, expected_names)
    check_valid_cells(table.verbatim, (*expected_names, *METADATA_COLUMNS), path)
    return table
