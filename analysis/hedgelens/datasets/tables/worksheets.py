"""The stored cells of an xlsx file's sheets.

`openpyxl.load_workbook` creates an object for every cell that a merged range, a hyperlink or a
row's last column covers. Its lower-level parser, used here, visits only the cells in the file.
"""

import contextlib
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils.cell import get_column_letter
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from hedgelens.datasets.tables import limits
from hedgelens.datasets.tables.rows import InvalidCell

SparseRows = dict[int, dict[int, Any]]  # nonempty values by row number and column number


class _SheetParser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        return super().parse_cell(element) | {"has_formula": element.find(FORMULA_TAG) is not None}


def read_sheets(path: Path) -> dict[str, SparseRows]:
    """Return the cells of each sheet by title. A vertically merged cell is in each of its rows."""
    reader = ExcelReader(path, read_only=True, data_only=True, keep_links=False)
    with contextlib.closing(reader.archive) as archive:
        member_sizes = {member.filename: member.file_size for member in archive.infolist()}
        limits.check_archive_size(path, sum(member_sizes.values()))
        reader.read_manifest()
        reader.read_strings()
        reader.read_workbook()
        apply_stylesheet(archive, reader.wb)
        titles_by_member = {
            relationship.target: sheet.name
            for sheet, relationship in reader.parser.find_sheets()
            if relationship.target in member_sizes and "chartsheet" not in relationship.Type
        }
        sheets, merged_cell_count, character_count = {}, 0, 0
        for member, title in titles_by_member.items():
            with archive.open(member) as file:
                parser = _SheetParser(
                    file,
                    reader.shared_strings,
                    data_only=True,
                    epoch=reader.wb.epoch,
                    date_formats=reader.wb._date_formats,
                    timedelta_formats=reader.wb._timedelta_formats,
                )
                rows = _parse_rows(parser)
            ranges = parser.merged_cells.mergeCell if parser.merged_cells else ()
            merged_cell_count += sum(cells.size["rows"] * cells.size["columns"] for cells in ranges)
            limits.check_count(
                path, merged_cell_count, limits.MAX_MERGED_CELL_COUNT, "cells in merged ranges"
            )
            for merged_range in ranges:
                _fill_merged_range(rows, merged_range)
            # Any number of cells can refer to one shared string.
            values = (value for cells in rows.values() for value in cells.values())
            character_count += sum(len(value) for value in values if isinstance(value, str))
            limits.check_unpacked_size(path, character_count)
            sheets[title] = rows
    return sheets


def _parse_rows(parser: _SheetParser) -> SparseRows:
    unescape_text = functools.cache(unescape)  # so that a shared string stays one object
    rows = {}
    for number, cells in parser.parse():
        values = {cell["column"]: _get_value(cell, unescape_text) for cell in cells}
        if nonempty_values := {column: value for column, value in values.items() if value != ""}:
            rows[number] = nonempty_values
    return rows


def _fill_merged_range(rows: SparseRows, merged_range: Any) -> None:
    """Copy the range's value down its first column, into the rows that have other values."""
    column = merged_range.min_col
    value = rows.get(merged_range.min_row, {}).get(column)
    if value is None:
        return
    for number in range(merged_range.min_row, merged_range.max_row + 1):
        if number in rows:
            rows[number][column] = value


def _get_value(
    cell: dict[str, Any], unescape_text: Callable[[str], str]
) -> str | int | float | InvalidCell:
    value = cell["value"]
    if cell["data_type"] == "e":
        return _make_invalid_cell(cell, f"it holds the error {value}")
    if value is None and cell["has_formula"] and cell["data_type"] == "n":
        return _make_invalid_cell(
            cell,
            "its formula has no stored value. Open the workbook in a spreadsheet program and "
            "save it",
        )
    if value is None:
        return ""
    if isinstance(value, int | float):
        return value
    return unescape_text(str(value))


def _make_invalid_cell(cell: dict[str, Any], problem: str) -> InvalidCell:
    return InvalidCell(f"cell {get_column_letter(cell['column'])}{cell['row']}: {problem}")
