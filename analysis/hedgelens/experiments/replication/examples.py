"""The heatmap around one hit and around one cancellation, above the response's tokens."""

from typing import Any, NamedTuple
from urllib.parse import urlencode

import pandas as pd

from hedgelens.experiments.replication import PART, probes
from hedgelens.probing.matching import select_inside_response
from hedgelens.probing.tokens import get_response_values
from hedgelens.reporting.exhibits import Figure, figure
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.explorer.contributions import ExplorerData, HeatmapCell
from hedgelens.reporting.heatmaps import plot_heatmap_over_text
from hedgelens.reporting.probe_views import ProbeView, collect_probe_views
from hedgelens.reporting.results import Results

_MAX_OFFSET = 10
_ANCHORS_BEFORE_TARGET, _ANCHORS_AFTER_TARGET = 12, 2


class _Example(NamedTuple):
    view: ProbeView
    diagonal: Any  # a row of the view's diagonals, or None if none fits a figure


def describe_examples(results: Results) -> str:
    """Return the section's paragraph, which says how the examples are chosen."""
    return (
        "A heatmap shows the probes' probability at each anchor and offset of one response. The "
        "examples are chosen by rule, among the diagonals that start within "
        f"{_MAX_OFFSET} tokens of a target inside the response: the longest hit of the "
        f"{_get_example_view(results, 'hit').name.lower()} probes, with a preference for one whose "
        f"target is exactly {results.target.with_article}, and the longest cancellation of the "
        "untuned probes. A category with no such diagonal has no figure."
    )


@figure(
    "hit",
    f"The longest hit within {_MAX_OFFSET} offsets.",
    "Each column is the activation after the token below it, and shows the probability of "
    "{a_hedge} at each distance ahead. The outlined cells all have the same target.",
    condition=lambda results: _find_example(results, "hit").diagonal is not None,
    explorer_view=lambda results: _build_explorer_address(results, "hit"),
)
def plot_hit(results: Results) -> Figure:
    """Plot the heatmap around the longest hit of the study's default probe view."""
    return _plot_example(results, "hit")


@figure(
    "cancellation",
    f"The untuned probe's longest cancellation within {_MAX_OFFSET} offsets.",
    "The target of the outlined cells is the underlined token, and no {hedge} comes near it.",
    condition=lambda results: _find_example(results, "cancellation").diagonal is not None,
    explorer_view=lambda results: _build_explorer_address(results, "cancellation"),
)
def plot_cancellation(results: Results) -> Figure:
    """Plot the heatmap around the untuned probes' longest cancellation."""
    return _plot_example(results, "cancellation")


def add_explorer_data(results: Results, data: ExplorerData) -> None:
    """Make the explorer open on the hit that the figure shows."""
    hit = _find_example(results, "hit").diagonal
    if hit is not None:
        data.example = HeatmapCell(int(hit.response), int(hit.anchor), int(hit.offset))


def _get_example_view(results: Results, category: str) -> ProbeView:
    """Return the default view for a hit, and the original study's probes for a cancellation."""
    if category == "hit":
        return next(iter(collect_probe_views(results).values()))
    return probes.build_untuned_view(results)


def _find_example(results: Results, category: str) -> _Example:
    view = _get_example_view(results, category)
    diagonals = results.read(view.predictions.detect_diagonals()).diagonals
    diagonals = select_inside_response(diagonals, category)
    candidates = diagonals[diagonals["offset"] <= _MAX_OFFSET]
    ranked = candidates.sort_values(["exact", "length", "forecast"], ascending=False, kind="stable")
    return _Example(view, next(ranked.itertuples(), None))


def _plot_example(results: Results, category: str) -> Figure:
    view, diagonal = _find_example(results, category)
    labels, response_index = view.load_labels(results), diagonal.response
    first_anchor = max(diagonal.target - _ANCHORS_BEFORE_TARGET, 0)
    last_anchor = min(diagonal.target + _ANCHORS_AFTER_TARGET, labels.lengths[response_index] - 1)
    data, chart = plot_heatmap_over_text(
        view.load_heatmap(results)[labels.row_responses == response_index, :_MAX_OFFSET],
        get_response_values(probes.load_responses(results), "pieces")[response_index],
        labels.hedges["position"][labels.hedges["response"] == response_index],
        pd.DataFrame([diagonal]),
        range(first_anchor, last_anchor + 1),
        view.colour,
        croppable=True,
    )
    return Figure(data.assign(id=labels.responses["id"][response_index], probe=view.name), chart)


def _build_explorer_address(results: Results, category: str) -> str:
    view, diagonal = _find_example(results, category)
    return urlencode(
        {
            "response": probes.load_responses(results)["id"][diagonal.response],
            "probe": view.key,
            "kind": category,
            "anchor": diagonal.anchor,
            "offset": diagonal.offset,
        }
    )


EXPERIMENT = Experiment(
    name="examples",
    dependencies=[probes.EXPERIMENT],
    section=ReportSection(part=PART, title="Examples", describe=describe_examples),
    exhibits=[plot_hit, plot_cancellation],
    add_explorer_data=add_explorer_data,
)
