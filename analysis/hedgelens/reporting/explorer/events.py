"""The explorer's event lists: diagonals by category, events with no diagonal, and others."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.probing.categories import (
    CATEGORIES,
    categorise_diagonals,
    compute_extents,
    find_corpus_diagonals,
    mask_targeted_events,
)
from hedgelens.probing.tokens import get_token_context
from hedgelens.reporting import charts
from hedgelens.reporting.explorer.contributions import EventList
from hedgelens.reporting.probe_views import ProbeView
from hedgelens.reporting.results import Results

_CONTEXT_TOKENS = 6  # on each side of the target
_DEFAULT_OFFSET = 3  # of the cell that is selected for an event with no diagonal


def list_event_kinds(results: Results, event_lists: Mapping[str, EventList]) -> dict[str, str]:
    """Return the label of each kind of event, by its value in the explorer's address."""
    return {
        **charts.CATEGORY_NAMES,
        "censored": "Censored",
        "non_diagonal": f"{results.target.heading} with no diagonal",
        **{kind: event_list.label for kind, event_list in event_lists.items()},
    }


def count_reported_events(results: Results, view: ProbeView) -> dict[str, int]:
    """Return the number of events of each kind at the study's threshold, as in the report."""
    summary = results.read(view.predictions.detect_diagonals())
    counts = {category: int(getattr(summary, category).count.value) for category in CATEGORIES}
    return counts | {"censored": int(summary.censored), "non_diagonal": int(summary.non_diagonal)}


def list_events(
    results: Results,
    view: ProbeView,
    heatmap: np.ndarray,
    threshold: float,
    event_lists: Mapping[str, EventList],
    pieces: Sequence[list[bytes]],
) -> list[dict[str, Any]]:
    """Return the events of every kind for `heatmap` at `threshold`, clearest first.

    `extent` is the number of cells that a diagonal spans, and 0 for any other event. `pieces`
    has the tokens of each response.
    """
    labels, max_offset = view.load_labels(results), results.study.probes.offsets
    detector = results.study.diagonals.model_copy(update={"threshold": threshold})
    diagonals = find_corpus_diagonals(heatmap, labels, detector)
    diagonals = categorise_diagonals(diagonals, labels, detector, view.predictions.censor)
    diagonals = diagonals.assign(extent=compute_extents(diagonals, heatmap, labels, detector))
    is_targeted = mask_targeted_events(labels.hedges, diagonals, detector.hit_within)
    tables = [
        diagonals.sort_values(["length", "forecast"], ascending=False, kind="stable"),
        _select_default_cells(labels.hedges[~is_targeted], "non_diagonal", max_offset),
    ]
    for kind, event_list in event_lists.items():
        tables.append(_select_default_cells(event_list.positions, kind, max_offset))
    return [
        {
            "kind": row.category,
            "response": row.response,
            "anchor": row.anchor,
            "offset": row.offset,
            "extent": row.extent,
            "context": get_token_context(
                pieces[row.response], row.anchor + row.offset, _CONTEXT_TOKENS
            ),
        }
        for table in tables
        for row in table.itertuples(index=False)
    ]


def _select_default_cells(events: pd.DataFrame, kind: str, max_offset: int) -> pd.DataFrame:
    """Return a heatmap cell that points at each of `events` (`response` and `position`)."""
    offsets = np.minimum(events["position"], min(_DEFAULT_OFFSET, max_offset))
    cells = {"response": events["response"], "anchor": events["position"] - offsets}
    return pd.DataFrame(cells).assign(offset=offsets, category=kind, extent=0)
