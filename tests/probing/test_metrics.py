import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import average_precision_score, log_loss, roc_auc_score

from hedgelens.probing import crossfit, metrics
from hedgelens.reporting.findings import Verdict, build_exceedance_rule, judge_replication
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import (
    Curve,
    Estimate,
    estimate_proportion,
    estimate_wilson_proportion,
)
from tests.probing.synthetic import (
    build_random_corpus,
    build_response_table,
    label_words,
    sample_informative_scores,
)


@pytest.fixture
def scored_labels():
    """Return scores with ties, their labels, and the label matrix at offset 4."""
    labels = build_random_corpus()[1]
    Y = labels.build_label_matrix([4])
    scores = np.random.default_rng(0).normal(size=Y.shape) + np.nan_to_num(Y)
    return scores.round(1), labels, Y


def compute_reference_bits(y, logits, sample_weight):
    nats = log_loss(y, 1 / (1 + np.exp(-logits)), sample_weight=sample_weight, normalize=False)
    return nats / np.log(2) / (y @ sample_weight)


@pytest.mark.parametrize(
    ("metric", "reference", "is_weighted_by_pairs"),
    [
        (metrics.compute_auc, roc_auc_score, True),
        (metrics.compute_average_precision, average_precision_score, False),
        (metrics.compute_bits_per_event, compute_reference_bits, False),
    ],
)
def test_each_resample_is_the_weighted_mean_of_scikit_learn_fold_scores(
    scored_labels, metric, reference, is_weighted_by_pairs
):
    scores, labels, Y = scored_labels
    actual = metrics.evaluate_metric_by_column(metric, scores, labels, Y)[:, 0]
    for resample in (0, 1, 2, 1000):
        fold_scores, fold_weights = [], []
        for fold in range(labels.fold_count):
            rows = ~np.isnan(Y[:, 0]) & (labels.row_folds == fold)
            y, weights = Y[rows, 0], labels.bootstrap_weights[resample, labels.row_groups[rows]]
            fold_weight = y @ weights
            if is_weighted_by_pairs:
                fold_weight *= (1 - y) @ weights
            if fold_weight:
                fold_scores.append(reference(y, scores[rows, 0], sample_weight=weights))
                fold_weights.append(fold_weight)
        expected = np.average(fold_scores, weights=fold_weights)
        assert actual[resample] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("metric", [metrics.compute_auc, metrics.compute_average_precision])
def test_ranking_metrics_ignore_fold_intercepts(scored_labels, metric):
    scores, labels, Y = scored_labels
    np.testing.assert_allclose(
        metrics.evaluate_metric_by_column(
            metric, scores + 8 * labels.row_folds[:, None], labels, Y
        ),
        metrics.evaluate_metric_by_column(metric, scores, labels, Y),
    )


def test_within_response_auc_counts_only_pairs_from_one_response(scored_labels):
    scores, labels, Y = scored_labels
    is_positive, is_negative = Y[:, 0] == 1, Y[:, 0] == 0
    is_same_response = labels.row_responses[is_positive, None] == labels.row_responses[is_negative]
    concordance = (np.sign(scores[is_positive] - scores[is_negative].T) + 1) / 2
    actual = metrics.evaluate_metric_by_column(
        metrics.compute_auc_within_responses, scores, labels, Y
    )
    assert actual[0, 0] == pytest.approx(concordance[is_same_response].mean())


def test_auc_is_undefined_at_offsets_with_no_positive():
    labels = label_words(build_response_table([[1, 0, 1, 1]] * 6))
    curve = metrics.compute_auc_curve(np.zeros((24, 5), np.float32), labels).curve
    assert curve["positives"].tolist() == [6, 6, 0, 0, 0]
    assert curve["value"].isna().tolist() == [False, False, True, True, True]


