"""Probes trained on a capped number of events, since more events alone give a higher AUC."""

from collections.abc import Sequence

import numpy as np

from hedgelens.probing.crossfit import cross_fit, make_logistic_fit
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.logistic import Matrix


def sample_training_responses(labels: Labels, max_event_count: int) -> np.ndarray:
    """Return a mask, shape `(response_count,)`, of responses with at most `max_event_count` events.

    Whole responses are drawn at random until that total is reached, which preserves the base rate.
    """
    event_counts = np.bincount(labels.hedges["response"], minlength=len(labels.lengths))
    is_selected = np.full(len(event_counts), event_counts.sum() <= max_event_count)
    remaining_count = max_event_count
    for response in np.random.default_rng(labels.seed).permutation(len(event_counts)):
        if remaining_count and event_counts[response] <= remaining_count:
            is_selected[response] = True
            remaining_count -= int(event_counts[response])
    return is_selected


def cross_fit_matched(
    features: Matrix, labels: Labels, other_labels: Labels, C: Sequence[float]
) -> np.ndarray:
    """Return out-of-fold logits for every row of `labels`, shape `(row_count, len(C))`.

    The probes are trained on no more events than `other_labels` has.
    """
    is_training_response = sample_training_responses(labels, len(other_labels.hedges))
    Y = labels.build_label_matrix(list_offsets(len(C)))
    Y[~is_training_response[labels.row_responses]] = np.nan
    return cross_fit(labels.select_anchor_rows(features), Y, labels.row_folds, make_logistic_fit(C))
