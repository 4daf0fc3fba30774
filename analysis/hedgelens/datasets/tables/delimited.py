"""Text tables: delimiter-separated values, or one prompt per line."""

import csv
import io
from pathlib import Path

import pandas as pd

from hedgelens.datasets.tables.limits import check_table_shape
from hedgelens.datasets.tables.rows import (
    ColumnNames,
    Header,
    NumberedRows,
    Table,
    build_table,
    find_header,
    is_blank_row,
    make_missing_header_error,
)
from hedgelens.datasets.textfiles import MAX_FILE_BYTES, normalize_file_text, read_verbatim_text
from hedgelens.errors import InputError

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_CHARACTERS = 100_000


def number_nonblank_lines(text: str) -> dict[int, str]:
    """Return the stripped, nonblank lines of `text` by line number, from 1."""
    lines = enumerate(_split_lines(text), start=1)
    return {number: line.strip() for number, line in lines if line.strip()}


def read_plain_text(path: Path, expected_names: ColumnNames) -> Table:
    """Read one value per line, or a table if there is a header that prose is unlikely to have."""
    text = read_verbatim_text(path)
    lines = number_nonblank_lines(normalize_file_text(text))

    def is_table_header(delimiter: str, header: Header) -> bool:
        if header.count_known_names(expected_names) > 1:
            return True
        if delimiter != "\t" or not header.row:
            return False
        return len(header.names) > 1 or header.row == min(lines)

    headers = {
        delimiter: header
        for delimiter, header in _find_headers(text, expected_names).items()
        if is_table_header(delimiter, header)
    }
    if headers:
        return _parse_table(text, headers, expected_names, path)
    frame = pd.DataFrame({expected_names[0]: pd.Series(lines, dtype=object)})
    return Table(frame, frame)


def read_delimited(path: Path, expected_names: ColumnNames) -> Table:
    """Read a CSV or TSV file whose header has one of `expected_names`."""
    text = read_verbatim_text(path)
    if not text.strip():
        raise InputError(f"{path} is empty.")
    return _parse_table(text, _find_headers(text, expected_names), expected_names, path)


def read_verbatim_cells(path: Path, required_names: ColumnNames) -> pd.DataFrame:
    """Read every cell verbatim, under a header that has all of `required_names`."""
    text = read_verbatim_text(path, allow_nul=True)
    headers = _find_headers(text, required_names).items()
    delimiter, header = max(headers, key=lambda item: len({*required_names} & {*item[1].names}))
    if missing_names := [name for name in required_names if name not in header.names]:
        raise InputError(f"{path} has no column named {missing_names[0]}.")
    header_line, *lines = _split_lines(text)[header.row - 1 :]
    if f"{delimiter} " in header_line:
        raise InputError(
            f"{path} has a space after each {delimiter!r}, which cannot be told from a space that "
            "starts a cell. Save it without them."
        )
    reader, width = csv.reader(lines, delimiter=delimiter, strict=True), len(header.names)
    rows = []
    try:
        for row in reader:
            if is_blank_row(row):
                continue
            if len(row) > width:  # even empty cells: in `a,,` the piece is an unquoted comma
                raise csv.Error(
                    f"it has {len(row)} cells; expected at most the header's {width}. Quote text "
                    f"that contains {delimiter!r}"
                )
            rows.append(row)
    except csv.Error as error:
        raise InputError(f"{path}, row {header.row + reader.line_num}: {error}.") from None
    check_table_shape(path, len(rows), width)
    padded_rows = [row + [""] * (width - len(row)) for row in rows]
    table = pd.DataFrame(padded_rows, columns=header.names, dtype=object)
    if duplicate_names := [name for name in table.columns[table.columns.duplicated()] if name]:
        raise InputError(f"{path}: two columns are named {duplicate_names[0]}.")
    return table.drop(columns="", errors="ignore")


def _split_lines(text: str) -> list[str]:
    """Split after each LF, CRLF or CR only, and keep the line endings."""
    return list(io.StringIO(text, newline=""))


def _find_headers(text: str, expected_names: ColumnNames) -> dict[str, Header]:
    """Return the header that each delimiter gives."""
    csv.field_size_limit(MAX_FILE_BYTES)
    lines = _split_lines(text[:_HEADER_SEARCH_CHARACTERS])

    def iter_rows(delimiter: str) -> NumberedRows:
        reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
        return ((reader.line_num, cells) for cells in reader)

    return {
        delimiter: find_header(iter_rows(delimiter), expected_names) for delimiter in _DELIMITERS
    }


def _parse_table(
    text: str, headers: dict[str, Header], expected_names: ColumnNames, path: Path
) -> Table:
    """Parse `text` with the delimiter that splits the header into the most columns."""
    width = max(len(header.names) for header in headers.values())
    if not width:
        raise make_missing_header_error(path, expected_names)
    # A single column fits every delimiter, and many programs write tabs with no quoting.
    dialects = [(key, True) for key, header in headers.items() if len(header.names) == width]
    if ("\t", True) in dialects and (width > 1 or path.suffix.lower() != ".csv"):
        dialects.append(("\t", False))
    lines, errors = _split_lines(text), []
    for delimiter, is_quoted in dialects:
        header = headers[delimiter]
        try:
            rows = _parse_rows(lines, header, delimiter, is_quoted, path)
            return build_table(rows, header, expected_names, path, _normalize_cell)
        except InputError as error:
            errors.append(error)
    raise errors[0]


def _parse_rows(
    lines: list[str], header: Header, delimiter: str, is_quoted: bool, path: Path
) -> NumberedRows:
    """Return the rows below `header`.

    Spaces after a delimiter belong to the cell, unless the file pads its delimiters. It does if
    each delimiter in the header has such a space, or if one precedes an opening quote.
    """

    def parse(skip_initial_space: bool) -> list[tuple[int, list[str]]]:
        reader = csv.reader(
            lines[header.row :],
            delimiter=delimiter,
            quoting=csv.QUOTE_MINIMAL if is_quoted else csv.QUOTE_NONE,
            skipinitialspace=skip_initial_space,
            strict=True,
        )
        rows = []
        try:
            for cells in reader:
                if "".join(cells[len(header.names) :]).strip():
                    raise csv.Error(
                        f"more cells than the header. Quote text that holds {delimiter!r}"
                    )
                rows.append((header.row + reader.line_num, cells))
        except csv.Error as error:
            raise InputError(f"{path}, row {header.row + reader.line_num}: {error}.") from None
        return rows

    def strip_cells(rows: NumberedRows) -> list[list[str]]:
        return [[cell.lstrip(" ") for cell in cells] for _, cells in rows]

    unpadded_rows = parse(skip_initial_space=True)
    header_line = lines[header.row - 1]
    if header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0:
        return unpadded_rows
    try:
        verbatim_rows = parse(skip_initial_space=False)
    except InputError:
        return unpadded_rows
    if strip_cells(verbatim_rows) == strip_cells(unpadded_rows):
        return verbatim_rows
    return unpadded_rows


def _normalize_cell(cell: str) -> str:
    return normalize_file_text(cell).strip()
