"""Span labels: for a response id, the character range of the response that is an event."""

import ast
import json
import math
import re
from collections.abc import Iterator, Mapping, Set
from pathlib import Path
from typing import Any

import pandas as pd

from hedgelens.datasets.cells import format_identifier
from hedgelens.datasets.frames import normalize_frame
from hedgelens.datasets.prompt_columns import extract_ids
from hedgelens.datasets.tables.files import read_table
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError

# Sorted (id, start, end, text), with slice semantics. `text` is "" unless the record states it.
Spans = tuple[tuple[str, int, int, str], ...]

_NESTED_COLUMNS = ("spans", "labels", "hard_labels")
_THOUSANDS_SEPARATED = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # "1.000" may be 1 or 1000


def read_spans(path: Path) -> Spans:
    """Read a table with one span per row, or with a list of spans in each record."""
    return _extract_spans(read_table(path, ("start", *_NESTED_COLUMNS)).normalized, str(path))


def convert_spans(spans: Any) -> Spans:
    """Convert a path, a data frame, or its records or columns, as `read_spans` reads a file."""
    if isinstance(spans, str | Path):
        return read_spans(Path(spans).expanduser())
    try:
        table = normalize_frame(pd.DataFrame(spans, dtype=object))
    except (TypeError, ValueError) as error:
        raise InputError(f"The spans are not a table: {error}.") from None
    return _extract_spans(table, "The spans")


def check_span_ids(spans: Spans, ids: Set[str]) -> None:
    """Raise `InputError` if one of `spans` has an id that is not in `ids`."""
    if unknown_ids := [id for id, *_ in spans if id not in ids]:
        raise InputError(f"A span has the id {unknown_ids[0]}, and no response does.")


def _extract_spans(table: pd.DataFrame, source: str) -> Spans:
    """`table` is indexed by the row numbers that error messages give."""
    for name in ("id", "start", "end", "stop", *_NESTED_COLUMNS):
        if list(table).count(name) > 1:
            raise InputError(f"{source}: there must be one column named {name}.")
    if not len(table):
        raise InputError(f"{source}: there are no spans.")
    if "start" in table:
        if "id" not in table:
            raise InputError(f"{source}: there must be one column named id.")
        cells = [[record] for record in table.filter(["start", "end", "stop"]).to_dict("records")]
    else:
        cells = table[_find_nested_column(table, source)].tolist()
    spans: set[tuple[str, int, int, str]] = set()
    for (row, id), cell in zip(extract_ids(table, source).items(), cells, strict=True):
        try:
            spans.update((id, *_parse_span(item)) for item in _iter_span_items(cell))
        except ValueError as error:
            raise InputError(f"{source}, row {row}: {error}.") from None
    if not spans:
        raise InputError(f"{source}: there are no spans.")
    return tuple(sorted(spans))


def _find_nested_column(table: pd.DataFrame, source: str) -> str:
    names = [name for name in _NESTED_COLUMNS if name in table]
    if not names:
        raise InputError(
            f"{source}: there must be one column named start, or a column of lists of spans named "
            f"{' or '.join(_NESTED_COLUMNS)}. The columns are: {', '.join(table)}."
        )
    if len(names) > 1:
        raise InputError(f"{source}: the columns {' and '.join(names)} could hold spans. Keep one.")
    return names[0]


def _iter_span_items(cell: Any) -> Iterator[Any]:
    """Yield the spans of one record. A missing or blank `cell` has none."""
    if not pd.api.types.is_list_like(cell):
        text = format_identifier(cell)
        cell = _parse_serialized_list(text) if text else []
    if isinstance(cell, Mapping):
        if pd.api.types.is_list_like(cell.get("start")):  # Hugging Face stores a list per field
            yield from pd.DataFrame(cell, dtype=object).to_dict("records")
        else:
            yield cell
    else:
        yield from cell


def _parse_serialized_list(text: str) -> list[Any]:
    """Parse a list that is stored as JSON or, as pandas writes it, as a Python literal."""
    for parse in (json.loads, ast.literal_eval):
        try:
            value = parse(text)
        except ValueError, TypeError, SyntaxError, RecursionError, MemoryError:
            continue
        if isinstance(value, list):
            return value
    raise ValueError(f"expected a list of spans; got {text!r:.100}")


def _parse_span(item: Any) -> tuple[int, int, str]:
    """Return the start, end and text of a `[start, end]` pair, or of a record with those fields."""
    text = ""
    if isinstance(item, Mapping):
        fields = {normalize_column_name(key): value for key, value in item.items()}
        offsets = [fields.get("start")]
        offsets += [fields[name] for name in ("end", "stop") if name in fields][:1]
        if len(offsets) == 2 and isinstance(fields.get("text"), str):
            text = fields["text"]
    elif pd.api.types.is_list_like(item) and len(item) == 2:
        offsets = list(item)
    else:
        raise ValueError(f"a span must be [start, end], or have those fields; got {item!r:.100}")
    start = _parse_offset(offsets[0])
    end = _parse_offset(offsets[1]) if len(offsets) == 2 else start + 1
    if end <= start:
        raise ValueError(
            "start and end must be whole numbers from 0, with end the larger; "
            f"got {start} and {end}"
        )
    return start, end, text


def _parse_offset(value: Any) -> int:
    text = str(value).strip()
    try:
        offset = float(text)
    except ValueError:
        offset = math.nan
    if not offset.is_integer() or offset < 0 or _THOUSANDS_SEPARATED.fullmatch(text):
        raise ValueError(f"start and end must be whole numbers from 0; got {value!r:.100}")
    return int(offset)
