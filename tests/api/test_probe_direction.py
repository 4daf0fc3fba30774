"""`Probe.get_direction`, against scikit-learn and on saved probes."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from hedgelens import HedgelensError, Run, load_probe, probe
from hedgelens.api import probe_curves

RESPONSE_COUNT, LENGTH = 30, 20
COLUMN_SCALES = np.array([0.5, 1, 4, 20])


def build_run():
    """Return a run with columns of unequal scale, and whether each row precedes an event by 2."""
    rng = np.random.default_rng(0)
    is_event = rng.random((RESPONSE_COUNT, LENGTH)) < 0.15
    y = np.column_stack([is_event[:, 1:], np.full(RESPONSE_COUNT, np.nan)]).ravel()
    X = (rng.standard_normal((len(y), 4)) + np.outer(y == 1, [1, -1, 1, 0])) * COLUMN_SCALES + 7
    pieces = np.where(is_event, " might", " b").ravel()
    tokens = pd.DataFrame({"id": np.arange(RESPONSE_COUNT).repeat(LENGTH), "piece": pieces})
    return Run.from_arrays(tokens, {0: X}), y


def test_direction_matches_scikit_learn_and_survives_saving(monkeypatch, tmp_path):
    monkeypatch.setattr(probe_curves, "PROBE_GRID", (0.01,))
    run, y = build_run()
    result = probe(run, offsets=2, cut_at_repeat=None)
    X, is_labelled = run.activations(0), ~np.isnan(y)
    scaler = StandardScaler().fit(X)
    model = LogisticRegression(alpha=100, tol=1e-8)
    weights = model.fit(scaler.transform(X)[is_labelled], y[is_labelled]).coef_[0] / scaler.scale_
    rms_distance = np.sqrt(((X - X.mean(axis=0)) ** 2).sum(axis=1).mean())
    expected = weights / np.linalg.norm(weights) * rms_distance
    direction = result.get_direction(offset=2)
    assert direction.dtype == np.float32
    np.testing.assert_allclose(direction, expected, atol=0.005 * rms_distance)
    result.save(tmp_path / "probe.npz")
    assert np.array_equal(load_probe(tmp_path / "probe.npz").get_direction(2), direction)


def test_bundled_probe_has_a_direction():
    direction = load_probe("paper").get_direction(3)
    assert direction.shape == (2048,)
    assert 0 < np.linalg.norm(direction) < np.inf


@pytest.mark.parametrize(
    ("offset", "message"),
    [(0, "offset: .* got 0"), (4, "is 4; expected 1 to 3"), (3, "offset 3 has no direction")],
)
def test_invalid_offset_is_rejected(offset, message):
    spans = [{"id": index, "start": 0, "end": 2} for index in range(10)]
    with pytest.raises(HedgelensError, match=message):
        probe(build_run()[0], spans=spans, offsets=3, cut_at_repeat=None).get_direction(offset)
