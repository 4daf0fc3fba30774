"""Classification of a corpus's diagonals as hits, near-misses and cancellations."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hedgelens.config.study_schema import Detector
from hedgelens.probing.diagonals import mask_active_cells, trace_diagonals
from hedgelens.probing.heatmaps import build_dense_heatmap
from hedgelens.probing.labels import Labels
from hedgelens.stats.estimates import Estimate, summarise_statistic

CATEGORIES = ("hit", "near_miss", "cancellation")
_PADDING_ROWS = 2  # inactive rows between responses, more than a diagonal can skip
_MAX_DISTANCE = 10**6


def find_corpus_diagonals(heatmap: np.ndarray, labels: Labels, detector: Detector) -> pd.DataFrame:
    """Find the diagonals of each response in `heatmap`, shape `(row_count, offset_count)`.

    Returns the columns of `find_diagonals`, the `response` index, the offset `formed` at which the
    diagonal reaches the minimum length, and that cell's probability `forecast`.
    """
    padded_rows = np.arange(len(heatmap)) + _PADDING_ROWS * labels.row_responses
    padded_row_count = len(heatmap) + _PADDING_ROWS * len(labels.lengths)
    is_active = np.zeros((padded_row_count, heatmap.shape[1]), bool)
    is_active[padded_rows] = mask_active_cells(heatmap, detector.threshold, detector.peaks_only)
    runs = [
        (run[0], target, len(run), run[detector.min_length - 1])
        for target, run in trace_diagonals(is_active, detector.min_length, detector.max_gaps)
    ]
    first_anchors, targets, lengths, formed_anchors = np.array(runs, int).reshape(-1, 4).T
    first_rows, formed_offsets = padded_rows.searchsorted(first_anchors), targets - formed_anchors
    return pd.DataFrame(
        {
            "response": labels.row_responses[first_rows],
            "anchor": labels.row_anchors[first_rows],
            "offset": targets - first_anchors,
            "length": lengths,
            "target": labels.row_anchors[first_rows] + targets - first_anchors,
            "formed": formed_offsets,
            "forecast": heatmap[padded_rows.searchsorted(formed_anchors), formed_offsets - 1],
        }
    )


def compute_extents(
    diagonals: pd.DataFrame, heatmap: np.ndarray, labels: Labels, detector: Detector
) -> np.ndarray:
    """Count the cells from each diagonal's first to its last: its length plus its gaps."""
    is_active = mask_active_cells(heatmap, detector.threshold, detector.peaks_only)
    steps = np.arange(heatmap.shape[1])
    responses, anchors, offsets, lengths = (
        diagonals[[name]].to_numpy() for name in ("response", "anchor", "offset", "length")
    )
    rows = (labels.first_rows[responses] + anchors + steps).clip(max=len(is_active) - 1)
    active_counts = is_active[rows, (offsets - 1 - steps).clip(min=0)].cumsum(axis=1)
    return (active_counts < lengths).sum(axis=1) + 1


def compute_distance_to_nearest(
    responses: ArrayLike, positions: ArrayLike, events: pd.DataFrame
) -> np.ndarray:
    """Return the distance in tokens from each position to the nearest of its response's `events`.

    It is about `_MAX_DISTANCE` if the response has none.
    """
    stride = 2 * _MAX_DISTANCE
    keys = np.asarray(responses, int) * stride + np.asarray(positions, int)
    event_keys = events["response"] * stride + events["position"]
    bounded_keys = np.sort([-_MAX_DISTANCE, *event_keys, 2**60])
    next_indices = bounded_keys.searchsorted(keys)
    distances = np.minimum(bounded_keys[next_indices] - keys, keys - bounded_keys[next_indices - 1])
    return distances.clip(max=_MAX_DISTANCE)


def categorise_diagonals(
    diagonals: pd.DataFrame, labels: Labels, detector: Detector, censor: bool
) -> pd.DataFrame:
    """Add the columns `category`, `exact` and `past_end` to `diagonals`.

    With `censor`, a cancellation whose window passes the end of an unfinished response is
    "censored".
    """
    responses, targets = diagonals["response"], diagonals["target"]
    distances = compute_distance_to_nearest(responses, targets, labels.hedges)
    lengths, has_ended = labels.lengths[responses], labels.responses["ended"].to_numpy()[responses]
    is_censored = (targets + detector.near_within > lengths) & ~has_ended & censor
    categories = np.select(
        [distances <= detector.hit_within, distances <= detector.near_within, is_censored],
        ["hit", "near_miss", "censored"],
        "cancellation",
    )
    return diagonals.assign(category=categories, exact=distances == 0, past_end=targets > lengths)


