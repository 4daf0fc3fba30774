"""Binary labels for whole responses, paired with the responses' ids."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import numpy as np
import pandas as pd
from pydantic import TypeAdapter, ValidationError

from hedgelens.datasets.cells import format_identifier
from hedgelens.datasets.frames import has_id_index
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError

_BOOLEAN = TypeAdapter(bool)


def convert_response_labels(prompts: pd.DataFrame, labels: Any) -> np.ndarray:
    """Return 1, 0, or NaN for no label, for each row of `prompts`.

    `labels` is a column's name, values in the order of `prompts`, or a dict or Series by id.
    """
    ids = prompts["id"].tolist()
    if isinstance(labels, str):
        if normalize_column_name(labels) not in prompts:
            raise InputError(
                f"labels: the prompts have no column {labels!r}; they have {', '.join(prompts)}."
            )
        values = prompts[normalize_column_name(labels)].tolist()
    elif isinstance(labels, Mapping) or (isinstance(labels, pd.Series) and has_id_index(labels)):
        values = _order_by_id(labels.items(), ids)
    elif pd.api.types.is_list_like(labels) and not isinstance(labels, Set | pd.DataFrame):
        if isinstance(labels, pd.Series):
            _check_row_index(labels.index, ids)
        values = list(labels)
    else:
        raise InputError(
            "labels: expected a column's name, a list, or a dict or Series by id; got a "
            f"{type(labels).__name__}."
        )
    if len(values) != len(ids):
        raise InputError(f"labels: there are {len(values)} labels for {len(ids)} responses.")
    return np.array([_parse_label(value, id) for value, id in zip(values, ids, strict=True)])


def _order_by_id(items: Iterable[tuple[Any, Any]], ids: list[str]) -> list[Any]:
    known_ids, values_by_id = set(ids), {}
    for key, value in items:
        id = format_identifier(key)
        if id not in known_ids:
            raise InputError(f"labels: the run has no response with the id {id!r:.100}.")
        if id in values_by_id:
            raise InputError(f"labels: the id {id!r} is a duplicate.")
        values_by_id[id] = value
    return [values_by_id.get(id) for id in ids]


def _check_row_index(index: pd.Index, ids: list[str]) -> None:
    """Raise `InputError` unless the unnamed `index` can only mean the order of `ids`."""
    keys = [format_identifier(key) for key in index]
    is_row_numbers = index.equals(pd.RangeIndex(len(index))) and set(keys) != set(ids)
    if keys != ids and not is_row_numbers:
        raise InputError(
            "labels: the Series' index may hold ids or row numbers. Pass `labels.to_dict()` to "
            "pair by id, or `labels.tolist()` to pair by position."
        )


def _parse_label(value: Any, id: str) -> float:
    if not format_identifier(value):
        return np.nan
    try:
        return float(_BOOLEAN.validate_python(value))
    except ValidationError:
        raise InputError(
            f"labels: the label of response {id} is {value!r:.100}; expected a boolean, 0 or 1."
        ) from None
