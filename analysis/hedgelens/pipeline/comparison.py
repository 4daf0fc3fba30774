"""How each of a study's results differs between two caches."""

from collections.abc import Iterator

import pandas as pd

from hedgelens.cache.stages import Record
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.tables import STATISTICS_TABLE, flatten_result


def compare_records(committed: Pipeline, recomputed: Pipeline) -> dict[str, str | None]:
    """Return, by record name, a description of the difference, or None if there is none."""
    return {
        name: _describe_record_change(record, recomputed.records[name])
        for name, record in committed.records.items()
    }


def pair_estimates(committed: Pipeline, recomputed: Pipeline) -> pd.DataFrame:
    """Return each committed estimate that has an interval, indexed by record and statistic.

    The columns are `value`, `low`, `high`, `why` and `recomputed_value`.
    """
    estimates = _collect_statistics(committed)
    estimates["recomputed_value"] = _collect_statistics(recomputed)["value"]
    return estimates.dropna(subset="low")


def describe_table_change(old: pd.DataFrame, new: pd.DataFrame) -> str | None:
    """Return how `new` differs from `old`, or None if they are equal."""
    if len(old) != len(new):
        return f"{len(old):,} rows became {len(new):,}"
    if old.equals(new):
        return None
    if not (old.columns.equals(new.columns) and old.index.equals(new.index)):
        return "its columns or its index changed"
    if "value" in new and pd.api.types.is_float_dtype(new["value"]):
        return _describe_largest_change(old.reset_index(drop=True), new.reset_index(drop=True))
    changed_count = (old.map(repr) != new.map(repr)).any(axis=1).sum()
    return f"{changed_count:,} of {len(new):,} rows differ"


def format_full_precision(value: float) -> str:
    """Return `value` to five significant digits, or "undefined" for NaN."""
    return "undefined" if pd.isna(value) else f"{value:,.5g}"


def _describe_record_change(old: Record, new: Record) -> str | None:
    if old.get_identity() == new.get_identity():
        return None
    if isinstance(old, GenerationRecord) and isinstance(new, GenerationRecord):
        changed_count = len(set(new.content_hashes) - set(old.content_hashes))
        return (
            f"{changed_count} of {len(new.content_hashes)} sequences are new; there were "
            f"{len(old.content_hashes)}"
        )
    changes = _describe_table_changes(flatten_result(old.load()), flatten_result(new.load()))
    return "; ".join(changes) or "its bytes differ outside its tables and estimates"


def _describe_table_changes(
    old_tables: dict[str, pd.DataFrame], new_tables: dict[str, pd.DataFrame]
) -> Iterator[str]:
    for name in sorted(old_tables.keys() & new_tables.keys()):
        if change := describe_table_change(old_tables[name], new_tables[name]):
            yield f"{name}: {change}" if name else change


def _collect_statistics(pipeline: Pipeline) -> pd.DataFrame:
    tables = {}
    for name, record in pipeline.records.items():
        if isinstance(record, GenerationRecord):
            continue
        table = flatten_result(record.load()).get(STATISTICS_TABLE)
        if table is not None:
            tables[name] = table.set_index("name")
    return pd.concat(tables)


def _describe_largest_change(old: pd.DataFrame, new: pd.DataFrame) -> str:
    """An estimate that gains or loses its value counts as the largest change."""
    old_values, new_values = old["value"], new["value"]
    changes = (new_values - old_values).abs().fillna(0)
    changes = changes.mask(old_values.isna() != new_values.isna(), float("inf"))
    if not changes.any():
        return "the same estimates"
    row = changes.idxmax()
    subject = new["name"][row] if "name" in new else "a value"
    old_text, new_text = map(format_full_precision, (old_values[row], new_values[row]))
    return f"{subject} moved most, from {old_text} to {new_text}"
