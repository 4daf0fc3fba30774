"""Point estimates with intervals, singly or by offset."""

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.stats import bootstrap

_Z_95 = 1.959964


@dataclass(frozen=True)
class Estimate:
    """A value with a 95% interval, or with the reason `why` it has none."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan
    why: str = ""

    @property
    def has_interval(self) -> bool:
        return not math.isnan(self.low)

    def is_above(self, level: float) -> bool:
        """Return whether the interval exists and lies above `level`."""
        return self.low > level

    def is_below(self, level: float) -> bool:
        """Return whether the interval exists and lies below `level`."""
        return self.high < level


def summarise_statistic(statistic: np.ndarray) -> Estimate:
    """Summarise a bootstrap `statistic`, shape `(1 + resample_count,)`."""
    value, low, high = map(float, bootstrap.compute_interval(statistic).values())
    if math.isnan(value):
        return Estimate(why="nothing to estimate it from")
    if math.isnan(low):
        return Estimate(value, why="too few events for an interval")
    return Estimate(value, low, high)


def estimate_wilson_proportion(successes: float, trials: float) -> Estimate:
    """Return the proportion `successes / trials` with its Wilson score interval."""
    if not trials:
        return summarise_statistic(np.full(2, np.nan))
    centre = successes + _Z_95**2 / 2
    half_width = _Z_95 * np.sqrt(successes * (trials - successes) / trials + _Z_95**2 / 4)
    bounds = np.array([centre - half_width, centre + half_width]) / (trials + _Z_95**2)
    low, high = bounds.clip(0, 1).tolist()
    value = float(successes / trials)
    return Estimate(value, min(low, value), max(high, value))


def estimate_proportion(means: np.ndarray, trials: int) -> Estimate:
    """Summarise the bootstrap `means` of `trials` binary outcomes as a proportion.

    Each bound is the wider of the bootstrap's and Wilson's, as the first collapses near 0 and 1.
    """
    resampled = summarise_statistic(means)
    if not resampled.has_interval:
        return resampled
    binomial = estimate_wilson_proportion(resampled.value * trials, trials)
    low, high = min(resampled.low, binomial.low), max(resampled.high, binomial.high)
    return Estimate(resampled.value, low, high)


def count_leading_true(condition: np.ndarray) -> np.ndarray:
    """Count the leading true values of `condition` along its last axis, which is the offset."""
    return np.logical_and.accumulate(condition, axis=-1).sum(axis=-1)


@dataclass(frozen=True)
class Curve:
    """A statistic by offset, with its resamples for paired comparisons."""

    curve: pd.DataFrame  # offset, value, low, high
    resamples: np.ndarray  # `(1 + resample_count, offset_count)`

    @classmethod
    def from_statistic(cls, statistic: np.ndarray, **columns: np.ndarray) -> Curve:
        """Summarise `statistic`, `(1 + resample_count, offset_count)`, with extra `columns`."""
        offsets = np.arange(statistic.shape[1]) + 1
        table = pd.DataFrame(
            {"offset": offsets, **bootstrap.compute_interval(statistic), **columns}
        )
        return cls(table, statistic.round(4).astype(np.float32))

    def __sub__(self, other: Curve) -> Curve:
        return Curve.from_statistic(self.resamples.astype(float) - other.resamples)

    def compute_mean_resamples(self, first: int, last: int | None = None) -> np.ndarray:
        """Average each resample over offsets `first` to `last`, or to the end of a shorter curve.

        The result is NaN if the curve ends before `first`.
        """
        if first > len(self.curve):
            return np.full(len(self.resamples), np.nan)
        return self.resamples[:, first - 1 : last].mean(axis=1, dtype=float)

    def over(self, first: int, last: int | None = None) -> Estimate:
        """Estimate the mean over offsets `first` to `last`, which defaults to the last offset."""
        if max(first, last or 0) > len(self.curve):
            return Estimate(why="the probes stop short of this offset")
        return summarise_statistic(self.compute_mean_resamples(first, last))

    def at(self, offset: int) -> Estimate:
        """Return the estimate at `offset`."""
        return self.over(offset, offset)

    def count_offsets_at_least(self, level: float) -> np.ndarray:
        """Count, for each resample, the consecutive offsets from 1 that are at least `level`.

        They must be consecutive because the last noisy offset to touch a level is mostly chance.
        The count is NaN if the run ends at an offset where the statistic is undefined.
        """
        run_lengths = count_leading_true(self.resamples >= level)
        padded = np.pad(self.resamples, [(0, 0), (0, 1)])
        next_values = padded[np.arange(len(run_lengths)), run_lengths]
        return np.where(np.isnan(next_values), np.nan, run_lengths)

    def horizon(self, level: float = 0) -> int:
        """Return the largest K whose interval is above `level` at every k from 2 to K, or 0."""
        run_length = int(count_leading_true(self.curve["low"].to_numpy()[1:] > level))
        return run_length + 1 if run_length else 0
