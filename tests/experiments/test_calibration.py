"""The calibration of diagonals, and the verdict on the number of cancellations."""

import pandas as pd
import pytest
from pytest import approx

from hedgelens.config.study_schema import Detector
from hedgelens.experiments.controls.calibration import judge_cancellation_reduction
from hedgelens.probing.categories import summarise_diagonals
from hedgelens.reporting.findings import Verdict
from hedgelens.stats.estimates import Estimate
from tests.probing.synthetic import build_response_table, label_words


def test_calibration_is_split_by_offset_at_which_diagonal_forms():
    labels = label_words(build_response_table([[1] * 9 + [0] + [1] * 40] * 6, ended=True))
    hit_cells = [(7 + step, 3 - step, 0.8) for step in range(3)]
    cancellation_cells = [(34 + step, 6 - step, 0.3) for step in range(3)]
    cells = [
        (50 * response + anchor, offset, probability)
        for response in range(6)
        for anchor, offset, probability in hit_cells + cancellation_cells
    ]
    heatmap = pd.DataFrame(cells, columns=["row", "offset", "p"])
    summary = summarise_diagonals(heatmap, labels, Detector(), censor=False)
    assert (summary.formed_at_1.expected, summary.formed_at_1.observed) == (approx(4.8), 6)
    assert (summary.formed_further.expected, summary.formed_further.observed) == (approx(1.8), 0)
    assert summary.formed_further.shortfall.value == approx(1.8)


@pytest.mark.parametrize(
    ("untuned_count", "tuned_count", "expected"),
    [
        (Estimate(100, 80, 120), Estimate(30, 20, 39), Verdict.YES),
        (Estimate(100, 80, 120), Estimate(30, 20, 40), Verdict.UNDECIDED),
        (Estimate(100, 80, 120), Estimate(70, 61, 80), Verdict.NO),
        (Estimate(0, 0, 0), Estimate(0, 0, 0), Verdict.TOO_FEW),
    ],
)
def test_cancellation_verdict_compares_with_half_of_untuned_count(
    untuned_count, tuned_count, expected
):
    finding = judge_cancellation_reduction(untuned_count, tuned_count)
    assert (finding.verdict, finding.estimate) == (expected, tuned_count)