def mask_targeted_events(
    events: pd.DataFrame, diagonals: pd.DataFrame, max_distance: int
) -> np.ndarray:
    """Return whether each of `events` is within `max_distance` tokens of a diagonal's target."""
    targets = diagonals.assign(position=diagonals["target"])
    return (
        compute_distance_to_nearest(events["response"], events["position"], targets) <= max_distance
    )


@dataclass(frozen=True)
class CategorySummary:
    """Statistics of the diagonals in one category."""

    count: Estimate
    share: Estimate  # of the uncensored diagonals
    mean_length: Estimate
    max_length: float
    min_length_count: int  # the number that have the minimum length
    lead: Estimate  # the mean offset of their first cells
    lead_quartiles: tuple[float, ...]


@dataclass(frozen=True)
class CalibrationCheck:
    """The sum of some diagonals' probabilities, against the number of events at their targets."""

    count: int
    expected: float
    observed: int
    shortfall: Estimate  # `expected` minus `observed`; 0 for a calibrated probe


@dataclass(frozen=True)
class DiagonalSummary:
    """A corpus's diagonals and their statistics."""

    diagonals: pd.DataFrame
    hit: CategorySummary
    near_miss: CategorySummary
    cancellation: CategorySummary
    censored: int
    non_diagonal: int  # the number of events that no diagonal hits
    non_diagonal_share: Estimate
    formed_at_1: CalibrationCheck  # tests only the next token's calibration
    formed_further: CalibrationCheck


def summarise_diagonals(
    heatmap: pd.DataFrame, labels: Labels, detector: Detector, censor: bool
) -> DiagonalSummary:
    """Find, categorise and summarise the diagonals of the sparse `heatmap`."""
    diagonals = find_corpus_diagonals(
        build_dense_heatmap(heatmap, len(labels.row_responses)), labels, detector
    )
    diagonals = categorise_diagonals(diagonals, labels, detector, censor)
    uncensored = diagonals[diagonals["category"] != "censored"]
    in_bounds = diagonals[~diagonals["past_end"]]
    is_missed = ~mask_targeted_events(labels.hedges, diagonals, detector.hit_within)

    def summarise_category(category: str) -> CategorySummary:
        members = uncensored[uncensored["category"] == category]
        return CategorySummary(
            count=summarise_statistic(labels.compute_sum(members["response"])),
            share=labels.estimate_proportion(
                uncensored["response"], uncensored["category"] == category
            ),
            mean_length=summarise_statistic(
                labels.compute_mean(members["response"], members["length"])
            ),
            max_length=members["length"].max(),
            min_length_count=(members["length"] == detector.min_length).sum(),
            lead=summarise_statistic(labels.compute_mean(members["response"], members["offset"])),
            lead_quartiles=tuple(members["offset"].quantile([0.25, 0.5, 0.75])),
        )

    def check_calibration(members: pd.DataFrame) -> CalibrationCheck:
        shortfall = labels.compute_sum(members["response"], members["forecast"] - members["exact"])
        shortfall = labels.mask_resamples_if_rare(shortfall, members["response"])
        return CalibrationCheck(
            len(members),
            members["forecast"].sum(),
            members["exact"].sum(),
            summarise_statistic(shortfall),
        )

    return DiagonalSummary(
        diagonals=diagonals,
        hit=summarise_category("hit"),
        near_miss=summarise_category("near_miss"),
        cancellation=summarise_category("cancellation"),
        censored=len(diagonals) - len(uncensored),
        non_diagonal=is_missed.sum(),
        non_diagonal_share=labels.estimate_proportion(labels.hedges["response"], is_missed),
        formed_at_1=check_calibration(in_bounds[in_bounds["formed"] == 1]),
        formed_further=check_calibration(in_bounds[in_bounds["formed"] > 1]),
    )
