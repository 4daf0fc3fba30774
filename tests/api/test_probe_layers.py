"""`probe_layers`, against `probe` at each layer."""

import numpy as np
import pandas as pd
import pytest

from hedgelens import HedgelensError, Run, probe, probe_layers
from hedgelens.api import probe_curves
from hedgelens.reporting import pictures

RESPONSE_COUNT, LENGTH = 20, 20


def build_run():
    """Return a run in which only layer 10 predicts a hedge, at offset 2."""
    rng = np.random.default_rng(0)
    is_event = rng.random((RESPONSE_COUNT, LENGTH)) < 0.15
    activations = rng.standard_normal((2, RESPONSE_COUNT, LENGTH, 4))
    activations[1, :, :-1, 0] += 5 * is_event[:, 1:]
    pieces = np.where(is_event, " might", rng.choice([" a", " b", " c"], is_event.shape))
    tokens = pd.DataFrame({"id": np.arange(RESPONSE_COUNT).repeat(LENGTH), "piece": pieces.ravel()})
    prompts = {str(index): f"Question {index}" for index in range(RESPONSE_COUNT)}
    layers = dict(zip((2, 10), activations.reshape(2, -1, 4), strict=True))
    return Run.from_arrays(tokens, layers, prompts=prompts)


@pytest.fixture(scope="module")
def sweep():
    return probe_layers(build_run(), offsets=2, folds=3, seed=1)


@pytest.mark.parametrize("layer", [2, 10])
def test_rows_of_a_layer_equal_its_probe_curve(sweep, layer):
    rows = sweep.curve[sweep.curve["layer"] == layer].drop(columns="layer")
    expected = probe(build_run(), layer, offsets=2, folds=3, seed=1).curve
    pd.testing.assert_frame_equal(rows.reset_index(drop=True), expected)


def test_signal_is_located_by_layer_and_offset(sweep):
    assert sweep.curve.query("low > 0.9")[["layer", "offset"]].to_numpy().tolist() == [[10, 2]]
    assert repr(sweep).splitlines()[-1].startswith("10")


def test_text_baseline_is_fitted_once(monkeypatch):
    grids, cross_fit_nested = [], probe_curves.cross_fit_nested

    def record_grid(X, Y, folds, grid):
        grids.append(grid)
        return cross_fit_nested(X, Y, folds, grid)

    monkeypatch.setattr(probe_curves, "cross_fit_nested", record_grid)
    probe_layers(build_run(), offsets=1, folds=3)
    assert grids == [probe_curves.TEXT_GRID, probe_curves.PROBE_GRID, probe_curves.PROBE_GRID]


def test_plot_has_a_cell_for_each_score(sweep):
    chart = sweep.plot()
    cells = pd.DataFrame(chart.data.values).set_index(["row", "offset"])["value"]
    assert cells[["2", "10"]].tolist() == sweep.curve["auc"].tolist()
    assert cells["Text baseline"].tolist() == sweep.curve["text_auc"][:2].tolist()
    assert b"Text baseline" in pictures.render_picture(chart.to_json(), ".svg")
    gains = [cell["value"] for cell in sweep.plot("gain").data.values]
    assert gains == sweep.curve["gain"].tolist()


def test_invalid_arguments_are_rejected(sweep):
    with pytest.raises(HedgelensError, match="probe_layers: the responses contain no event"):
        probe_layers(build_run(), words="never")
    with pytest.raises(HedgelensError, match="column: Input should be 'auc' or 'gain'"):
        sweep.plot("low")
