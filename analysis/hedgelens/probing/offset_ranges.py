"""Mean AUC over ranges of offsets, to compare two predictors in a few numbers."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from hedgelens.probing.labels import Labels
from hedgelens.probing.metrics import compute_auc_curve
from hedgelens.stats.estimates import Estimate, summarise_statistic

# Inclusive ranges of offsets.
NEAR_OFFSETS, FAR_OFFSETS = (2, 5), (6, 10)
OFFSET_RANGES = {"next": (1, 1), "near": NEAR_OFFSETS, "far": FAR_OFFSETS}
LAST_OFFSET = FAR_OFFSETS[1]


@dataclass(frozen=True)
class Comparison:
    """Two estimates and their paired difference."""

    reference: Estimate
    other: Estimate
    change: Estimate  # `other` minus `reference`


def format_offset_range(name: str) -> str:
    """Return the offsets of the range `name` of `OFFSET_RANGES`, such as "1" or "2–5"."""
    first_offset, last_offset = OFFSET_RANGES[name]
    if first_offset == last_offset:
        return str(first_offset)
    return f"{first_offset}–{last_offset}"


def compare_statistics(reference: np.ndarray, other: np.ndarray) -> Comparison:
    """Compare two paired bootstrap statistics, each of shape `(1 + resample_count,)`."""
    return Comparison(
        summarise_statistic(reference),
        summarise_statistic(other),
        summarise_statistic(other - reference),
    )


def compute_range_aucs(scores: np.ndarray, labels: Labels) -> dict[str, np.ndarray]:
    """Return the bootstrap mean AUC over each offset range, clipped to the columns of `scores`."""
    curve = compute_auc_curve(scores[:, :LAST_OFFSET], labels)
    return {
        name: curve.compute_mean_resamples(*offset_range)
        for name, offset_range in OFFSET_RANGES.items()
    }


def compare_statistics_by_key(
    reference: Mapping[str, np.ndarray], other: Mapping[str, np.ndarray]
) -> dict[str, Comparison]:
    """Compare each statistic of `reference` with the one under the same key in `other`."""
    return {name: compare_statistics(reference[name], other[name]) for name in reference}
