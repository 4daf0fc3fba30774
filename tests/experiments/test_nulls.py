"""The null tests of the detector, on a heatmap that predicts every event."""

import numpy as np
import pytest

from hedgelens.config.study_schema import Detector
from hedgelens.experiments.controls.nulls import (
    NullTest,
    count_diagonals_by_setting,
    judge_hits_against_chance,
    judge_ngram_hits,
    run_null_tests,
    shift_columns,
)
from hedgelens.probing.heatmaps import build_sparse_heatmap
from hedgelens.reporting.findings import Verdict
from hedgelens.stats.estimates import Estimate
from tests.probing.synthetic import build_random_corpus, sample_noise


@pytest.fixture(scope="module")
def labels():
    return build_random_corpus(120)[1]


@pytest.fixture(scope="module")
def perfect_heatmap(labels):
    """A probability of 0.73 at offsets 1 to 4 before each event, and no other cell."""
    return build_sparse_heatmap(12 * np.nan_to_num(labels.build_label_matrix(range(1, 5))) - 11)


def count_detectable_events(labels):
    return (labels.hedges["position"] >= Detector().min_length).sum()


def test_perfect_diagonals_beat_both_nulls(perfect_heatmap, labels):
    tests = run_null_tests(perfect_heatmap, perfect_heatmap[:0], labels, Detector(), shift_count=19)
    event_count = count_detectable_events(labels)
    assert (tests.hits.probe, tests.hits.ngrams, tests.hits.p) == (event_count, 0, 0.05)
    assert tests.hits.shifted.is_below(event_count / 2)
    assert tests.diagonals.shifted.is_below(event_count / 10)


def test_counts_follow_threshold_and_minimum_length(perfect_heatmap, labels):
    counts = count_diagonals_by_setting(
        perfect_heatmap, labels, Detector(), [0.5, 0.9], [3, 5], censor=False
    )
    assert counts["hit"].tolist() == [count_detectable_events(labels), 0, 0, 0]
    assert counts["cancellation"].tolist() == [0, 0, 0, 0]


def test_column_shift_preserves_values_of_each_response(labels):
    heatmap = sample_noise(labels, 4)
    shifted_heatmap = shift_columns(heatmap, labels, np.random.default_rng(0))
    assert not np.array_equal(shifted_heatmap, heatmap)
    np.testing.assert_array_equal(
        np.sort(shifted_heatmap.reshape(120, -1, 4), axis=1),
        np.sort(heatmap.reshape(120, -1, 4), axis=1),
    )


@pytest.mark.parametrize(
    ("probe_count", "ngram_count", "expected"),
    [
        (100, 91, Verdict.YES),
        (100, 89, Verdict.NO),
        (100, 111, Verdict.NO),
        (0, 0, Verdict.TOO_FEW),
    ],
)
def test_ngram_verdict_allows_ten_percent(probe_count, ngram_count, expected):
    assert judge_ngram_hits(NullTest(probe_count, ngram_count, Estimate(), 1)).verdict == expected


@pytest.mark.parametrize(
    ("probe_count", "p", "expected"),
    [(9, 0.05, Verdict.YES), (9, 0.06, Verdict.UNDECIDED), (0, 1, Verdict.TOO_FEW)],
)
def test_chance_verdict_follows_p_value(probe_count, p, expected):
    assert judge_hits_against_chance(NullTest(probe_count, 0, Estimate(), p)).verdict == expected
