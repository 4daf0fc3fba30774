"""The sampled positions of the rollout heatmap, and its comparison with the predictors."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats

from hedgelens.experiments.grounding.rollout_heatmap import EXPERIMENT
from hedgelens.experiments.grounding.rollout_heatmap.measures import compare_with_rollouts
from hedgelens.experiments.grounding.rollout_heatmap.positions import SampledPositions
from hedgelens.experiments.grounding.rollout_heatmap.stages import build_sampled_positions
from hedgelens.probing.categories import compute_distance_to_nearest
from hedgelens.probing.matching import classify_anchors
from hedgelens.reporting.explorer.contributions import ExplorerData
from tests.probing.synthetic import build_random_corpus, sample_noise


def test_paired_comparison_recovers_a_known_ratio():
    response_length = 30
    _, labels = build_random_corpus(40, response_length)
    positions = pd.DataFrame({"kind": ["recursive", "control"] * 20, "pair": np.arange(40) // 2})
    positions = positions.assign(response=range(40), anchor=3, target=6)
    q = 0.002 * np.exp(np.random.default_rng(0).normal(0, 0.1, 40)) * np.tile([3, 1], 20)
    cells = positions[["response", "anchor", "target"]].assign(
        site=range(40), offset=3, q=q, near=q
    )
    scores = {
        name: sample_noise(labels, 5, seed)
        for seed, name in enumerate(("direct", "recursive", "ngrams"))
    }
    comparison = compare_with_rollouts(cells, SampledPositions(positions, {}), scores, labels)

    ratio = comparison.recursive.ratio
    assert ratio.value == approx(q[::2].mean() / q[1::2].mean())
    assert 2.5 < ratio.low < ratio.high < 3.5
    assert comparison.recursive.difference.value == approx((q[::2] - q[1::2]).mean())
    expected_correlation = stats.spearmanr(scores["direct"][3::response_length, 2], q).statistic
    assert comparison.correlation["direct"].value == approx(expected_correlation)
    assert comparison.cancellation.ratio.why == "nothing to estimate it from"


@pytest.fixture(scope="module")
def results(finished_project):
    return finished_project.load_results()


@pytest.fixture(scope="module")
def positions_by_kind(results):
    """The sampled positions by pair, with their token class, offset and distance to an event."""
    labels, positions = results.labels, results.read(build_sampled_positions(results.context)).sites
    classes = classify_anchors(results.read(results.context.datasets.first_corpus), labels)
    positions = positions.assign(
        token_class=classes[labels.first_rows[positions["response"]] + positions["anchor"]],
        offset=positions["target"] - positions["anchor"],
        distance=compute_distance_to_nearest(
            positions["response"], positions["target"], labels.hedges
        ),
    )
    return {kind: rows.set_index("pair") for kind, rows in positions.groupby("kind")}


@pytest.mark.parametrize(
    ("kind", "control_kind"), [("recursive", "control"), ("cancellation", "cancellation_control")]
)
def test_controls_match_offset_and_class_and_are_far_from_events(
    positions_by_kind, kind, control_kind
):
    controls, columns = positions_by_kind[control_kind], ["token_class", "offset"]
    assert len(controls) >= 3
    assert not controls.duplicated(["response", "anchor"]).any()
    assert controls[columns].equals(positions_by_kind[kind].loc[controls.index, columns])
    assert controls["distance"].min() > 20


def test_written_events_match_the_cancellations_offsets(positions_by_kind):
    events = positions_by_kind["cancellation_hedge"]
    assert events["offset"].equals(positions_by_kind["cancellation"]["offset"])
    assert set(events["distance"]) == {0}


def test_explorer_has_every_rollout_of_each_heatmap_anchor(results):
    data = ExplorerData()
    EXPERIMENT.add_explorer_data(results, data)
    cell_anchors = set(data.rollout_cells[["response", "anchor"]].itertuples(index=False))
    assert cell_anchors == {(origin.response, origin.anchor) for origin in data.rollout_texts}
    assert set(map(len, data.rollout_texts.values())) == {results.study.grounding.rollouts}
