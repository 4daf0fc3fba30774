"""Unsaid events and the target probability at cancellations, on data with a known answer."""

import numpy as np
import pandas as pd
import pytest
from pytest import approx

from hedgelens.config.study_schema import Detector
from hedgelens.experiments.grounding.unsaid import EXPERIMENT
from hedgelens.experiments.grounding.unsaid.findings import judge_target_ratios, judge_unsaid_gain
from hedgelens.experiments.grounding.unsaid.prediction import (
    compare_soft_label_probes,
    list_unsaid_events,
    measure_unsaid_auc,
)
from hedgelens.experiments.grounding.unsaid.targets import measure_targets
from hedgelens.probing.categories import compute_distance_to_nearest, summarise_diagonals
from hedgelens.reporting.findings import Verdict
from hedgelens.reporting.results import Results
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    label_texts,
    sample_noise,
)

PERIOD = 37  # rows between two with a high target probability
DATASET_NAMES = ("first", "half-1", "half-2")


@pytest.fixture(scope="module")
def labels():
    return build_random_corpus(120, 100, rate=0.005)[1]


@pytest.fixture(scope="module")
def token_scores(labels):
    """A target probability of 0.4 in every `PERIOD`th row, and of 0.01 elsewhere."""
    is_high = np.arange(len(labels.row_responses)) % PERIOD == 0
    return pd.DataFrame({"mass": np.where(is_high, 0.4, 0.01)})


def sample_unsaid_scores(labels, token_scores, strength):
    """Return scores for 5 offsets whose mean is `strength` higher before an unsaid event."""
    is_high = labels.shift_by_offsets(token_scores["mass"].to_numpy() > 0.2, range(1, 6))
    return sample_noise(labels, 5, 1) + strength * np.nan_to_num(is_high)


def measure_against_noise(labels, token_scores, strength):
    scores = sample_unsaid_scores(labels, token_scores, strength)
    predictors = {"state": scores, "text": sample_noise(labels, 5, 2), "text_and_state": scores}
    return measure_unsaid_auc(predictors, token_scores, labels, 2)


def build_diagonals(labels, remainder, response_count=None):
    """Return diagonals at rows `remainder` modulo `PERIOD`, in `response_count` responses."""
    is_selected = np.arange(len(labels.row_responses)) % PERIOD == remainder
    is_selected &= labels.row_anchors > 6
    if response_count:
        is_selected &= labels.row_responses < response_count
    cells = [
        (row - offset + 1, offset, 0.9)
        for row in np.flatnonzero(is_selected)
        for offset in (2, 3, 4)
    ]
    heatmap = pd.DataFrame(cells, columns=["row", "offset", "p"])
    return summarise_diagonals(heatmap, labels, Detector(), False)


def measure_dataset_targets(labels, token_scores, diagonals):
    """Measure `diagonals`, a list by data set, with recursive ones far from any unsaid event."""
    return measure_targets(
        dict(zip(DATASET_NAMES, diagonals, strict=True)),
        dict.fromkeys(DATASET_NAMES, build_diagonals(labels, 10)),
        dict.fromkeys(DATASET_NAMES, labels),
        dict.fromkeys(DATASET_NAMES, token_scores),
        Detector(),
        8,
    )


def test_unsaid_gain_matches_the_signal_strength(labels, token_scores):
    unsaid_auc = measure_against_noise(labels, token_scores, 2)
    distances = compute_distance_to_nearest(
        labels.row_responses, labels.row_anchors + 1, labels.hedges
    )
    assert unsaid_auc.count == ((token_scores["mass"] > 0.2) & (distances > 2)).sum()
    gain = unsaid_auc.gain_over("text").over(2, 5)
    assert gain.value == approx(compute_expected_auc(2) - 0.5, abs=0.02)


@pytest.mark.parametrize(
    ("strength", "expected"), [(2, Verdict.YES), (0, Verdict.UNDECIDED), (-2, Verdict.NO)]
)
def test_unsaid_verdict_follows_the_signal(labels, token_scores, strength, expected):
    finding = judge_unsaid_gain([measure_against_noise(labels, token_scores, strength)] * 3)
    assert (finding.name, finding.verdict) == ("foresees_unsaid", expected)
    assert finding.holds_in_both_halves


def test_unsaid_verdict_needs_events_in_enough_groups(labels, token_scores):
    rare_scores = token_scores.assign(mass=token_scores["mass"] * (labels.row_responses < 2))
    unsaid_auc = measure_against_noise(labels, rare_scores, 2)
    assert unsaid_auc.count > 0
    assert judge_unsaid_gain([unsaid_auc]).verdict == Verdict.TOO_FEW


