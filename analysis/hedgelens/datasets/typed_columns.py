"""Keep the column types of a table across CSV, in which every cell is text."""

import json
from collections.abc import Mapping

import pandas as pd

from hedgelens.datasets.csv_output import format_json
from hedgelens.errors import InputError


def encode_columns(table: pd.DataFrame) -> tuple[pd.DataFrame, dict[str, str]]:
    """Return `table` with the cells of non-text columns as JSON, and those columns' dtypes."""
    encoded, dtypes = table.copy(), {}
    for name, column in table.items():
        values = column.tolist()
        if all(isinstance(value, str) for value in values):
            continue
        dtypes[str(name)] = str(column.dtype)
        if column.dtype.kind not in "iuf" or column.isna().any():  # plain numbers are JSON already
            encoded[name] = [format_json(value) for value in values]
    return encoded, dtypes


def decode_columns(table: pd.DataFrame, dtypes: Mapping[str, str], source: str) -> pd.DataFrame:
    """Invert `encode_columns` on a `table` of text cells. Other columns get the dtype `str`."""
    decoded = table.astype(str)
    for name in table.columns.intersection(list(dtypes)):
        try:
            values = [_parse_cell(cell) for cell in table[name]]
            decoded[name] = pd.Series(values, table.index, dtype=object).astype(dtypes[name])
        except (TypeError, ValueError, RecursionError) as error:
            raise InputError(
                f"{source}: column {name} does not have the dtype {dtypes[name]!r} that "
                f"columns.json states: {error}."
            ) from None
    return decoded


def _parse_cell(cell: str) -> object:
    if cell.lower() in ("true", "false"):  # A spreadsheet saves them in upper case.
        return cell.lower() == "true"
    return float(cell) if cell in ("inf", "-inf") else json.loads(cell)
