"""The colours and chart builders that all figures share."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd
lazy import altair as alt

# Okabe and Ito's palette with two of Tol's colours, which stay distinct under colour blindness.
BLUE, ORANGE, GREEN, VERMILION = "#0072B2", "#E69F00", "#009E73", "#D55E00"
SKY, PINK, GREY, INK = "#56B4E9", "#CC79A7", "#8C8C8C", "#222222"
INDIGO, WINE = "#332288", "#882255"

# A concept has one colour in every figure. GREY is any control, null or reference.
UNTUNED_COLOUR = BLUE
TUNED_COLOUR = GREEN
RECURSIVE_COLOUR = PINK
BASELINE_COLOUR = ORANGE
ORIGINAL_COLOUR = INK
EVENT_COLOUR = VERMILION
ROLLOUT_COLOUR = EVENT_COLOUR  # a rollout probability is the probability of an event
CATEGORY_COLOURS = {"hit": EVENT_COLOUR, "near_miss": SKY, "cancellation": INDIGO, "censored": GREY}
CATEGORY_NAMES = {"hit": "Hit", "near_miss": "Near-miss", "cancellation": "Cancellation"}
HALF = {"width": 270, "height": 190}  # the size of a panel of half the column's width
_MAX_LEGEND_ROW_CHARACTERS = 38


def build_offset_axis(title: str = "Offset k (tokens ahead)") -> alt.X:
    """Return the x encoding of the column `offset`."""
    scale = alt.Scale(zero=False, nice=False)
    return alt.X("offset:Q", title=title, scale=scale, axis=alt.Axis(tickMinStep=1))


def apply_theme(chart: Any) -> Any:
    """Return the top-level `chart` with the package's fonts, axes and legends."""
    return chart.configure(
        # vl-convert lays text out in its bundled Liberation Sans. The others have the same metrics.
        font="Liberation Sans, Arial, Helvetica, sans-serif",
        view={"stroke": None},
        axis={"gridColor": "#EEEEEE", "titleFontWeight": "normal", "titleFontSize": 11},
        legend={"orient": "bottom", "title": None, "labelFontSize": 11, "labelLimit": 260},
        title={"anchor": "start", "frame": "group", "fontSize": 12},
    )


def encode_colour(colours: Mapping[str, str], columns: int = 2, **options: Any) -> alt.Color:
    """Return the colour encoding of the column `series`, given `colours` by series name.

    With several series there is a legend of `columns` columns, which also receives `options`.
    """
    scale = alt.Scale(domain=list(colours), range=list(colours.values()))
    legend = alt.Legend(columns=columns, symbolOpacity=1, **options) if len(colours) > 1 else None
    return alt.Color("series:N", scale=scale, legend=legend, title=None)


def plot_curves(
    table: pd.DataFrame,
    colours: Mapping[str, str],
    title: str,
    y_title: str,
    *,
    x: alt.X | None = None,
    rule: float | None = None,
    scale: Mapping[str, Any] | None = None,
    ticks: Sequence[float] | None = None,
    dashes: Mapping[str, Sequence[float]] | None = None,
    dots: bool = False,
) -> Any:
    """Return a line of `value`, with a band from `low` to `high`, for each `series` of `table`.

    Args:
        table: A row per point.
        colours: The colour of each series. Other series are not drawn.
        title: The chart's title.
        y_title: The title of the y axis.
        x: The x encoding. By default it is the column `offset`.
        rule: The y value of a dashed reference line.
        scale: Arguments of the y axis's `alt.Scale`.
        ticks: The values of the y axis's ticks.
        dashes: The dash pattern of each series.
        dots: Whether each point has a marker.
    """
    data = table[table["series"].isin(colours)]
    present_series = set(data["series"])
    colours = {name: colour for name, colour in colours.items() if name in present_series}
    legend_columns = 3 if len("".join(colours)) < _MAX_LEGEND_ROW_CHARACTERS else 2
    legend_options: dict[str, Any] = {"symbolType": "stroke", "symbolSize": 500} if dashes else {}
    y_options = _build_value_options(y_title, scale, ticks)
    base = alt.Chart(data).encode(
        x=x or build_offset_axis(), color=encode_colour(colours, legend_columns, **legend_options)
    )
    band = base.mark_area(opacity=0.18, clip=True).encode(alt.Y("low:Q", **y_options), y2="high:Q")
    line = base.mark_line(strokeWidth=1.8, clip=True, point=dots).encode(
        alt.Y("value:Q", **y_options)
    )
    if dashes:
        dash_scale = alt.Scale(domain=list(dashes), range=list(dashes.values()))
        line = line.encode(strokeDash=alt.StrokeDash("series:N", scale=dash_scale, title=None))
    layers = [band, line]
    if rule is not None:
        layers.insert(0, _plot_reference_line(rule).encode(alt.Y("value:Q", **y_options)))
    return alt.layer(*layers).properties(title=title, **HALF)


