"""Recursive probes: probe k is fitted at anchor t to the output of probe k - 1 at anchor t + 1.

They use a fold's training rows only, and only the probe at offset 1 is fitted to real labels.
"""

from collections.abc import Callable

import numpy as np
from scipy import linalg
from scipy.special import expit

from hedgelens.probing.crossfit import FitFunction, LinearModel
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.logistic import DesignMatrix, fit_logistic

# The variants of the logistic fit, in column order. "held" is the rate-capped variant.
LOGISTIC_VARIANTS = ("held", "literal", "placebo", "cross_fitted")
_GRAM_BLOCK_ROWS = 4096
_PROBABILITY_MARGIN = 1e-4


def _mask_rows_with_successor(labels: Labels, is_training: np.ndarray) -> np.ndarray:
    """Return, for each training row, whether the next row is in the same response."""
    return (labels.row_anchors + 1 < labels.lengths[labels.row_responses])[is_training]


def make_recursive_ridge_fit(labels: Labels, offset_count: int, C: float) -> FitFunction:
    """Return a function that fits two variants by ridge regression: on probabilities and on logits.

    Its models are ordered by variant, then by offset. At offset 1, both variants output logits.
    """

    def fit_recursively(X: np.ndarray, Y: np.ndarray, is_training: np.ndarray) -> LinearModel:
        weights, intercepts = fit_logistic(DesignMatrix(X), Y, C)
        models = [(weights.repeat(2, axis=0), intercepts.repeat(2))]
        outputs = (X @ weights.T + intercepts).repeat(2, axis=1)
        outputs[:, 0] = expit(outputs[:, 0])
        rows = np.flatnonzero(_mask_rows_with_successor(labels, is_training))
        feature_means = X[rows].sum(axis=0) / max(len(rows), 1)
        centred = X[rows] - feature_means
        factor = linalg.cho_factor(_compute_gram_matrix(centred) + np.eye(X.shape[1]) / C)
        for _ in range(offset_count - 1):
            targets = outputs[rows + 1]
            target_means = targets.sum(axis=0) / max(len(rows), 1)
            solution = linalg.cho_solve(factor, centred.T @ (targets - target_means))
            weights = solution.T.astype(np.float32)
            intercepts = target_means - weights @ feature_means
            models.append((weights, intercepts))
            outputs = X @ weights.T + intercepts
        return _concatenate_by_variant(models, variant_count=2)

    return fit_recursively


def make_recursive_logistic_fit(
    labels: Labels,
    offset_count: int,
    C: float,
    threshold: float,
    max_positive_rate: float,
    on_targets: Callable[[int, np.ndarray, np.ndarray], None] = lambda *arguments: None,
) -> FitFunction:
    """Return a function that fits each probe to the previous one's predictions above `threshold`.

    If Y has one column, it fits the rate-capped variant. With a placebo's labels as a second
    column, it fits all of `LOGISTIC_VARIANTS`. Its models are ordered by variant, then by offset.

    Every variant but "literal" labels at most `max_positive_rate` of the training rows positive.
    In "cross_fitted", each half of the groups is labelled by a probe fitted on the other half, so
    memorised labels do not propagate. `on_targets` is called with each offset, the rate-capped
    variant's targets for it, and the mask of training rows.
    """

    def fit_recursively(X: np.ndarray, Y: np.ndarray, is_training: np.ndarray) -> LinearModel:
        design, has_successor = DesignMatrix(X), _mask_rows_with_successor(labels, is_training)
        fits_all_variants = Y.shape[1] > 1
        in_odd_group = np.unique(labels.row_groups[is_training], return_inverse=True)[1] % 2 == 1
        targets = Y[:, [0, 0, 1, 0]] if fits_all_variants else Y
        half_masks = (in_odd_group, ~in_odd_group) if fits_all_variants else ()
        models: list[LinearModel] = []
        for offset in list_offsets(offset_count):
            on_targets(offset, targets[:, 0], is_training)
            half_targets = [np.where(mask, targets[:, -1], np.nan) for mask in half_masks]
            weights, intercepts = fit_logistic(design, np.column_stack([targets, *half_targets]), C)
            models.append((weights, intercepts))
            logits = X @ weights.T + intercepts
            if fits_all_variants:
                cross_fitted_logits = np.where(in_odd_group, logits[:, -1], logits[:, -2])
                logits = np.column_stack([logits[:, :3], cross_fitted_logits])
            cutoffs = np.zeros(logits.shape[1])
            if len(logits):
                cutoffs = np.quantile(logits, 1 - max_positive_rate, axis=0)
            if fits_all_variants:
                cutoffs[LOGISTIC_VARIANTS.index("literal")] = -np.inf
            is_positive = (expit(logits) > threshold) & (logits > cutoffs)
            targets = np.where(has_successor[:, None], np.roll(is_positive, -1, axis=0), np.nan)
        return _concatenate_by_variant(models, variant_count=targets.shape[1])

    return fit_recursively


def _compute_gram_matrix(X: np.ndarray) -> np.ndarray:
    """Return `X.T @ X` in float64, since float32 rounding can exceed the ridge penalty."""
    gram = np.zeros((X.shape[1], X.shape[1]))
    for start in range(0, len(X), _GRAM_BLOCK_ROWS):
        block = X[start : start + _GRAM_BLOCK_ROWS].astype(np.float64)
        gram += block.T @ block
    return gram


def _concatenate_by_variant(models: list[LinearModel], variant_count: int) -> LinearModel:
    """Join the first `variant_count` columns of each offset's model, ordered by variant."""
    weights, intercepts = (
        np.stack(arrays, axis=1)[:variant_count] for arrays in zip(*models, strict=True)
    )
    return weights.reshape(-1, weights.shape[-1]), intercepts.ravel()


def convert_to_logits(predictions: np.ndarray) -> np.ndarray:
    """Convert ridge `predictions`, which can lie outside 0 to 1, to logits in the same order."""
    clipped = np.clip(predictions, _PROBABILITY_MARGIN, 1 - _PROBABILITY_MARGIN)
    return np.log(clipped / (1 - clipped)) + (predictions - clipped)
