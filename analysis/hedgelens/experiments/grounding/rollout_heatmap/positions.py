"""Sampling the positions from which rollouts start, and their controls."""

import functools
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logit

from hedgelens.config.study_schema import Detector
from hedgelens.probing.categories import DiagonalSummary, mask_targeted_events
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import (
    POSITION_COLUMNS,
    classify_anchors,
    mask_anchors_far_from,
    match_controls,
    sample_positions,
    select_exclusive_diagonals,
    select_inside_response,
)
from hedgelens.stats.estimates import count_leading_true

HEATMAP_KINDS = ("hit", "non_diagonal", "cancellation", "recursive", "control")
POSITION_KINDS = (*HEATMAP_KINDS, "cancellation_control", "cancellation_hedge")


@dataclass(frozen=True)
class SampledPositions:
    """The positions from which rollouts start.

    Attributes:
        sites: A row per position: `kind`, `pair`, `response`, `anchor`, `target` and `mapped`. A
            position and its control share a `pair`. A `mapped` one has rollouts from several
            anchors, which form a heatmap.
        available: The number of candidates of each sampled kind.
    """

    sites: pd.DataFrame
    available: dict[str, int]


def choose_positions(
    direct_diagonals: DiagonalSummary,
    recursive_diagonals: DiagonalSummary,
    predictor_scores: dict[str, np.ndarray],
    responses: pd.DataFrame,
    labels: Labels,
    detector: Detector,
    firing_threshold: float,
    max_firing_rate: float,
    position_count: int,
    pair_count: int,
    max_pair_offset: int,
) -> SampledPositions:
    """Sample positions of each kind. A diagonal is anchored where it reaches the minimum length.

    Args:
        direct_diagonals: The untuned probes' diagonals.
        recursive_diagonals: The rate-capped recursive probes' diagonals.
        predictor_scores: The "direct", "recursive" and "ngrams" logits, each of shape
            `(row_count, offset_count)`.
        responses: The first corpus.
        labels: Its rows and events.
        detector: The detector that found the diagonals.
        firing_threshold: The probability above which a recursive probe fires.
        max_firing_rate: A recursive diagonal counts only at an offset up to which the probes fire
            on at most this share of rows. Probes that fire everywhere are uninformative.
        position_count: The number of positions of each kind that get a heatmap.
        pair_count: The number of recursive-only positions, if that exceeds `position_count`.
        max_pair_offset: The largest offset at which a recursive diagonal may form.
    """
    recursive_scores = predictor_scores["recursive"]
    firing_counts = (recursive_scores > logit(firing_threshold)).sum(axis=0)
    fires_rarely = firing_counts <= max_firing_rate * len(recursive_scores)
    max_offset = min(count_leading_true(fires_rarely), max_pair_offset)
    direct = direct_diagonals.diagonals
    recursive = recursive_diagonals.diagonals[recursive_diagonals.diagonals["formed"] <= max_offset]

    candidates = _list_candidates(direct, recursive, labels, detector)
    sample_sizes = dict.fromkeys(candidates, position_count)
    sample_sizes["recursive"] = max(pair_count, position_count)
    positions = {
        kind: sample_positions(rows, sample_sizes[kind], labels)
        for kind, rows in candidates.items()
    }
    diagonal_targets = pd.concat([direct, recursive]).rename(columns={"target": "position"})

    @functools.cache
    def mask_eligible_controls(offset: int) -> np.ndarray:
        return (
            (recursive_scores[:, offset - 1] <= logit(detector.threshold))
            & mask_anchors_far_from(labels, offset, labels.hedges, detector.near_within)
            & mask_anchors_far_from(labels, offset, diagonal_targets, detector.hit_within)
        )

    classes = classify_anchors(responses, labels)
    matched_scores = [predictor_scores["direct"], predictor_scores["ngrams"]]
    positions["control"] = match_controls(
        positions["recursive"], labels, classes, mask_eligible_controls, matched_scores
    )
    positions["cancellation_control"] = match_controls(
        positions["cancellation"], labels, classes, mask_eligible_controls
    )
    positions["cancellation_hedge"] = _match_written_events(positions["cancellation"], labels)
    table = pd.concat(positions, names=["kind", "pair"]).reset_index().astype({"pair": np.int64})
    table["mapped"] = (table["pair"] < position_count) & table["kind"].isin(HEATMAP_KINDS)
    return SampledPositions(table, {kind: len(rows) for kind, rows in candidates.items()})


def _list_candidates(
    direct: pd.DataFrame, recursive: pd.DataFrame, labels: Labels, detector: Detector
) -> dict[str, pd.DataFrame]:
    """Return all positions of each sampled kind, given the `direct` and `recursive` diagonals."""
    missed_events = labels.hedges[~mask_targeted_events(labels.hedges, direct, detector.hit_within)]
    missed_positions = missed_events.assign(
        anchor=(missed_events["position"] - detector.min_length).clip(lower=0),
        target=missed_events["position"],
    )
    recursive_only = select_exclusive_diagonals(recursive, direct, detector.hit_within)
    return {
        "hit": _anchor_diagonals(direct, "hit"),
        "non_diagonal": missed_positions[POSITION_COLUMNS],
        "cancellation": _anchor_diagonals(direct, "cancellation"),
        "recursive": _anchor_diagonals(recursive_only, "cancellation"),
    }


def _anchor_diagonals(diagonals: pd.DataFrame, category: str) -> pd.DataFrame:
    rows = select_inside_response(diagonals, category)
    return rows.assign(anchor=rows["target"] - rows["formed"])[POSITION_COLUMNS]


def _match_written_events(positions: pd.DataFrame, labels: Labels) -> pd.DataFrame:
    """Return a distinct written event for each of `positions`, anchored at the same offset."""
    events = labels.hedges.assign(target=labels.hedges["position"])
    unused_events = list(sample_positions(events, len(events), labels).itertuples())
    matches = {}
    for position in positions.itertuples():
        offset = position.target - position.anchor
        event = next((event for event in unused_events if event.target >= offset), None)
        if event is not None:
            unused_events.remove(event)
            matches[position.Index] = event.response, event.target - offset, event.target
    return pd.DataFrame(list(matches.values()), list(matches), POSITION_COLUMNS, dtype=np.int64)
