"""Conversions of well-known prompt data sets to plain tables."""

import re
from typing import Any

import pandas as pd

from hedgelens.progress import log_message

_PLACEHOLDER = re.compile(r"(?<!{){[a-z]+(_[a-z]+)+}")


def convert_forecast_bench(table: pd.DataFrame, file_name: str) -> pd.DataFrame:
    """Drop the records that combine other questions, and prefix ids that two sources share."""
    if list(table).count("combination_of") == 1:
        is_combined = table["combination_of"].map(lambda parts: isinstance(parts, list))
        if count := is_combined.sum():
            log_message(f"{file_name}: left out {count} records that only combine other ones.")
            table = table[~is_combined]
    if list(table).count("id") == 1 and list(table).count("source") == 1:
        ids, sources = table["id"].map(str), table["source"].map(str)
        has_id = table["id"].fillna("").ne("")
        is_shared = sources.groupby(ids).transform("nunique").gt(1) & has_id
        table = table.assign(id=table["id"].mask(is_shared, sources + "/" + ids))
    return table


def convert_mt_bench(table: pd.DataFrame, column: str, file_name: str) -> pd.DataFrame:
    """If `column` has lists of user turns, keep the first: the others depend on a response."""

    def is_text_list(value: Any) -> bool:
        return isinstance(value, list) and {*map(type, value)} == {str}

    turns = table[column]
    if table.empty or not turns.map(is_text_list).all():
        return table
    if count := turns.map(len).gt(1).sum():
        log_message(
            f"{file_name}: {count} records have further turns of the user, which are ignored."
        )
    table = table.assign(**{column: turns.map(lambda texts: texts[0])})
    return table if "id" in table else table.rename(columns={"question_id": "id"})


def warn_unfilled_placeholders(prompts: pd.Series, file_name: str) -> None:
    """Log how many of `prompts` contain a placeholder such as `{due_date}`."""
    if placeholders := [match[0] for match in map(_PLACEHOLDER.search, prompts) if match]:
        log_message(
            f"{file_name}: {len(placeholders)} of {len(prompts)} prompts hold unfilled "
            f"placeholders, such as {placeholders[0]}. The model gets them as they are, unless a "
            "template uses `fill`."
        )
