"""The probe stages' functions, on synthetic activations with a known signal."""

from dataclasses import replace

import numpy as np
import pytest

from hedgelens.pipeline.probe_stages import fit_probes, stack_scores
from hedgelens.probing.metrics import compute_auc_curve, compute_information_gain
from hedgelens.probing.text_features import BASELINES, build_text_features
from tests.probing.synthetic import (
    HEDGE_EVENT_SPEC,
    build_random_corpus,
    build_response_table,
    label_words,
    sample_activations_with_signal,
    sample_noise,
)

OFFSET_COUNT = 8


def fit_direct_probes(features, labels, twice=False, C=1.0):
    return fit_probes(features, labels, [C] * OFFSET_COUNT, stop_early=False, twice=twice)


def fit_calibrated_probes(features, labels):
    return stack_scores({"probe": fit_direct_probes(features, labels, twice=True)}, labels)


def compute_direct_auc(activations, labels):
    return compute_auc_curve(fit_direct_probes(activations, labels), labels).curve["value"]


def compute_horizon(responses, labels, activations):
    """Return the horizon of the information that `activations` add to the text baseline."""
    text_features = build_text_features(responses, labels, BASELINES["text"], HEDGE_EVENT_SPEC)
    text_fits = {"text": fit_direct_probes(text_features, labels, twice=True, C=0.3)}
    joint_fits = text_fits | {"probe": fit_direct_probes(activations, labels, twice=True)}
    text_scores, joint_scores = stack_scores(text_fits, labels), stack_scores(joint_fits, labels)
    return compute_information_gain(text_scores, joint_scores, labels).horizon()


@pytest.mark.parametrize("offset", [1, 5])
def test_signal_at_one_offset_is_detected_only_there(offset):
    _, labels = build_random_corpus()
    auc = compute_direct_auc(sample_activations_with_signal(labels, [offset]), labels)
    assert auc[offset - 1] > 0.98
    assert auc.drop(offset - 1).max() < 0.65


@pytest.mark.parametrize(("lead", "seed"), [(0, 0), (0, 1), (0, 2), (3, 0), (6, 1)])
def test_horizon_equals_lead_of_signal(lead, seed):
    responses, labels = build_random_corpus(seed=seed)
    activations = sample_activations_with_signal(labels, range(1, lead + 1))
    assert compute_horizon(responses, labels, activations) == lead


def test_activations_that_only_encode_text_have_no_horizon():
    tokens = np.random.default_rng(0).integers(1, 20, (40, 60))
    tokens[:, 2:][tokens[:, :-2] == 7] = 0  # an event comes two tokens after each token 7
    responses = build_response_table(tokens.tolist())
    labels = label_words(responses)
    activations = sample_noise(labels)
    activations[:, 0] += 4 * (np.roll(tokens, 1, axis=1).ravel() == 7)
    assert compute_direct_auc(activations, labels)[1] > 0.95
    assert compute_horizon(responses, labels, activations) == 0


@pytest.mark.parametrize("fit", [fit_direct_probes, fit_calibrated_probes])
def test_held_out_labels_do_not_affect_held_out_scores(fit):
    assert_held_out_labels_unused(fit)


def assert_held_out_labels_unused(fit):
    """Assert that moving one fold's events changes only other folds' `fit(features, labels)`."""
    _, labels = build_random_corpus()
    activations = sample_activations_with_signal(labels, [1, 2, 3])
    is_held_out, events = labels.row_folds == 1, labels.hedges
    is_moved = is_held_out[labels.first_rows[events["response"]]]
    positions = np.where(is_moved, 61 - events["position"], events["position"])
    scores = fit(activations, labels)
    changed_scores = fit(activations, replace(labels, hedges=events.assign(position=positions)))
    np.testing.assert_array_equal(scores[is_held_out], changed_scores[is_held_out])
    assert not np.allclose(scores[~is_held_out], changed_scores[~is_held_out])
