"""The charts of a fitted probe, for notebooks and scripts."""

from collections.abc import Collection, Sequence
from typing import Any, Literal

import altair as alt
import numpy as np
import pandas as pd

from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import stack_tables
from hedgelens.reporting.heatmaps import plot_heatmap_over_text

_TOKENS_PER_LINE = 22
_MIN_SWEEP_HEIGHT, _MIN_LAYER_HEIGHT = 160, 12  # pixels
_MIN_GAIN_LIMIT = 0.05  # of the colour scale, so that a negligible gain stays pale
_PROBE, _BASELINE = "Probe", "Text baseline"


def plot_auc_curve(curve: pd.DataFrame) -> Any:
    """Return a chart of the probe's and the text baseline's AUC in `curve` (`Probe.curve`)."""
    column_names = ["offset", "value", "low", "high"]
    probe = curve[["offset", "auc", "low", "high"]].set_axis(column_names, axis=1)
    baseline = curve[["offset", "text_auc", "text_low", "text_high"]].set_axis(column_names, axis=1)
    data = stack_tables({_PROBE: probe, _BASELINE: baseline}).dropna(subset="value")
    colours = {_PROBE: charts.TUNED_COLOUR, _BASELINE: charts.BASELINE_COLOUR}
    chart = charts.plot_curves(data, colours, "", "Held-out AUC", rule=0.5)
    return charts.apply_theme(chart.properties(width=420, height=220))


def plot_layer_sweep(curve: pd.DataFrame, column: Literal["auc", "gain"]) -> Any:
    """Return a heatmap of `column` of `curve` (`LayerSweep.curve`) by layer and offset.

    For "auc", the lowest row is the text baseline. An undefined score has no cell.
    """
    cells = pd.DataFrame(
        {"row": curve["layer"].astype(str), "offset": curve["offset"], "value": curve[column]}
    )
    row_names = cells["row"].unique().tolist()[::-1]
    if column == "auc":
        title, domain = "Held-out AUC", [0, 0.5, 1]
        baseline = curve.drop_duplicates("offset")
        baseline_cells = baseline[["offset"]].assign(row=_BASELINE, value=baseline["text_auc"])
        cells = pd.concat([cells, baseline_cells])
        row_names.append(_BASELINE)
    else:
        limit = float(np.nanmax([_MIN_GAIN_LIMIT, *cells["value"].abs()]))
        title, domain = "AUC minus the text baseline's", [-limit, 0, limit]
    offsets = curve["offset"].unique().tolist()
    colours = [charts.WINE, "#F2F2F2", charts.TUNED_COLOUR]
    chart = (
        alt.Chart(alt.Data(values=cells.dropna().to_dict("records")))  # has no row limit
        .mark_rect()
        .encode(
            x=alt.X(
                "offset:O",
                title="Offset k (tokens ahead)",
                scale=alt.Scale(domain=offsets),
                axis=alt.Axis(labelAngle=0, labelOverlap=True, labelSeparation=4),
            ),
            y=alt.Y("row:O", title="Layer", scale=alt.Scale(domain=row_names)),
            color=alt.Color(
                "value:Q",
                scale=alt.Scale(domain=domain, range=colours, interpolate="rgb"),
                legend=alt.Legend(orient="right", title=None, tickCount=5),
            ),
        )
    )
    height = max(_MIN_SWEEP_HEIGHT, _MIN_LAYER_HEIGHT * len(row_names))
    return charts.apply_theme(chart.properties(title=title, width=420, height=height))


def plot_response_heatmap(
    heatmap: np.ndarray, pieces: Sequence[bytes], events: Collection[int], diagonals: pd.DataFrame
) -> Any:
    """Return one response's `heatmap` over its text, wrapped into lines.

    Rows that are all NaN are dropped. `plot_heatmap_over_text` describes the arguments.
    """
    heatmap = np.nan_to_num(heatmap[~np.isnan(heatmap).all(axis=1)])
    lines = []
    for start in range(0, len(heatmap), _TOKENS_PER_LINE):
        anchors = range(start, min(start + _TOKENS_PER_LINE, len(heatmap)))
        _, chart = plot_heatmap_over_text(
            heatmap, pieces, events, diagonals, anchors, charts.TUNED_COLOUR
        )
        lines.append(chart)
    return charts.apply_theme(alt.vconcat(*lines))