def test_soft_label_probes_learn_unsaid_events(labels, token_scores):
    features = sample_unsaid_scores(labels, token_scores, 2).astype(np.float32)
    comparisons = compare_soft_label_probes(
        features, sample_noise(labels, 5, 2), token_scores, labels, [1.0] * 5, 2
    )
    assert comparisons["unsaid"].other.value == approx(compute_expected_auc(2), abs=0.02)
    assert comparisons["unsaid"].change.is_above(0)
    assert not comparisons["written"].other.is_above(0.5)


def test_unsaid_events_are_sorted_and_exclude_written_ones():
    labels = label_texts(["a x a a a a", *["a a"] * 5])
    probabilities = np.zeros(16)
    probabilities[[1, 3, 4, 5, 6]] = 0.9, 0.9, 0.3, 0.1, 0.5
    events = list_unsaid_events(probabilities, labels, within=2)
    assert events.to_numpy().tolist() == [[1, 1], [0, 5]]


def test_target_ratio_matches_the_window_sums(labels, token_scores):
    targets = measure_dataset_targets(labels, token_scores, [build_diagonals(labels, 1)] * 3)
    mean_window_sum = 5 * token_scores["mass"].mean()
    assert targets.cancellation["all"].ratio.value == approx(0.44 / mean_window_sum, rel=0.05)
    assert targets.recursive["all"].ratio.value == approx(0.05 / mean_window_sum, rel=0.05)
    assert targets.near_cancellation["first"].sites == targets.cancellation["first"].sites > 100
    assert targets.cancellation["all"].sites == 3 * targets.cancellation["first"].sites


@pytest.mark.parametrize(
    ("remainder", "response_count", "expected"),
    [(1, None, Verdict.YES), (20, None, Verdict.NO), (1, 1, Verdict.TOO_FEW)],
)
def test_cancellation_verdict_follows_the_targets(
    labels, token_scores, remainder, response_count, expected
):
    diagonals = build_diagonals(labels, remainder, response_count)
    targets = measure_dataset_targets(labels, token_scores, [diagonals] * 3)
    assert targets.cancellation["all"].sites > 0
    finding, _ = judge_target_ratios(targets, smallest_ratio=2, threshold=0.15)
    assert (finding.name, finding.verdict) == ("cancellations_point_at_mass", expected)
    assert finding.holds_in_both_halves
    assert "threshold 0.15" in finding.measure


def test_cancellation_verdict_is_given_for_each_half(labels, token_scores):
    diagonals = [build_diagonals(labels, remainder) for remainder in (1, 1, 20)]
    targets = measure_dataset_targets(labels, token_scores, diagonals)
    finding, _ = judge_target_ratios(targets, smallest_ratio=2, threshold=0.15)
    assert (finding.verdict, finding.halves) == (Verdict.YES, (Verdict.YES, Verdict.NO))


@pytest.mark.parametrize("first_offset", [1, 2])
def test_cancellation_ratio_matches_direct_sum(finished_project, first_offset):
    results = finished_project.load_results()
    rows = results.targets.sites.query("kind == 'cancellation' and formed >= @first_offset")
    ratio = results.estimate_cancellation_ratios(first_offset)[0]
    assert ratio.value == approx(rows["mass"].sum() / rows["expected"].sum())
    assert results.count_cancellations(first_offset) == len(rows) > 0


def test_first_corpus_ratio_follows_the_threshold_without_a_model(project, decode_counts):
    results = project.load_results()
    recorded = results.targets.cancellation["first"]
    assert results.first_corpus_targets.cancellation["all"].ratio.value == approx(
        recorded.ratio.value
    )

    study_path, threshold = "paper/studies/tiny.toml", results.grounding_threshold
    project.edit(study_path, "[grounding]\n", f"[grounding]\nthreshold = {threshold}\n")
    project.edit(study_path, "[diagonals]\n", "[diagonals]\nthreshold = 0.9\n")
    project.drop_arrays()
    results = Results(project.load_pipeline(), project.directory / "paper")
    rows = results.detected.diagonals.query("category == 'cancellation' and not past_end")
    expected_count = len(rows.drop_duplicates(["response", "target"]))
    assert results.first_corpus_targets.cancellation["all"].sites == expected_count
    assert expected_count != recorded.sites
    assert results.targets.cancellation["first"].sites == recorded.sites
    measures = {finding.name: finding.measure for finding in EXPERIMENT.evaluate_findings(results)}
    assert f"threshold {threshold})" in measures["cancellations_point_at_mass"]
    assert "threshold 0.9)" in measures["first_corpus_cancellations_point_at_mass"]
    assert decode_counts == {"generated": 0, "replayed": 0}
