"""Prediction metrics as bootstrap statistics, shape `(1 + resample_count, column_count)`.

Each fold is scored by a different model, so a ranking metric compares scores only within a fold.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import sparse
from scipy.special import expit

from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.stats.bootstrap import compute_interval, compute_weighted_sum, divide_or_nan
from hedgelens.stats.estimates import Curve
from hedgelens.stats.fold_covariance import sample_fold_covariance

_RESAMPLE_BATCH_SIZE = 128
_RELIABILITY_BIN_EDGES = (0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 0.7)


@dataclass(frozen=True)
class ScoredRows:
    """The labelled rows of one column. Every array has shape `(row_count,)`."""

    scores: np.ndarray
    is_positive: np.ndarray
    groups: np.ndarray
    responses: np.ndarray
    folds: np.ndarray


# Maps rows and bootstrap weights, `(1 + resample_count, group_count)`, to a statistic.
Metric = Callable[[ScoredRows, np.ndarray], np.ndarray]


def evaluate_metric_by_column(
    metric: Metric, scores: np.ndarray, labels: Labels, Y: np.ndarray | None = None
) -> np.ndarray:
    """Evaluate `metric` on each column of `scores`, shape `(row_count, column_count)`.

    `Y` holds 0, 1 or NaN for each score, and defaults to the events at offsets 1, 2, ....
    A column is NaN if `explain_undefined_score` gives a reason.
    """
    if Y is None:
        Y = labels.build_label_matrix(list_offsets(scores.shape[1]))
    statistics = np.full((len(labels.bootstrap_weights), Y.shape[1]), np.nan)
    for column, (column_scores, y) in enumerate(zip(np.asarray(scores).T, Y.T, strict=True)):
        if explain_undefined_score(y, labels):
            continue
        is_labelled = ~np.isnan(y)
        rows = ScoredRows(
            scores=column_scores[is_labelled],
            is_positive=y[is_labelled] == 1,
            groups=labels.row_groups[is_labelled],
            responses=labels.row_responses[is_labelled],
            folds=labels.row_folds[is_labelled],
        )
        statistics[:, column] = labels.mask_resamples_if_rare(
            metric(rows, labels.bootstrap_weights), rows.responses[rows.is_positive]
        )
    return statistics


def explain_undefined_score(y: np.ndarray, labels: Labels) -> str:
    """Return why the label column `y`, shape `(row_count,)`, cannot be scored, or "" if it can.

    If one fold has every row of a class, the model that scores it was fitted on a single class.
    """
    for value, class_name in ((1, "events"), (0, "non-events")):
        fold_count = np.count_nonzero(np.bincount(labels.row_folds[y == value]))
        if fold_count == 0:
            return f"no {class_name}"
        if fold_count == 1 and labels.fold_count > 1:
            return f"all {class_name} in one fold"
    return ""


def compute_auc_curve(scores: np.ndarray, labels: Labels, fits: np.ndarray | None = None) -> Curve:
    """Return the AUC of `scores`, shape `(row_count, offset_count)`, at each offset.

    `fits` is the `cross_fit_twice` output that `scores` were derived from. With it, the
    intervals include the covariance between folds. Without it, they treat the models as fixed.
    """
    Y = labels.build_label_matrix(list_offsets(scores.shape[1]))
    statistics = evaluate_metric_by_column(compute_auc, scores, labels, Y)
    if fits is not None:
        statistics[1:] += sample_fold_covariance(fits, Y, labels.row_folds, labels.seed)
    return Curve.from_statistic(statistics.clip(0, 1), positives=(Y == 1).sum(axis=0))


def compute_information_gain(
    baseline_logits: np.ndarray, logits: np.ndarray, labels: Labels
) -> Curve:
    """Return the held-out bits per event that `logits` save over `baseline_logits`."""
    baseline_bits = evaluate_metric_by_column(compute_bits_per_event, baseline_logits, labels)
    return Curve.from_statistic(
        baseline_bits - evaluate_metric_by_column(compute_bits_per_event, logits, labels)
    )


@dataclass(frozen=True)
class _FoldRanking:
    """One fold's negatives, binned between its positives. Memory is linear in the row count."""

    groups: np.ndarray  # the fold's group indices; the fields below index into this array
    positive_scores: np.ndarray  # ascending
    positive_groups: np.ndarray  # in the same order
    # Sparse `(positive_count + 1, len(groups))`: row i counts the negatives that rank below
    # positive i but not below positive i - 1.
    negative_counts: sparse.csr_array


def _rank_folds(rows: ScoredRows, tie_credit: float) -> Iterator[_FoldRanking]:
    """Rank each fold that has a positive. A tied negative counts as `tie_credit` of a lower one."""
    for fold in np.unique(rows.folds[rows.is_positive]):
        in_fold = rows.folds == fold
        scores, is_positive = rows.scores[in_fold], rows.is_positive[in_fold]
        group_indices, groups = pd.factorize(rows.groups[in_fold])
        order = np.argsort(scores[is_positive])
        positive_scores, negative_scores = scores[is_positive][order], scores[~is_positive]
        bins = np.concatenate(
            [
                positive_scores.searchsorted(negative_scores, "left"),
                positive_scores.searchsorted(negative_scores, "right"),
            ]
        )
        credits = np.repeat([tie_credit, 1 - tie_credit], len(negative_scores))
        negative_counts = sparse.csr_array(
            (credits, (bins, np.tile(group_indices[~is_positive], 2))),
            shape=(len(order) + 1, len(groups)),
        )
        positive_groups = group_indices[is_positive][order]
        yield _FoldRanking(groups, positive_scores, positive_groups, negative_counts)


