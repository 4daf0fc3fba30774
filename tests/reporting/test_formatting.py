"""Numbers, nouns and untrusted text, as the pages print them."""

import html
import math
import re

import numpy as np
import pandas as pd
import pytest

from hedgelens.config.study_schema import Detector, TargetSettings
from hedgelens.reporting.detector_text import describe_cell_rules
from hedgelens.reporting.heatmaps import plot_heatmap_over_text
from hedgelens.reporting.markdown import Markdown, Table, format_pipe_table, format_token_in_context
from hedgelens.reporting.numbers import format_estimate, format_percent
from hedgelens.reporting.pages.tables import tabulate
from hedgelens.reporting.pictures import render_picture, specify_chart
from hedgelens.reporting.target import build_target_name
from hedgelens.stats.estimates import Estimate
from tests.project import MARKUP_TEXT, Project


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        (Estimate(0.7512, 0.71, 0.79), "0.75 [0.71,\u00a00.79]"),
        (Estimate(0.5, 0.5, 0.5), "0.50 [0.50,\u00a00.50]"),
        (1234, "1,234"),
        (-0.00123, "−0.00123"),
        (math.nan, "undefined"),
        (Estimate(why="not run"), "not run"),
    ],
)
def test_decimal_places_follow_the_interval_or_the_magnitude(value, expected):
    assert format_estimate(value) == expected


def test_undefined_percentage_has_no_percent_sign():
    assert (format_percent(0.256), format_percent(math.nan)) == ("26%", "undefined")


@pytest.mark.parametrize(
    ("noun", "expected"),
    [("apology", "an apology, apologies"), ("box", "a box, boxes"), ("key", "a key, keys")],
)
def test_placeholders_are_filled_and_other_braces_are_kept(noun, expected):
    target = build_target_name(TargetSettings(name=noun), ())
    assert target.fill_placeholders("{a_hedge}, {hedges} {x} {") == f"{expected} {{x}} {{"


def test_diagonal_definition_follows_the_detector():
    assert "must also be a peak along k" in describe_cell_rules(Detector())
    relaxed_text = describe_cell_rules(Detector(peaks_only=False, max_gaps=1))
    assert "need not be peaks" in relaxed_text and "at most 1" in relaxed_text


def test_table_data_is_unrounded_and_has_no_markup():
    rows = [{"Name": Markdown("`a`"), "AUC": Estimate(0.7512, 0.71, 0.79)}, {"Name": "b"}]
    data, table = tabulate(rows)
    assert data.iloc[0].to_dict() == {
        "Name": "a",
        "AUC": 0.7512,
        "AUC, low": 0.71,
        "AUC, high": 0.79,
    }
    assert table.rows == [["`a`", "0.75 [0.71,\u00a00.79]"], ["b", ""]]
    assert table.is_text == [True, False]


def test_markup_in_tokens_stays_text_in_a_heatmap():
    pieces = [text.encode() for text in ("</script>", "$x$", "@fig-1", "{{<x>}}", "|", "=1", "\0")]
    diagonals = pd.DataFrame({"target": [4], "anchor": [1], "length": [2]})
    cells, chart = plot_heatmap_over_text(np.zeros((8, 3)), pieces, [4], diagonals, range(8), "red")
    assert cells.query("on_diagonal")[["anchor", "offset"]].to_numpy().tolist() == [[1, 3], [2, 2]]
    svg = render_picture(specify_chart(chart), ".svg").decode()
    assert "&lt;/script&gt;" in svg and "\0" not in svg


def test_markup_in_text_stays_text_in_pandoc(tmp_path):
    table = format_pipe_table(Table(["x"], [[MARKUP_TEXT + "\n- y"]], [True]))
    context = format_token_in_context(MARKUP_TEXT + "!", "(x)", "(y)" + MARKUP_TEXT)
    (tmp_path / "page.md").write_text(f"{table}\n\n{context}")
    output = Project(tmp_path).run_process("quarto", "pandoc", "page.md", "--wrap=none").stdout
    text = html.escape(MARKUP_TEXT, quote=False)
    assert f">{text} - y</td>" in output
    assert f"<p>…{text}!<strong>(x)</strong>(y){text}…</p>" in re.sub("</?span>", "", output)