def build_probability_scale(colour: str, **scale: Any) -> alt.Scale:
    """Return a colour scale from near white at 0 to `colour` at 1, with the options `scale`."""
    return alt.Scale(domain=[0, 1], range=["#FAFAFA", colour], interpolate="rgb", **scale)


def plot_reference_points(points: pd.DataFrame) -> Any:
    """Return a diamond for each `offset` and `value` of `points`."""
    marks = alt.Chart(points).mark_point(
        shape="diamond", color=ORIGINAL_COLOUR, filled=True, size=55, opacity=1
    )
    return marks.encode(x=build_offset_axis(), y="value:Q")


def plot_intervals(
    table: pd.DataFrame,
    colours: Mapping[str, str],
    title: str,
    x_title: str | None = None,
    *,
    rule: float | None = None,
    scale: Mapping[str, Any] | None = None,
    ticks: Sequence[float] | None = None,
) -> Any:
    """Return a point at `value` and a bar from `low` to `high`, for each `row` and `series`.

    The arguments are as in `plot_curves`, for the x axis.
    """
    row_names = list(dict.fromkeys(table["row"]))
    y_axis = alt.Axis(ticks=False, domain=False, grid=True, labelLimit=230, labelFontSize=11)
    y = alt.Y("row:N", scale=alt.Scale(domain=row_names), title=None, axis=y_axis)
    x_options = {"axis": alt.Axis(tickCount=5), **_build_value_options(x_title, scale, ticks)}
    base = alt.Chart(table.dropna(subset="value")).encode(
        y=y, yOffset="series:N", color=encode_colour(colours)
    )
    layers = [
        base.mark_rule(clip=True).encode(alt.X("low:Q", **x_options), x2="high:Q"),
        base.mark_point(filled=True, opacity=1, clip=True).encode(alt.X("value:Q", **x_options)),
    ]
    if rule is not None:
        layers.insert(0, _plot_reference_line(rule).encode(alt.X("value:Q", **x_options)))
    return alt.layer(*layers).properties(title=title, width=190, height=26 * len(row_names))


def concatenate_horizontally(*charts: Any) -> Any:
    """Return `charts` side by side, each with its own colour scale."""
    return alt.hconcat(*charts, spacing=24).resolve_scale(color="independent")


def _build_value_options(
    title: str | None, scale: Mapping[str, Any] | None, ticks: Sequence[float] | None
) -> dict[str, Any]:
    """Return the encoding options of the axis that shows estimates."""
    options: dict[str, Any] = {"title": title, "scale": alt.Scale(**(scale or {"zero": False}))}
    if ticks:
        options["axis"] = alt.Axis(values=list(ticks), format=".3~g")
    return options


def _plot_reference_line(value: float) -> Any:
    return alt.Chart(pd.DataFrame({"value": [value]})).mark_rule(color=GREY, strokeDash=[3, 3])
