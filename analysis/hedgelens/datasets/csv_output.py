"""Write tables as CSV in which a spreadsheet evaluates no cell as a formula."""

import csv
import json
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import is_numeric_dtype

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")


def format_csv(table: pd.DataFrame) -> str:
    """Return `table` as CSV, with text quoted and passed through `escape_formula`."""
    escaped = table.apply(_format_column).rename(columns=_format_cell)
    return escaped.to_csv(index=False, quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n")


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to a formula, or to a formula that already has apostrophes.

    The second case makes the escape reversible: `=` becomes `'=`, and `'=` becomes `''=`.
    """
    return f"'{text}" if is_formula(text.lstrip("'")) else text


def unescape_formula(text: str) -> str:
    """Invert `escape_formula`."""
    return text.removeprefix("'") if is_formula(text.lstrip("'")) else text


def is_formula(text: str) -> bool:
    """Return whether a spreadsheet could evaluate a cell that contains `text`."""
    return text.startswith(_FORMULA_PREFIXES) or text.lstrip().startswith("=")


def format_json(value: Any) -> str:
    """Return `value` as JSON, with arrays as lists and bytes as text."""
    return json.dumps(value, ensure_ascii=False, default=_convert_for_json)


def _format_column(column: pd.Series) -> pd.Series:
    return column if is_numeric_dtype(column) else column.map(_format_cell)


def _format_cell(value: Any) -> Any:
    if isinstance(value, list | dict | np.ndarray):
        return format_json(value)
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    return escape_formula(value) if isinstance(value, str) else value


def _convert_for_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return None if value is pd.NA or value is pd.NaT else str(value)
