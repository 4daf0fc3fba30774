"""Conversions and checks of single table cells."""

import json
import re
from typing import Any

import pandas as pd


def format_identifier(value: Any) -> str:
    """Return an id or a group name as stripped text, which is empty for a missing value."""
    return "" if pd.isna(value) is True else str(value).strip()


def convert_number_to_text(value: Any) -> Any:
    """Return a number or a boolean as text, and any other value as it is."""
    return str(value) if isinstance(value, int | float) and not pd.isna(value) else value


def serialize_cell(value: Any) -> str:
    """Return `value` as JSON, with non-ASCII characters unescaped."""
    return json.dumps(value, ensure_ascii=False, default=str)


def has_lone_surrogate(value: Any) -> bool:
    """Return whether `value` has half of a surrogate pair: valid in JSON, but not tokenizable."""
    return bool(re.search("[\\ud800-\\udfff]", serialize_cell(value)))