def _resample_ranking(
    ranking: _FoldRanking, weights: np.ndarray
) -> Iterator[tuple[slice, np.ndarray, np.ndarray, np.ndarray]]:
    """Yield, for each batch of resamples, its slice and three arrays of bootstrap weight.

    They are the weight of each positive and of the negatives below it, both of shape
    `(positive_count, batch_size)`, and the weight of all negatives, shape `(batch_size,)`.
    """
    for start in range(0, len(weights), _RESAMPLE_BATCH_SIZE):
        batch = slice(start, start + _RESAMPLE_BATCH_SIZE)
        group_weights = np.ascontiguousarray(weights[batch][:, ranking.groups].T)
        cumulative = (ranking.negative_counts @ group_weights).cumsum(axis=0)
        yield batch, group_weights[ranking.positive_groups], cumulative[:-1], cumulative[-1]


def compute_auc(rows: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return the fraction of same-fold (positive, negative) pairs that are ordered correctly."""
    concordant_counts, pair_counts = np.zeros((2, len(weights)))
    for ranking in _rank_folds(rows, tie_credit=0.5):
        for batch, positives, negatives_below, negatives in _resample_ranking(ranking, weights):
            concordant_counts[batch] += (positives * negatives_below).sum(axis=0)
            pair_counts[batch] += positives.sum(axis=0) * negatives
    return divide_or_nan(concordant_counts, pair_counts)


def compute_average_precision(rows: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return the mean, over positives, of the precision at each one's score within its fold."""
    precision_sums, positive_counts = np.zeros((2, len(weights)))
    for ranking in _rank_folds(rows, tie_credit=0):
        first_tied = ranking.positive_scores.searchsorted(ranking.positive_scores)
        for batch, positives, negatives_below, negatives in _resample_ranking(ranking, weights):
            true_positives = positives[::-1].cumsum(axis=0)[::-1][first_tied]
            predicted_positives = true_positives + negatives - negatives_below
            precisions = true_positives / np.maximum(predicted_positives, 1)
            precision_sums[batch] += (positives * precisions).sum(axis=0)
            positive_counts[batch] += positives.sum(axis=0)
    return divide_or_nan(precision_sums, positive_counts)


def compute_auc_within_responses(rows: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return the AUC over same-response pairs, which ignores differences between responses."""
    ranks = np.unique(rows.scores, return_inverse=True)[1]
    first_keys = rows.responses.astype(np.int64) * len(ranks)
    keys = first_keys + ranks  # ordered by response, then by score
    negative_keys, positive_keys = np.sort(keys[~rows.is_positive]), keys[rows.is_positive]
    starts = negative_keys.searchsorted(first_keys[rows.is_positive])
    stops = negative_keys.searchsorted(first_keys[rows.is_positive] + len(ranks))
    below = negative_keys.searchsorted(positive_keys, "left") - starts
    below_or_tied = negative_keys.searchsorted(positive_keys, "right") - starts
    groups = rows.groups[rows.is_positive]
    concordant_counts = compute_weighted_sum(weights, groups, (below + below_or_tied) / 2)
    return divide_or_nan(concordant_counts, compute_weighted_sum(weights, groups, stops - starts))


def compute_bits_per_event(rows: ScoredRows, weights: np.ndarray) -> np.ndarray:
    """Return the log loss of all rows in bits, divided by the event count. Scores are logits."""
    losses = compute_weighted_sum(
        weights, rows.groups, compute_log_loss_bits(rows.scores, rows.is_positive)
    )
    return divide_or_nan(losses, compute_weighted_sum(weights, rows.groups[rows.is_positive]))


def compute_log_loss_bits(logits: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Return the elementwise log loss of `logits`, in bits."""
    return np.logaddexp(0, np.where(is_positive, -logits, logits)) / np.log(2)


def compute_reliability_table(scores: np.ndarray, labels: Labels) -> pd.DataFrame:
    """Bin the predictions from offset 2 on, given logits of shape `(row_count, offset_count)`.

    Returns a row per bin: the cell count `cells`, the mean prediction `forecast`, and the
    observed event rate `value` with its interval `low`, `high`.
    """
    Y = labels.build_label_matrix(list_offsets(scores.shape[1]))[:, 1:]
    rows, columns = np.nonzero(~np.isnan(Y))
    predictions, outcomes = expit(np.asarray(scores)[rows, columns + 1]), Y[rows, columns]
    bin_indices = np.digitize(predictions, _RELIABILITY_BIN_EDGES)
    records = []
    for bin_index in np.unique(bin_indices):
        in_bin = bin_indices == bin_index
        responses = labels.row_responses[rows[in_bin]]
        event_rate = labels.compute_mean(responses, outcomes[in_bin])
        event_rate = labels.mask_resamples_if_rare(event_rate, responses[outcomes[in_bin] == 1])
        records.append(
            [in_bin.sum(), predictions[in_bin].mean(), *compute_interval(event_rate).values()]
        )
    table = pd.DataFrame(records, columns=["cells", "forecast", "value", "low", "high"])
    return table.astype(float)
