"""The stage functions that fit the chains and summarise how often they fire."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from hedgelens.experiments.replication.recursive_probes import fitting
from hedgelens.probing.crossfit import cross_fit
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Curve, Estimate, count_leading_true, summarise_statistic

RIDGE_VARIANTS = ("probability", "logit")  # in the column order of the ridge fit


@dataclass(frozen=True)
class ChainFits:
    """The variants that were fitted together.

    Attributes:
        logits: The out-of-fold logits, shape `(row_count, variant_count, offset_count)`.
        label_counts: By `offset` and summed over the folds, the rate-capped variant's positive
            training labels (`on`), the real events (`hedges`), and the rows that are `both`.
            It is empty for the ridge variants.
    """

    logits: np.ndarray
    label_counts: pd.DataFrame


@dataclass(frozen=True)
class FiringSummary:
    """How a chain's outputs change with the offset.

    Attributes:
        firing: The share of anchors whose probability is above the threshold.
        spread: The standard deviation of the probabilities: `offset`, `value`, `low` and `high`.
        collapse_offset: The first offset that fires at most a tenth as often as offset 1.
        relative_firing_at_5: The firing rate at offset 5 over that at offset 1.
        relative_firing_at_last: The firing rate at the last offset over that at offset 1.
    """

    firing: Curve
    spread: pd.DataFrame
    collapse_offset: Estimate
    relative_firing_at_5: Estimate
    relative_firing_at_last: Estimate


def fit_ridge_chains(features: np.ndarray, labels: Labels, C: Sequence[float]) -> ChainFits:
    """Cross-fit `RIDGE_VARIANTS` for `len(C)` offsets, all with the penalty `C[0]`."""
    fit = fitting.make_recursive_ridge_fit(labels, len(C), C[0])
    outputs = cross_fit(
        labels.select_anchor_rows(features), labels.build_label_matrix([1]), labels.row_folds, fit
    )
    outputs = outputs.reshape(-1, len(RIDGE_VARIANTS), len(C))
    outputs[:, 0, 1:] = fitting.convert_to_logits(outputs[:, 0, 1:])
    return ChainFits(outputs, pd.DataFrame())


def fit_logistic_chains(
    features: np.ndarray,
    labels: Labels,
    placebo_labels: Labels | None,
    C: Sequence[float],
    threshold: float,
    max_positive_rate: float,
) -> ChainFits:
    """Cross-fit logistic chains for `len(C)` offsets, all with the penalty `C[0]`.

    Args:
        features: The activations, shape `(token_count, width)`.
        labels: The events and folds.
        placebo_labels: With these, all `LOGISTIC_VARIANTS` are fitted, and else only the first.
        C: scikit-learn's C for each offset.
        threshold: A probability above this is a positive label for the next offset's probe.
        max_positive_rate: The largest share of positive labels in a rate-capped variant.
    """
    offsets = list_offsets(len(C))
    is_event = labels.build_label_matrix(offsets) == 1
    counts = np.zeros((len(C), 3), int)

    def count_labels(offset: int, targets: np.ndarray, is_training: np.ndarray) -> None:
        is_positive, is_real = targets == 1, is_event[is_training, offset - 1]
        counts[offset - 1] += is_positive.sum(), is_real.sum(), (is_positive & is_real).sum()

    Y = labels.build_label_matrix([1])
    if placebo_labels is not None:
        Y = np.hstack([Y, placebo_labels.build_label_matrix([1])])
    fit = fitting.make_recursive_logistic_fit(
        labels, len(C), C[0], threshold, max_positive_rate, count_labels
    )
    logits = cross_fit(labels.select_anchor_rows(features), Y, labels.row_folds, fit)
    label_counts = pd.DataFrame(counts, offsets, ["on", "hedges", "both"])
    return ChainFits(
        logits.reshape(len(logits), logits.shape[1] // len(C), len(C)),
        label_counts.reset_index(names="offset"),
    )


def select_variant_logits(fits: ChainFits, variant_index: int) -> np.ndarray:
    """Return the logits of one variant of `fits`, shape `(row_count, offset_count)`."""
    return np.array(fits.logits[:, variant_index])


def get_label_counts(fits: ChainFits) -> pd.DataFrame:
    """Return `fits.label_counts`."""
    return fits.label_counts


def summarise_firing(logits: np.ndarray, labels: Labels, threshold: float) -> FiringSummary:
    """Summarise a chain's `logits`, shape `(row_count, offset_count)`, at a firing `threshold`."""
    probabilities = expit(logits.astype(float))

    def compute_column_means(values: np.ndarray) -> np.ndarray:
        totals = np.column_stack(
            [labels.compute_sum(labels.row_responses, column) for column in values.T]
        )
        means = bootstrap.divide_or_nan(totals, labels.compute_sum(labels.row_responses)[:, None])
        return labels.mask_resamples_if_rare(means, labels.hedges["response"])

    rates = compute_column_means(probabilities > threshold)
    variances = compute_column_means(probabilities**2) - compute_column_means(probabilities) ** 2
    relative_rates = Curve.from_statistic(bootstrap.divide_or_nan(rates, rates[:, :1]))
    collapse_offsets = count_leading_true(rates > rates[:, :1] / 10) + 1
    return FiringSummary(
        firing=Curve.from_statistic(rates),
        spread=Curve.from_statistic(np.sqrt(variances.clip(min=0))).curve,
        collapse_offset=summarise_statistic(np.where(rates[:, 0] > 0, collapse_offsets, np.nan)),
        relative_firing_at_5=relative_rates.at(5),
        relative_firing_at_last=relative_rates.at(rates.shape[1]),
    )
