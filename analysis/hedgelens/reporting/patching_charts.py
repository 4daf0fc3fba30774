"""The chart of activation patching by layer and position."""

import json
from typing import Any

import altair as alt

from hedgelens.inference.position_patching import PatchingGrid
from hedgelens.reporting import charts


def plot_patching_grid(grid: PatchingGrid) -> Any:
    """Return a heatmap of `grid`, with a row per position from the first that has an effect."""
    cells, baseline = grid.cells, grid.target_difference
    effects = (cells["logit_difference"] - baseline).abs()
    first_position = min(cells["position"][effects > 0], default=0)
    labels = [
        _label_position(position, *pieces)
        for position, pieces in enumerate(zip(grid.source_pieces, grid.target_pieces, strict=True))
    ]
    data = cells[cells["position"] >= first_position]
    data = data.assign(token=[labels[position] for position in data["position"]])
    radius = float(effects.max()) or 1.0
    scale = alt.Scale(
        domain=[baseline - radius, baseline, baseline + radius],
        range=[charts.VERMILION, "#FAFAFA", charts.BLUE],
        interpolate="rgb",
    )
    first_text, second_text = map(_quote_piece, grid.compared_pieces)
    title = alt.Title(
        f"Logit of {first_text} minus logit of {second_text}, with one activation patched",
        subtitle=f"Unpatched target: {baseline:.2f}. Source: {grid.source_difference:.2f}.",
    )
    chart = (
        alt.Chart(data, title=title)
        .mark_rect()
        .encode(
            x=alt.X("layer:O", title="Layer", axis=alt.Axis(labelAngle=0, labelOverlap=True)),
            y=alt.Y("token:N", title=None, sort=labels[first_position:]),
            color=alt.Color("logit_difference:Q", scale=scale, legend=alt.Legend(orient="right")),
            tooltip=["layer", "token", alt.Tooltip("logit_difference", format=".2f")],
        )
        .properties(width=440, height=alt.Step(16))
    )
    return charts.apply_theme(chart)


def _label_position(position: int, source_piece: bytes, target_piece: bytes) -> str:
    if source_piece == target_piece:
        return f"{_quote_piece(target_piece)} at {position}"
    return f"{_quote_piece(source_piece)} into {_quote_piece(target_piece)} at {position}"


def _quote_piece(piece: bytes) -> str:
    return json.dumps(piece.decode(errors="replace"), ensure_ascii=False)
