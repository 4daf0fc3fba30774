"""The part of a cross-validated AUC's variance that a bootstrap of fixed scores omits.

Fold j trains the model that scores fold i, and the reverse, so the folds' errors are correlated.
With no signal this doubles the variance. Let d(i, j) be the change in fold i's AUC when fold j is
added to its training set. Apart from the mean gain from more training data, the covariance of
folds i and j is E[d(i, j) d(j, i)], and the leave-two-folds-out fits give every d(i, j).
"""

import numpy as np

from hedgelens.stats.bootstrap import RESAMPLE_COUNT


def sample_fold_covariance(
    fits: np.ndarray, Y: np.ndarray, folds: np.ndarray, seed: int
) -> np.ndarray:
    """Return zero-mean noise for the AUC's resamples, shape `(RESAMPLE_COUNT, column_count)`.

    `fits` is the output of `cross_fit_twice` for the labels `Y` and the fold indices `folds`.
    The noise is linear in d(i, j) with coefficients fixed by `seed`, so differences between
    models and means over columns stay paired.
    """
    fold_rows = [np.flatnonzero(folds == fold) for fold in np.unique(folds)]
    first, second = np.triu_indices(len(fold_rows), k=1)
    if len(first) < 2:
        return np.zeros((RESAMPLE_COUNT, Y.shape[1]))
    interactions = np.zeros((len(first), Y.shape[1]))
    for column, y in enumerate(Y.T):
        pair_counts = np.array([(y[rows] == 1).sum() * (y[rows] == 0).sum() for rows in fold_rows])
        if not pair_counts.any():
            continue
        # Entry (i, j): fold i's concordant pairs under the model fitted without folds i and j.
        concordant_counts = np.array(
            [_count_concordant_pairs(fits[:, rows, column], y[rows]) for rows in fold_rows]
        )
        changes = (concordant_counts.diagonal()[:, None] - concordant_counts) / pair_counts.sum()
        symmetric_changes = changes[first, second] + changes[second, first]
        fractions = pair_counts[first] + pair_counts[second]
        mean_gains = symmetric_changes.sum() * fractions / fractions.sum()
        interactions[:, column] = symmetric_changes - mean_gains
    # Each unordered pair adds 2 * (interaction / 2) ** 2. Centring costs one degree of freedom.
    scale = np.sqrt(len(first) / (len(first) - 1) / 2)
    coefficients = np.random.default_rng([seed, 1]).standard_normal((RESAMPLE_COUNT, len(first)))
    return scale * coefficients @ interactions


def _count_concordant_pairs(scores_by_model: np.ndarray, y: np.ndarray) -> list[float]:
    """Count each model's correctly ordered (positive, negative) pairs. A tie counts one half."""
    counts = []
    for scores in scores_by_model:
        negative_scores, positive_scores = np.sort(scores[y == 0]), scores[y == 1]
        below = negative_scores.searchsorted(positive_scores, "left").sum()
        below_or_tied = negative_scores.searchsorted(positive_scores, "right").sum()
        counts.append((below + below_or_tied) / 2)
    return counts
