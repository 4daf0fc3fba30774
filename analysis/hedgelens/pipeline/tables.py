"""Any result as plain tables, for export and for comparison."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.cache.codec import get_named_children
from hedgelens.stats.estimates import Estimate

STATISTICS_TABLE = "statistics"


def flatten_result(result: Any) -> dict[str, pd.DataFrame]:
    """Return the tables in `result` by their dotted paths. Arrays are left out.

    Its single numbers and estimates form one more table, `STATISTICS_TABLE`.
    """
    tables, statistics = {}, []
    for path, leaf in _list_leaves(result, ""):
        if isinstance(leaf, pd.DataFrame):
            tables[path] = leaf
        elif isinstance(leaf, Estimate):
            statistics.append((path or "value", leaf.value, leaf.low, leaf.high, leaf.why))
    if statistics:
        columns = ["name", "value", "low", "high", "why"]
        tables[STATISTICS_TABLE] = pd.DataFrame(statistics, columns=columns)
    return tables


def _list_leaves(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int | float | np.number):
        yield path, Estimate(float(value))
    elif isinstance(value, str):
        yield path, pd.DataFrame({"text": [value]})
    elif isinstance(value, pd.Series):
        yield path, value.to_frame("value" if value.name is None else value.name)
    elif isinstance(value, Estimate) or (children := get_named_children(value)) is None:
        yield path, value
    else:
        for key, child in children.items():
            yield from _list_leaves(child, f"{path}.{key}".lstrip("."))
