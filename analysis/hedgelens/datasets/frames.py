"""Conversion of the Python objects that users pass as tables to data frames."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import pandas as pd

from hedgelens.datasets.prompt_columns import TEXT_COLUMNS
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError


def normalize_frame(frame: pd.DataFrame) -> pd.DataFrame:
    """Return `frame` with normalized column names and rows numbered from 1.

    An index named `id` becomes the `id` column, unless there is one.
    """
    frame = frame.rename(columns=normalize_column_name)
    if normalize_column_name(frame.index.name) == "id" and "id" not in frame:
        frame = frame.rename_axis("id").reset_index()
    return frame.set_axis(range(1, len(frame) + 1))


def has_id_index(series: pd.Series) -> bool:
    """Return whether the index of `series` is named `id` or holds strings, unlike row numbers."""
    return (
        normalize_column_name(series.index.name) == "id" or series.index.inferred_type == "string"
    )


def convert_prompts_to_frame(prompts: Any) -> pd.DataFrame:
    """Convert a frame, its columns or records, a list of prompts, or prompts by id."""
    if isinstance(prompts, pd.DataFrame):
        return prompts
    if isinstance(prompts, Mapping) and "role" not in prompts:
        return _convert_mapping(prompts)
    if isinstance(prompts, str | bytes | Set | Mapping) or not isinstance(prompts, Iterable):
        raise InputError(
            f"prompts: give a list of prompts, a dict of them by id, or the table from "
            f"read_prompts(path), and not a {type(prompts).__name__}."
        )
    items = list(prompts)
    if items and all(isinstance(item, Mapping) for item in items):
        if any("role" in item for item in items):
            raise InputError("prompts: put a conversation in a list of its own, as [messages].")
        frame = pd.DataFrame(items, dtype=object)
    else:
        frame = pd.DataFrame({"prompt": pd.Series(items, dtype=object)})
    if isinstance(prompts, pd.Series) and has_id_index(prompts):
        return frame.set_axis(prompts.index.rename("id"))
    return frame


def _convert_mapping(prompts: Mapping[Any, Any]) -> pd.DataFrame:
    """Convert prompts by id, a single record, or columns by name."""
    text_keys = [key for key in prompts if normalize_column_name(key) in TEXT_COLUMNS]
    if not text_keys:
        return pd.DataFrame({"id": [*prompts], "prompt": [*prompts.values()]}, dtype=object)
    value = prompts[text_keys[0]]
    is_conversation = isinstance(value, list) and all(isinstance(turn, Mapping) for turn in value)
    is_single_record = isinstance(value, str) or is_conversation
    try:
        return pd.DataFrame([prompts] if is_single_record else prompts, dtype=object)
    except (TypeError, ValueError) as error:
        raise InputError(f"The prompts are not columns of one length: {error}.") from None
