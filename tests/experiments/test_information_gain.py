"""The information gain, on synthetic activations whose information is known."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy.special import expit, logit

from hedgelens.experiments.controls.information_gain import (
    PREDICTOR_LABELS,
    compare_predictors,
    fit_logit_baseline,
    measure_information_gain,
)
from hedgelens.pipeline.probe_stages import fit_probes, stack_scores
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    sample_informative_scores,
    sample_noise,
)

OFFSET_COUNT, STRENGTH = 3, 2


@pytest.fixture(scope="module")
def labels():
    return build_random_corpus(120)[1]


@pytest.fixture(scope="module")
def activations(labels):
    return sample_informative_scores(labels, STRENGTH, OFFSET_COUNT)


@pytest.fixture(scope="module")
def scores(labels, activations):
    """The text is noise, and the cross-model probe has a copy of the activations."""
    features = {
        "state": activations,
        "text": sample_noise(labels, OFFSET_COUNT, seed=1),
        "observer": activations.copy(),
    }
    fits = {
        name: fit_probes(X, labels, [1.0] * OFFSET_COUNT, stop_early=False, twice=True)
        for name, X in features.items()
    }
    return {
        predictor: stack_scores({part: fits[part] for part in predictor.split("_and_")}, labels)
        for predictor in PREDICTOR_LABELS
        if predictor not in ("position", "ngrams", "logits")
    }


@pytest.fixture(scope="module")
def optimal_bits(labels, activations):
    """The bits per event that the Bayes-optimal predictor saves at offset 2."""
    y = labels.build_label_matrix([2])[:, 0]
    is_labelled, prior = ~np.isnan(y), np.nanmean(y)
    posterior = expit(logit(prior) + STRENGTH * activations[is_labelled, 1] - STRENGTH**2 / 2)
    ratios = np.where(y[is_labelled] == 1, posterior / prior, (1 - posterior) / (1 - prior))
    return np.log2(ratios).sum() / np.nansum(y)


def test_gain_over_uninformative_baseline_matches_bayes_optimum(scores, labels, optimal_bits):
    gain = measure_information_gain(scores, labels)
    assert gain.over_text.at(2).value == approx(optimal_bits, rel=0.05)
    assert gain.over_text.horizon() == OFFSET_COUNT
    expected_auc_gain = compute_expected_auc(STRENGTH) - 0.5
    assert gain.within_responses.at(2).value == approx(expected_auc_gain, abs=0.05)


def test_gain_over_baseline_with_same_signal_is_zero(scores, labels):
    gain = measure_information_gain(scores, labels)
    assert gain.over_observer.at(2).value == approx(0, abs=0.02)
    assert gain.over_both.at(2).value == approx(0, abs=0.02)


def test_gain_without_observer_has_only_text_curve(scores, labels):
    text_scores = {name: scores[name] for name in ("text", "text_and_state")}
    gain = measure_information_gain(text_scores, labels)
    assert list(gain.get_curves_by_label()) == ["Text baseline"]


def test_predictor_comparison_matches_known_values(scores, labels, optimal_bits):
    probabilities = 0.01 + 0.5 * labels.build_label_matrix([1])[:, 0]
    token_scores = pd.DataFrame({"entropy": 0.0, "mass": probabilities}, dtype=np.float32)
    logit_scores = fit_logit_baseline(token_scores, labels, OFFSET_COUNT)
    comparison = compare_predictors({"state": scores["state"], "logits": logit_scores}, labels)
    values = comparison.set_index(["forecaster", "metric", "offset"])["value"]
    assert values["state", "bits", 2] == approx(optimal_bits, rel=0.05)
    assert values["logits", "auc", 1] == 1
