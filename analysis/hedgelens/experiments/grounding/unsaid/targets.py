"""The target probability around the targets of cancellations, relative to controls."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.config.study_schema import Detector
from hedgelens.probing.categories import DiagonalSummary, compute_distance_to_nearest
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import select_exclusive_diagonals, select_inside_response
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic

ALL_DATASETS = "all"
FIRST_CORPUS = "first"
# Bin edges, in tokens from the nearest event. The last bin holds responses with no event.
_DISTANCE_BIN_EDGES = [30, 45, 70, 120, 10**5]


@dataclass(frozen=True)
class TargetSummary:
    """The mean target probability around the targets of some diagonals, and around controls.

    Attributes:
        sites: The number of distinct targets.
        target_probability: The mean around those targets.
        control_probability: The mean around their controls.
        ratio: The first mean divided by the second.
    """

    sites: int
    target_probability: Estimate
    control_probability: Estimate
    ratio: Estimate


@dataclass(frozen=True)
class DiagonalTargets:
    """The targets of cancellations. Each dict is by data set, with "all" for the pooled data.

    Attributes:
        sites: A row per target, with the columns of `measure_target_windows`, the data set's name
            in `sample`, and a `kind` of "cancellation" or "recursive".
        cancellation: The cancellations of the untuned probes.
        recursive: The cancellations that only the rate-capped recursive probes have.
        near_cancellation: Those of `cancellation` that form within `pairs_within` tokens.
    """

    sites: pd.DataFrame
    cancellation: dict[str, TargetSummary]
    recursive: dict[str, TargetSummary]
    near_cancellation: dict[str, TargetSummary]

    def select_cancellations(self, first_offset: int, last_offset: float = np.inf) -> pd.DataFrame:
        """Return the cancellations that reach the minimum length in this inclusive offset range."""
        is_in_range = self.sites["formed"].between(first_offset, last_offset)
        return self.sites[(self.sites["kind"] == "cancellation") & is_in_range]


def measure_targets(
    direct_diagonals: dict[str, DiagonalSummary],
    recursive_diagonals: dict[str, DiagonalSummary],
    labels: dict[str, Labels],
    token_scores: dict[str, pd.DataFrame],
    detector: Detector,
    near_offset: int,
) -> DiagonalTargets:
    """Return the target probability at cancellations. Those that share a target count once.

    Args:
        direct_diagonals: The untuned probes' diagonals, by data set.
        recursive_diagonals: The rate-capped recursive probes' diagonals, by data set.
        labels: The rows and written events, by data set.
        token_scores: A row per stored token with the target probability in `mass`, by data set.
        detector: The detector that found the diagonals.
        near_offset: The largest offset at which a near cancellation forms.
    """
    tables = []
    for name, dataset_labels in labels.items():
        probability = dataset_labels.select_anchor_rows(token_scores[name]["mass"].to_numpy())
        direct = direct_diagonals[name].diagonals
        recursive_only = select_exclusive_diagonals(
            recursive_diagonals[name].diagonals, direct, detector.hit_within
        )
        for kind, diagonals in (("cancellation", direct), ("recursive", recursive_only)):
            cancellations = select_inside_response(diagonals, "cancellation")
            positions = cancellations.drop_duplicates(["response", "target"])
            windows = measure_target_windows(positions, probability, dataset_labels, detector)
            tables.append(windows.assign(sample=name, kind=kind))
    table = pd.concat(tables, ignore_index=True).astype({"mass": float, "expected": float})

    def summarise_by_dataset(kind: str, max_offset: float = np.inf) -> dict[str, TargetSummary]:
        rows = table[(table["kind"] == kind) & (table["formed"] <= max_offset)]
        summaries = {ALL_DATASETS: summarise_targets(rows, labels)}
        for name in labels:
            summaries[name] = summarise_targets(rows, {name: labels[name]})
        return summaries

    return DiagonalTargets(
        sites=table,
        cancellation=summarise_by_dataset("cancellation"),
        recursive=summarise_by_dataset("recursive"),
        near_cancellation=summarise_by_dataset("cancellation", near_offset),
    )


def measure_target_windows(
    positions: pd.DataFrame, target_probability: np.ndarray, labels: Labels, detector: Detector
) -> pd.DataFrame:
    """Return the target probability around each target, and its expected value at a control.

    A target's controls are all positions in its bin of distance from an event that a diagonal
    formed at its offset could point at.

    Args:
        positions: The `response`, `target` and `formed` offset of cancellations.
        target_probability: The next-token probability of an event, shape `(row_count,)`.
        labels: The rows and their written events.
        detector: Its `hit_within` is the window's radius, and controls are further than its
            `near_within` from any event.

    Returns:
        Those three columns, the window's sum in `mass`, and the controls' mean in `expected`.
    """
    window_sums = _sum_windows(target_probability, labels, detector.hit_within)
    row_positions = labels.row_anchors + 1
    distances = compute_distance_to_nearest(labels.row_responses, row_positions, labels.hedges)
    bins = np.digitize(distances, _DISTANCE_BIN_EDGES)
    strata = np.where(distances > detector.near_within, bins, -1)
    rows = labels.get_event_rows(positions.assign(position=positions["target"]))
    control_means = []
    for row, offset in zip(rows, positions["formed"], strict=True):
        is_reachable = row_positions >= min(offset, row_positions[row])
        control_means.append(window_sums[(strata == strata[row]) & is_reachable].mean())
    return positions[["response", "target", "formed"]].assign(
        mass=window_sums[rows], expected=control_means
    )


def summarise_targets(positions: pd.DataFrame, labels: Mapping[str, Labels]) -> TargetSummary:
    """Summarise the rows of `positions` that belong to the data sets in `labels`.

    `positions` has the columns of `DiagonalTargets.sites`. Each data set's groups are resampled
    separately.
    """
    counts, observed, expected = np.zeros((3, 1 + bootstrap.RESAMPLE_COUNT))
    position_count = response_count = 0
    for name, dataset_labels in labels.items():
        rows = positions[positions["sample"] == name]
        counts += dataset_labels.compute_sum(rows["response"], 1)
        observed += dataset_labels.compute_sum(rows["response"], rows["mass"])
        expected += dataset_labels.compute_sum(rows["response"], rows["expected"])
        position_count += len(rows)
        response_count += rows["response"].nunique()

    def estimate_ratio(numerator: np.ndarray, denominator: np.ndarray) -> Estimate:
        ratio = bootstrap.divide_or_nan(numerator, denominator)
        return summarise_statistic(bootstrap.mask_resamples_if_rare(ratio, response_count))

    return TargetSummary(
        sites=position_count,
        target_probability=estimate_ratio(observed, counts),
        control_probability=estimate_ratio(expected, counts),
        ratio=estimate_ratio(observed, expected),
    )


def _sum_windows(values: np.ndarray, labels: Labels, radius: int) -> np.ndarray:
    """Sum `values` over the rows of the same response within `radius` of each row."""
    response_lengths = labels.lengths[labels.row_responses]
    shifted_values = []
    for shift in range(-radius, radius + 1):
        anchors = labels.row_anchors + shift
        is_inside = (anchors >= 0) & (anchors < response_lengths)
        shifted_values.append(np.roll(values, -shift) * is_inside)
    return np.sum(shifted_values, axis=0)
