"""A heatmap with the response's tokens beneath it, spaced so that they read as a sentence."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
import pandas as pd
lazy import altair as alt

from hedgelens.reporting import charts

_FONT_SIZE, _CHARACTER_WIDTH, _ROW_HEIGHT, _MAX_HEIGHT = 13, 7.2, 13, 200  # pixels
_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH = 2, 16  # characters
_SPACE = "\N{NO-BREAK SPACE}"  # SVG collapses ordinary spaces


def format_piece(piece: bytes) -> str:
    """Return the token `piece` as printable text: ¶ for a line break, and · for other controls."""
    text = piece.decode(errors="replace").replace("\n", "¶")
    printable_text = "".join(
        character if character.isprintable() else "·" for character in text.replace(_SPACE, " ")
    )
    return printable_text.replace(" ", _SPACE) or "·"


def plot_heatmap_over_text(
    heatmap: np.ndarray,
    pieces: Sequence[bytes],
    events: Collection[int],
    diagonals: pd.DataFrame,
    anchors: range,
    colour: str,
    *,
    croppable: bool = False,
) -> tuple[pd.DataFrame, Any]:
    """Return the cells of `anchors`, and a chart in which a column is as wide as its token.

    Args:
        heatmap: One response's probabilities, shape `(anchor_count, offset_count)`.
        pieces: Its tokens. Anchor t is shown above token t, counting from 1.
        events: The positions of its events, which are highlighted.
        diagonals: The diagonals to outline, with `target`, `anchor` and `length`.
        anchors: The anchors to show.
        colour: The colour of probability 1.
        croppable: Whether a narrower chart drops its first tokens, instead of compressing all.
    """
    tokens = _lay_out_tokens(pieces, events, anchors)
    offsets = list(range(1, heatmap.shape[1] + 1))
    cells = tokens.merge(pd.DataFrame({"offset": offsets}), how="cross")
    cells["p"] = heatmap[cells["anchor"], cells["offset"] - 1].astype(float)
    cells["on_diagonal"] = _mask_diagonal_cells(cells, diagonals)

    x_max, height = int(tokens["right"].max()), min(_ROW_HEIGHT * len(offsets), _MAX_HEIGHT)
    x_min = f"{x_max} - width / {_CHARACTER_WIDTH} - 0.01" if croppable else "0"
    is_visible = f"datum.left >= {x_min}"
    x_scale = alt.Scale(domainMin=alt.expr(x_min), domainMax=x_max, nice=False, zero=False)
    x = alt.X("left:Q", scale=x_scale, axis=None)
    y_axis = alt.Axis(values=[1, *offsets[4::5]], ticks=False, domain=False)
    y = alt.Y(
        "offset:O", scale=alt.Scale(domain=offsets[::-1]), title="Tokens ahead, k", axis=y_axis
    )
    legend = alt.Legend(
        orient="right", title="p", gradientLength=max(height - 30, 40), values=[0, 0.5, 1]
    )
    fill = alt.Color("p:Q", scale=charts.build_probability_scale(colour), legend=legend)
    # Altair refuses a DataFrame of over 5,000 rows, but accepts records.
    cell_data = alt.InlineData(cells.drop(columns=["token", "event"]).round(3).to_dict("records"))
    cell_chart = alt.Chart(cell_data).transform_filter(is_visible).encode(x, y, x2="right:Q")
    token_chart = alt.Chart(tokens.assign(middle=(tokens["left"] + tokens["right"]) / 2))
    token_chart = token_chart.transform_filter(is_visible)
    text_style: dict[str, Any] = {
        "fill": alt.expr(f"datum.event ? '{charts.EVENT_COLOUR}' : '{charts.INK}'"),
        "fontWeight": alt.expr("datum.event ? 'bold' : 'normal'"),
    }
    targets = [-1, *map(int, diagonals["target"])]  # the list may not be empty
    chart = alt.layer(
        cell_chart.mark_rect(stroke="white", strokeWidth=0.6).encode(fill),
        cell_chart.transform_filter("datum.on_diagonal").mark_rect(
            fill=None, stroke=charts.INK, strokeWidth=1.3
        ),
        token_chart.mark_text(fontSize=_FONT_SIZE, **text_style).encode(
            x=alt.X("middle:Q", axis=None), y=alt.value(height + 12), text="token:N"
        ),
        token_chart.transform_filter(alt.FieldOneOfPredicate(field="anchor", oneOf=targets))
        .mark_rule(color=charts.INK, strokeWidth=1.3)
        .encode(x, x2="right:Q", y=alt.value(height + 22)),
    ).properties(width=x_max * _CHARACTER_WIDTH, height=height)
    return cells[["anchor", "token", "offset", "p", "on_diagonal"]], chart


def _lay_out_tokens(
    pieces: Sequence[bytes], events: Collection[int], anchors: range
) -> pd.DataFrame:
    """Return each anchor's `token`, its `left` and `right` edges in characters, and `event`."""
    tokens = pd.DataFrame({"anchor": anchors})
    tokens["token"] = [format_piece(pieces[anchor - 1]) if anchor else "▸" for anchor in anchors]
    widths = tokens["token"].str.len().clip(_MIN_COLUMN_WIDTH, _MAX_COLUMN_WIDTH)
    return tokens.assign(
        left=widths.cumsum() - widths,
        right=widths.cumsum(),
        event=tokens["anchor"].isin(list(events)),
    )


def _mask_diagonal_cells(cells: pd.DataFrame, diagonals: pd.DataFrame) -> np.ndarray:
    """Return whether each row of `cells` lies on one of `diagonals`."""
    pairs = (
        cells.assign(target=cells["anchor"] + cells["offset"])
        .reset_index()
        .merge(diagonals[["target", "anchor", "length"]], on="target", suffixes=("", "_first"))
    )
    is_on_diagonal = (pairs["anchor"] - pairs["anchor_first"]).between(0, pairs["length"] - 1)
    return cells.index.isin(pairs["index"][is_on_diagonal])
