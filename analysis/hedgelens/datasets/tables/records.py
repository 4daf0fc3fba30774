"""JSON and JSON Lines files."""

import json
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any, Self

import pandas as pd

from hedgelens.datasets.tables.delimited import number_nonblank_lines
from hedgelens.datasets.tables.limits import check_table_shape
from hedgelens.datasets.tables.rows import (
    ColumnNames,
    Table,
    normalize_column_name,
    select_single_table,
)
from hedgelens.datasets.textfiles import read_text, read_verbatim_text
from hedgelens.errors import InputError


class _FloatLiteral(float):
    """A JSON number that prints as it was written, so that the ids 1.1 and 1.10 stay distinct."""

    literal: str

    def __new__(cls, literal: str) -> Self:
        number = super().__new__(cls, literal)
        number.literal = literal
        return number

    def __repr__(self) -> str:
        return self.literal


def read_json_lines(path: Path, expected_names: ColumnNames) -> Table:
    """Read a file with one record or string per line. Rows are numbered by line."""

    def parse_frame(text: str) -> pd.DataFrame:
        lines = number_nonblank_lines(text).items()
        records = {number: _parse_json(line, path, number) for number, line in lines}
        return build_frame(records, expected_names, path)

    return _parse_table(read_verbatim_text(path), parse_frame)


def read_json(path: Path, expected_names: ColumnNames) -> Table:
    """Read a list of records, an object of columns or a pandas layout. Rows count from 1."""

    def parse_frame(text: str) -> pd.DataFrame:
        if not text.strip():
            raise InputError(f"{path} is empty.")
        value = _parse_json(text, path)
        if isinstance(value, dict):
            records = _extract_pandas_records(value, expected_names, path)
            value = records or _extract_records(value, expected_names, path)
        if not isinstance(value, list):
            raise InputError(f"{path} holds a single value; expected a list of records.")
        return build_frame(dict(enumerate(value, start=1)), expected_names, path)

    return _parse_table(read_verbatim_text(path), parse_frame)


def read_shared_fields(path: Path) -> dict[str, Any]:
    """Return the scalars that a JSON file has beside its list of records, such as a due date."""
    if path.suffix.lower() != ".json":
        return {}
    value = _parse_json(read_text(path), path)
    if not isinstance(value, dict):
        return {}
    return {
        normalize_column_name(key): item
        for key, item in value.items()
        if isinstance(item, str | int | float)
    }


def _parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    """Parse `text`, which starts at line `first_line` of `path`."""
    try:
        return json.loads(text, parse_float=_parse_float)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        excerpt = text[error.pos : error.pos + 30].partition("\n")[0]
        location = repr(excerpt) if excerpt else "the end of the line"
        message = f"{path}, row {line}: not valid JSON at {location}: {error.msg}."
        if error.msg == "Extra data":
            message += " A file with a record on each line must end in .jsonl."
        elif text in ("[", "{"):
            message += " A file with one JSON value over several lines must end in .json."
        raise InputError(message) from None
    except RecursionError:
        raise InputError(f"{path} is nested too deeply.") from None
    except ValueError:
        raise InputError(f"{path} has an integer with too many digits. Quote it.") from None


def build_frame(records: dict[int, Any], expected_names: ColumnNames, path: Path) -> pd.DataFrame:
    """Return a row for each nonempty one of `records`, which are keyed by row number."""
    rows = {}
    for number, record in records.items():
        fields = record if isinstance(record, dict) else {expected_names[0]: record}
        row = {normalize_column_name(key): value for key, value in fields.items()}
        if len(row) < len(fields):
            raise InputError(f"{path}, row {number}: two keys differ only in letter case.")
        if any(value not in (None, "") for value in row.values()):
            rows[number] = row
    check_table_shape(path, len(rows), len({name for row in rows.values() for name in row}))
    return pd.DataFrame(list(rows.values()), index=list(rows), dtype=object)


def _parse_table(text: str, parse_frame: Callable[[str], pd.DataFrame]) -> Table:
    """The normalized version has literal text in NFC, and escaped code points as written."""
    verbatim = parse_frame(text)
    if unicodedata.is_normalized("NFC", text):
        return Table(verbatim, verbatim)
    return Table(verbatim, parse_frame(unicodedata.normalize("NFC", text)))


def _parse_float(literal: str) -> float:
    number = float(literal)
    return number if repr(number) == literal else _FloatLiteral(literal)


def _extract_pandas_records(
    value: dict[str, Any], expected_names: ColumnNames, path: Path
) -> list[Any] | None:
    """Return the records of `DataFrame.to_json`'s columns, index or split layout, if it is one."""
    if all(isinstance(item, dict) for item in value.values()):
        if _has_column([value], expected_names):
            index = dict.fromkeys(row for cells in value.values() for row in cells)
            check_table_shape(path, len(index), len(value))
            return [{name: cells.get(row) for name, cells in value.items()} for row in index]
        records = list(value.values())
        if _has_column(records, expected_names):
            if _has_column(records, ("id",)):
                return records
            return [{"id": key, **record} for key, record in value.items()]
    match value:
        case {"columns": [*names], "data": [*rows]} if all(isinstance(row, list) for row in rows):
            return [dict(zip(map(str, names), row, strict=False)) for row in rows]
    return None


def _extract_records(value: dict[str, Any], expected_names: ColumnNames, path: Path) -> list[Any]:
    """Return the records of an object of columns, a single record, or a list under one key."""
    lists = {key: items for key, items in value.items() if isinstance(items, list)}
    has_scalar_id = any(normalize_column_name(key) == "id" for key in value.keys() - lists.keys())
    has_nested_ids = any(_has_column(items, ("id",)) for items in lists.values())
    if "start" in expected_names and has_scalar_id and not has_nested_ids:
        return [value]  # one record with its list of spans
    record_lists = {
        key: items for key, items in lists.items() if _has_column(items, expected_names)
    }
    if record_lists:
        return select_single_table(record_lists, "keys", path, expected_names)
    columns = [
        items for key, items in lists.items() if normalize_column_name(key) in expected_names
    ]
    if any(not isinstance(item, dict) for items in columns for item in items):
        if len({len(items) for items in lists.values()}) > 1:
            raise InputError(f"{path}: the lists {', '.join(lists)} differ in length.")
        return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
    if _has_column([value], expected_names):
        return [value]
    return select_single_table(lists if len(lists) == 1 else {}, "keys", path, expected_names)


def _has_column(records: list[Any], names: ColumnNames) -> bool:
    keys = (key for record in records if isinstance(record, dict) for key in record)
    return any(normalize_column_name(key) in names for key in keys)
