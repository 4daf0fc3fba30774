"""Stores DataFrames as Parquet files."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

_ENCODINGS = {"f": "BYTE_STREAM_SPLIT", "i": "DELTA_BINARY_PACKED"}
_MIN_ENCODED_ROW_COUNT = 5000


def write_table(table: pd.DataFrame, path: Path, *, keep_index: bool = False) -> None:
    """Write `table`. A large numeric one uses Parquet's numeric encodings, which halve its size."""
    options: dict[str, Any] = {}
    is_numeric = all(
        isinstance(name, str) and isinstance(dtype, np.dtype) and dtype.kind in _ENCODINGS
        for name, dtype in table.dtypes.items()
    )
    if is_numeric and len(table) > _MIN_ENCODED_ROW_COUNT:
        dictionary_columns = [
            name
            for name in table.select_dtypes("floating")
            if table[name].nunique() < len(table) / 8
        ]
        encodings = {
            name: _ENCODINGS[table[name].dtype.kind]
            for name in table
            if name not in dictionary_columns
        }
        options = {
            "use_dictionary": dictionary_columns,
            "column_encoding": encodings,
            "compression_level": 12,
        }
    table.to_parquet(path, index=None if keep_index else False, compression="zstd", **options)


def write_exact_table(table: pd.DataFrame, path: Path) -> list[int]:
    """Write `table` with its index, and verify that it reads back unchanged.

    Returns:
        The `object_columns` to pass to `read_table`.

    Raises:
        ValueError: If Parquet cannot represent the table. The message says which part.
    """
    object_columns = [
        index
        for index, (_, column) in enumerate(table.items())
        if column.dtype == object and not any(isinstance(cell, np.ndarray) for cell in column)
    ]
    try:
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # verified below
            write_table(table, path, keep_index=True)
        stored = read_table(path, object_columns)
    except (pa.ArrowException, TypeError, OverflowError) as error:
        raise ValueError("; ".join(map(str, error.args))) from None

    for axis in ("index", "columns"):
        expected, actual = getattr(table, axis), getattr(stored, axis)
        if expected.names != actual.names or not expected.equals(actual):
            raise ValueError(f"its {axis} {expected!r} would be read back as {actual!r}")
    for (name, expected), (_, actual) in zip(table.items(), stored.items(), strict=True):
        if expected.dtype != actual.dtype:
            raise ValueError(
                f"column {name!r} has dtype {expected.dtype}, and would be read back as "
                f"{actual.dtype}"
            )
        if expected.dtype == object:
            for expected_cell, actual_cell in zip(expected, actual, strict=True):
                if not is_same_value(expected_cell, actual_cell):
                    raise ValueError(
                        f"{expected_cell!r} in column {name!r} would be read back as "
                        f"{actual_cell!r}"
                    )
    return object_columns


def read_table(path: Path, object_columns: Sequence[int] = ()) -> pd.DataFrame:
    """Read a table. The columns at the indices `object_columns` get Python objects as cells."""
    table = pd.read_parquet(path)
    if object_columns:
        arrow_table = pq.read_table(path)
        for index in object_columns:
            cells = arrow_table.column(index).to_pylist()
            table.isetitem(index, pd.Series(cells, table.index, dtype=object))
    return table


def is_same_value(expected: Any, actual: Any) -> bool:
    """Compare nested values. NaN equals NaN, but not None, and a list does not equal a tuple."""
    if expected is actual:
        return True
    containers = (pd.DataFrame, pd.Series, np.ndarray, dict, list, tuple)
    if isinstance(expected, containers) or isinstance(actual, containers):
        if type(expected) is not type(actual) or len(expected) != len(actual):
            return False
        if isinstance(expected, pd.DataFrame | pd.Series):
            return expected.equals(actual)
        if isinstance(expected, dict):
            return all(
                key in actual and is_same_value(expected[key], actual[key]) for key in expected
            )
        return all(map(is_same_value, expected, actual, strict=True))
    if expected is pd.NA or actual is pd.NA:
        return False
    return bool(expected == actual or (expected != expected and actual != actual))
