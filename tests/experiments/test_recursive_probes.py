"""The recursive probes, on synthetic activations whose signal is known."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from hedgelens.experiments.replication.recursive_probes import fitting
from hedgelens.experiments.replication.recursive_probes.measures import (
    fit_logistic_chains,
    fit_ridge_chains,
    summarise_firing,
)
from hedgelens.probing.metrics import compute_auc_curve
from tests.probing.synthetic import (
    build_random_corpus,
    sample_activations_with_signal,
    sample_informative_scores,
)
from tests.probing.test_controls import assert_held_out_labels_unused

PENALTIES = [1.0] * 8
THRESHOLD = 0.2


def fit_ridge_logits(X, labels):
    return fit_ridge_chains(X, labels, PENALTIES).logits


def fit_logistic_logits(X, labels):
    return fit_logistic_chains(X, labels, labels, PENALTIES, THRESHOLD, 0.1).logits


@pytest.mark.parametrize("fit_logits", [fit_ridge_logits, fit_logistic_logits])
def test_held_out_labels_do_not_affect_held_out_logits(fit_logits):
    assert_held_out_labels_unused(fit_logits)


def test_logistic_chains_follow_signal_to_its_last_offset_and_then_collapse():
    _, labels = build_random_corpus()
    logits = fit_logistic_logits(sample_activations_with_signal(labels, [1, 2, 3, 4], 8), labels)
    assert logits.shape[1] == len(fitting.LOGISTIC_VARIANTS)
    for variant_logits in logits.transpose(1, 0, 2):
        auc = compute_auc_curve(variant_logits, labels).curve["value"]
        assert auc[:4].min() > 0.99 and auc[4:].max() < 0.65
        assert summarise_firing(variant_logits, labels, THRESHOLD).collapse_offset.value == 5


def test_ridge_probe_matches_scikit_learn():
    _, labels = build_random_corpus()
    X = sample_activations_with_signal(labels, [1, 2])
    fit = fitting.make_recursive_ridge_fit(labels, offset_count=2, C=0.5)
    weights, intercepts = fit(X, labels.build_label_matrix([1]), np.ones(len(X), bool))
    next_token_logits = X @ weights[2] + intercepts[2]
    rows = np.flatnonzero(labels.row_anchors < 59)
    reference = Ridge(alpha=2).fit(X[rows], next_token_logits[rows + 1])
    np.testing.assert_allclose(weights[3], reference.coef_, atol=1e-4)
    assert intercepts[3] == pytest.approx(reference.intercept_, abs=1e-4)


def test_positive_labels_are_real_events_under_strong_signal():
    _, labels = build_random_corpus(120)
    X = sample_informative_scores(labels, 8, 4)
    counts = fit_logistic_chains(X, labels, None, [1.0] * 4, THRESHOLD, 0.5).label_counts
    assert counts["offset"].tolist() == [1, 2, 3, 4]
    assert (counts["both"] > 0.95 * counts[["on", "hedges"]].max(axis=1)).all()


def test_rate_cap_limits_only_capped_variant():
    _, labels = build_random_corpus(120)
    X, placebo_labels = (
        sample_informative_scores(labels, 8, 4),
        replace(labels, hedges=labels.hedges[:0]),
    )
    fits = fit_logistic_chains(X, labels, placebo_labels, [1.0] * 4, THRESHOLD, 0.01)
    training_row_count = (labels.fold_count - 1) * len(X)
    assert fits.label_counts["on"][1:].max() <= 0.01 * training_row_count + labels.fold_count
    capped, uncapped = (summarise_firing(fits.logits[:, i], labels, THRESHOLD) for i in (0, 1))
    assert capped.firing.at(2).is_below(0.03) and uncapped.firing.at(2).is_above(0.03)


def test_collapse_offset_is_first_that_stops_firing():
    _, labels = build_random_corpus()
    logits = np.where(labels.build_label_matrix([1]) == 1, [3, 3, -3, -3, -3], -3)
    summary = summarise_firing(logits, labels, THRESHOLD)
    assert (summary.collapse_offset.value, summary.relative_firing_at_5.value) == (3, 0)