def test_interval_covers_the_true_auc_only_with_the_correct_groups():
    group_count, group_size, mean_shift = 60, 30, 1.2
    true_auc = stats.norm.cdf(mean_shift / np.sqrt(3))
    groups = np.arange(group_count).repeat(group_size)
    rng = np.random.default_rng(0)

    def measure_coverage(resampled_groups, trial_count):
        covered_count = 0
        weights = bootstrap.sample_bootstrap_weights(group_count, 0)
        for _ in range(trial_count):
            is_positive = rng.random(len(groups)) < 0.15
            scores = rng.normal(size=len(groups))
            # The positives of a group share a random effect.
            scores += is_positive * (mean_shift + rng.normal(size=group_count)[groups])
            rows = metrics.ScoredRows(
                scores, is_positive, resampled_groups, resampled_groups, resampled_groups % 5
            )
            bounds = bootstrap.compute_interval(metrics.compute_auc(rows, weights))
            covered_count += bounds["low"] <= true_auc <= bounds["high"]
        return covered_count / trial_count

    assert 0.91 <= measure_coverage(groups, 300) <= 0.98
    assert measure_coverage(np.random.default_rng(1).permutation(groups), 100) < 0.85


def test_fold_covariance_doubles_the_variance_only_without_signal():
    labels = build_random_corpus(response_count=200, length=40)[1]
    Y = labels.build_label_matrix(range(1, 13))

    def compute_variance_ratio(strength):
        X = sample_informative_scores(labels, strength, offsets=12)
        fits = crossfit.cross_fit_twice(X, Y, labels.row_folds, crossfit.make_logistic_fit(0.002))
        scores = crossfit.stack_predictions([fits], Y, labels.row_folds)
        variance = metrics.compute_auc_curve(scores, labels, fits).resamples.var(axis=0).mean()
        return variance / metrics.compute_auc_curve(scores, labels).resamples.var(axis=0).mean()

    assert compute_variance_ratio(0) == pytest.approx(2, abs=0.4)
    assert compute_variance_ratio(1.5) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize(("successes", "trials"), [(0, 12), (3, 35), (9, 9)])
def test_wilson_matches_scipy(successes, trials):
    actual = estimate_wilson_proportion(successes, trials)
    expected = stats.binomtest(successes, trials).proportion_ci(method="wilson")
    assert (actual.low, actual.high) == pytest.approx(tuple(expected), abs=1e-6)


def test_zero_proportion_has_a_nonzero_upper_bound():
    weights = bootstrap.sample_bootstrap_weights(20, 0)
    assert (
        estimate_proportion(
            bootstrap.compute_weighted_mean(weights, np.arange(20), np.zeros(20)), 20
        ).high
        > 0.1
    )


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (7, 11, "replicates"),
        (12, 14, "differs: higher"),
        (2, 6, "differs: lower"),
        (8, 12, "underpowered"),
        (np.nan, np.nan, "underpowered"),
    ],
)
def test_replication_verdict(low, high, expected):
    assert judge_replication(Estimate(low, low, high), reference_value=9, margin=2) == expected


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (1.5, 6, "YES"),
        (1.1, 1.8, "SLIGHTLY"),
        (0.6, 1.7, "NO"),
        (0.8, 2.8, "UNDECIDED"),
        (np.nan, np.nan, "TOO_FEW"),
    ],
)
def test_ratio_verdict_uses_the_null_value_and_the_effect_size(low, high, expected):
    assert build_exceedance_rule(1, 2)(Estimate(low, low, high)) is Verdict[expected]


def test_horizon_counts_consecutive_offsets_from_offset_2():
    assert Curve.from_statistic(np.tile([-1, 1, 1, -1, 1], (9, 1))).horizon() == 3
    assert Curve.from_statistic(np.tile([1, np.nan, 1], (9, 1))).horizon() == 0


def test_interval_contains_the_point_estimate():
    assert bootstrap.compute_interval(np.array([8.0, *[4, 5, 6] * 50])) == {
        "value": 8,
        "low": 4,
        "high": 8,
    }


def test_run_length_is_undefined_if_it_ends_at_an_undefined_auc():
    curves = np.array([[0.9, 0.7, np.nan], [0.9, 0.5, np.nan], [0.9, 0.8, 0.7]])
    np.testing.assert_array_equal(
        Curve.from_statistic(curves).count_offsets_at_least(0.6), [np.nan, 1, 3]
    )
