"""Finding the header among rows of cells, and building a table from the rows below it."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hedgelens.datasets.tables.limits import check_table_shape
from hedgelens.datasets.textfiles import normalize_text
from hedgelens.errors import InputError

ColumnNames = tuple[str, ...]  # normalized names, of which a header must have at least one
NumberedRows = Iterable[tuple[int, list[Any]]]

METADATA_COLUMNS = ("id", "group")
_MAX_TITLE_ROWS = 8


class Table(NamedTuple):
    """Two versions of a file's table, with the same index, columns and Python object cells.

    `verbatim` has the text as stored, which span offsets index. `normalized` has the text from
    which prompts are made: what is normalized depends on the format, and enters response keys.
    """

    verbatim: pd.DataFrame
    normalized: pd.DataFrame


@dataclass(frozen=True)
class InvalidCell:
    """A workbook cell with no usable value, which is an error only if its column is used."""

    reason: str


class Header(NamedTuple):
    """A row's number, from 1, and its normalized cells. Row 0 means that none was found."""

    row: int
    names: list[str]

    def count_known_names(self, expected_names: ColumnNames) -> int:
        """Return how many of `expected_names` and `METADATA_COLUMNS` the header has."""
        return len({*self.names} & {*expected_names, *METADATA_COLUMNS})

    @property
    def nonempty_names(self) -> list[str]:
        return [name for name in self.names if name]


def normalize_column_name(cell: object) -> str:
    """Return `cell` as a column name: stripped, lowercase and in Unicode NFC."""
    return normalize_text(str(cell)).strip().lower()


def is_blank_row(cells: list[Any]) -> bool:
    """Return whether `cells` are all blank, or are the closing fence of a Markdown code block."""
    return "".join(str(cell).strip() for cell in cells) in ("", "```")


def find_header(rows: NumberedRows, expected_names: ColumnNames) -> Header:
    """Return the first of `rows` that has one of `expected_names`, unless it is a title.

    A row is a title if one shortly below it has more known names, or has several where it has one.
    """
    candidates = (Header(number, [*map(normalize_column_name, cells)]) for number, cells in rows)
    nonempty_rows = (row for row in candidates if row.nonempty_names)
    header = next((row for row in nonempty_rows if {*row.names} & {*expected_names}), Header(0, []))
    for row in itertools.islice(nonempty_rows, _MAX_TITLE_ROWS):
        is_fuller = row.count_known_names(expected_names) > header.count_known_names(expected_names)
        text_cell_count = sum(not name.isdigit() for name in row.nonempty_names)
        is_wider = len(header.nonempty_names) == 1 and text_cell_count > 1
        if {*row.names} & {*expected_names} and (is_fuller or is_wider):
            header = row
    return header


def build_table(
    rows: NumberedRows,
    header: Header,
    expected_names: ColumnNames,
    path: Path,
    normalize: Callable[[str], str],
) -> Table:
    """Return the `rows` below `header`, without blank rows and repetitions of the header.

    `normalize` is applied to each text cell of the normalized version.
    """
    rows = [row for row in rows if row[0] > header.row and not is_blank_row(row[1])]
    width = len(header.names)
    check_table_shape(path, len(rows), width)
    data_rows: dict[int, list[Any]] = {}
    for number, cells in rows:
        cells = (cells + [""] * width)[:width]
        names = [*map(normalize_column_name, cells)]
        if names == header.names or is_blank_row(names):
            continue
        if not data_rows and len(header.nonempty_names) == 1 and "".join(names) in expected_names:
            raise InputError(
                f"{path}: either row {header.row} or row {number} could be the header. Delete "
                "the other, or name the `column`."
            )
        data_rows[number] = cells
    normalized_rows = [
        [normalize(cell) if isinstance(cell, str) else cell for cell in cells]
        for cells in data_rows.values()
    ]
    index = list(data_rows)
    return Table(
        pd.DataFrame(list(data_rows.values()), index=index, columns=header.names, dtype=object),
        pd.DataFrame(normalized_rows, index=index, columns=header.names, dtype=object),
    )


def check_valid_cells(table: pd.DataFrame, names: ColumnNames, path: Path) -> None:
    """Raise `InputError` if a column of `table` with one of `names` has an `InvalidCell`."""
    for cell in table.loc[:, table.columns.isin(names)].to_numpy().flat:
        if isinstance(cell, InvalidCell):
            raise InputError(f"{path}, {cell.reason}.")


def select_single_table[T](
    candidates: dict[str, T], container_kind: str, path: Path, expected_names: ColumnNames
) -> T:
    """Return the only value of `candidates`. `container_kind` is "sheets" or "keys"."""
    if len(candidates) > 1:
        raise InputError(
            f"{path}: several {container_kind} hold a table: {', '.join(candidates)}. Keep one."
        )
    if not candidates:
        raise make_missing_header_error(path, expected_names)
    return next(iter(candidates.values()))


def make_missing_header_error(path: Path, expected_names: ColumnNames) -> InputError:
    """Return the error for a file that has none of `expected_names`."""
    return InputError(f"{path} has no header row or key with one of: {', '.join(expected_names)}.")
