"""Simulations of `probe` on activations with no signal, or a weak one."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

from hedgelens import Run, probe

OFFSET_COUNT = 8


def simulate_curve(seed, response_count, length, event_rate, width, signal=0.0):
    """Probe random tokens. Column k - 1 rises by `signal` deviations k tokens before an event."""
    rng = np.random.default_rng(seed)
    is_event = rng.random((response_count, length)) < event_rate
    pieces = np.where(
        is_event, " might", np.char.add(" t", rng.integers(0, 30, is_event.shape).astype(str))
    )
    activations = rng.standard_normal((response_count, length, width))
    for lag in range(OFFSET_COUNT):
        activations[:, : length - lag, lag] += signal * is_event[:, lag:]
    ids = np.arange(response_count)
    run = Run.from_arrays(
        pd.DataFrame({"id": ids.repeat(length), "piece": pieces.ravel()}),
        {0: activations.reshape(-1, width)},
        prompts={str(index): f"Question {index}" for index in ids},
    )
    return probe(run, offsets=OFFSET_COUNT, seed=seed).curve


def summarise_null(dataset_count, **design):
    """Return each statistic's bias, its standard error, and its coverage over null data sets."""
    curves = pd.concat({seed: simulate_curve(seed, **design) for seed in range(dataset_count)})
    statistics = {
        "auc": (0.5, "low", "high"),
        "text_auc": (0.5, "text_low", "text_high"),
        "gain": (0, "gain_low", "gain_high"),
    }
    summary = {
        name: {
            "bias": curves[name].mean() - expected,
            "standard_error": curves[name].groupby(level=0).mean().sem(),
            "coverage": ((curves[low] <= expected) & (curves[high] >= expected)).mean(),
        }
        for name, (expected, low, high) in statistics.items()
    }
    return pd.DataFrame(summary).T


def test_null_scores_are_unbiased_and_covered():
    summary = summarise_null(12, response_count=40, length=40, event_rate=0.04, width=8)
    assert (summary["bias"].abs() < 3 * summary["standard_error"]).all()
    assert (summary["standard_error"] < 0.02).all()
    assert (summary["coverage"] >= 0.88).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "design",
    [
        {"response_count": 40, "length": 80, "event_rate": 0.02, "width": 16},
        {"response_count": 200, "length": 20, "event_rate": 0.04, "width": 32},
    ],
    ids=["40-responses", "200-responses"],
)
def test_null_coverage_is_near_95_percent(design):
    summary = summarise_null(100, **design)
    print(summary.round(4))
    assert (summary["bias"].abs() < 0.007).all()
    assert summary["coverage"].between(0.92, 0.98).all()


def test_weak_signal_is_detected():
    signal = 0.4
    curve = simulate_curve(
        0, response_count=150, length=50, event_rate=0.04, width=8, signal=signal
    )
    optimal_auc = norm.cdf(signal / np.sqrt(2))  # 0.61
    assert curve["auc"].mean() == pytest.approx(optimal_auc, abs=0.025)
    assert (curve["low"] > 0.5).all()
    assert (curve["gain_low"] > 0).mean() >= 0.75
