"""The cluster bootstrap over groups of prompts.

A statistic is an array whose first axis holds its value on the data, then one value per resample.
Statistics computed from the same weights are paired, so their difference has a paired interval.
"""

import warnings

import numpy as np
from numpy.typing import ArrayLike

RESAMPLE_COUNT = 1000
MIN_EVENT_GROUPS = 5  # the number of groups with an event below which an interval is unreliable
_MAX_UNDEFINED_FRACTION = 0.05


def sample_bootstrap_weights(group_count: int, seed: int) -> np.ndarray:
    """Return each group's draw count, `(1 + RESAMPLE_COUNT, group_count)`. Row 0 is all ones."""
    rng = np.random.default_rng(seed)
    draw_counts = rng.multinomial(
        group_count, np.full(group_count, 1 / group_count), RESAMPLE_COUNT
    )
    return np.vstack([np.ones(group_count), draw_counts])


def compute_weighted_sum(
    weights: np.ndarray, groups: ArrayLike, values: ArrayLike = 1
) -> np.ndarray:
    """Sum `values` under each row of `weights`. `groups` is the group index of each value."""
    groups = np.asarray(groups, int)
    values = np.broadcast_to(np.asarray(values, float), groups.shape)
    return weights @ np.bincount(groups, values, weights.shape[1])


def divide_or_nan(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """Divide elementwise, giving NaN where `denominator` is 0."""
    divisor = np.asarray(denominator, float)
    return np.asarray(numerator, float) / np.where(divisor == 0, np.nan, divisor)


def compute_weighted_mean(weights: np.ndarray, groups: ArrayLike, values: ArrayLike) -> np.ndarray:
    """Average `values` under each row of `weights`. `groups` is the group index of each value."""
    means = divide_or_nan(
        compute_weighted_sum(weights, groups, values), compute_weighted_sum(weights, groups)
    )
    return mask_resamples_if_rare(means, len(np.unique(groups)))


def mask_resamples_if_rare(statistic: np.ndarray, group_count: int) -> np.ndarray:
    """Set the resamples of `statistic` to NaN if `group_count < MIN_EVENT_GROUPS`. Return it."""
    if group_count < MIN_EVENT_GROUPS:
        statistic[1:] = np.nan
    return statistic


def compute_interval(statistic: np.ndarray) -> dict[str, np.ndarray]:
    """Return the `value` of `statistic` and its 95% percentile interval, `low` and `high`.

    The interval is NaN if over 5% of the resamples are. It is widened to contain the value, which
    the resamples of a maximum or a run length can miss.
    """
    value, resamples = statistic[0], statistic[1:]
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        bounds = np.nanpercentile(resamples, [2.5, 97.5], axis=0)
    is_undefined = np.isnan(resamples).mean(axis=0) > _MAX_UNDEFINED_FRACTION
    low, high = np.where(is_undefined, np.nan, bounds)
    return {"value": value, "low": np.minimum(low, value), "high": np.maximum(high, value)}
