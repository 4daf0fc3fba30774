"""The synthetic signal, and its recovery by the probes and the detector."""

import numpy as np
import pandas as pd
from pytest import approx

from hedgelens.config.study_schema import Detector
from hedgelens.experiments.controls.nulls import run_null_tests
from hedgelens.experiments.controls.synthetic_signals import (
    add_synthetic_signal,
    measure_recovery,
    sample_signal_targets,
)
from hedgelens.pipeline.probe_stages import fit_probes
from hedgelens.probing.categories import summarise_diagonals
from hedgelens.probing.heatmaps import build_sparse_heatmap
from tests.probing.synthetic import build_random_corpus, sample_noise


def test_signal_has_given_strength_and_cancelled_one_skips_offset_1():
    _, labels = build_random_corpus(10, 60)
    activations = sample_noise(labels)
    targets = pd.DataFrame({"response": [0, 1], "position": [10, 20], "cancelled": [False, True]})
    signal = add_synthetic_signal(activations, labels, targets, lead=3, strength=2.0) - activations
    norms = np.linalg.norm(signal / activations.std(axis=0), axis=1)
    assert np.flatnonzero(norms).tolist() == [7, 8, 9, 60 + 17, 60 + 18]
    np.testing.assert_allclose(norms[norms > 0], 2, rtol=1e-5)


def test_strong_signal_is_recovered_and_beats_shifted_nulls():
    _, labels = build_random_corpus(60, 120, rate=0.008)
    targets = sample_signal_targets(labels, cancellation_rate=0.3, min_distance=20)
    assert targets["cancelled"].mean() == approx(0.3, abs=0.02)
    activations = add_synthetic_signal(sample_noise(labels), labels, targets, lead=6, strength=12.0)
    heatmap = build_sparse_heatmap(fit_probes(activations, labels, [1.0] * 8, False, False))
    summary = summarise_diagonals(heatmap, labels, Detector(), censor=False)
    recovery = measure_recovery(summary, labels, targets, lead=6, max_distance=2)
    assert recovery.recall.value > 0.9
    assert recovery.cancellation_recall.value > 0.9
    assert recovery.lead_bias.value == approx(0, abs=0.5)
    tests = run_null_tests(heatmap, heatmap[:0], labels, Detector(), shift_count=19)
    assert tests.hits.p == tests.diagonals.p == 0.05
