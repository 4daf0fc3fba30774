"""Nested cross-validation: each fold's penalty is selected on that fold's training rows only."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hedgelens.probing import crossfit
from hedgelens.probing.logistic import Matrix


@dataclass(frozen=True)
class NestedFits:
    """The result of `cross_fit_nested`."""

    scores: np.ndarray  # as from `cross_fit_twice`; slice f uses the penalties `C_by_fold[f]`
    C_by_fold: np.ndarray  # `(fold_count, column_count)`
    C: tuple[float, ...]  # each column's best over all inner folds, for a fit on every row


def cross_fit_nested(
    X: Matrix, Y: np.ndarray, folds: np.ndarray, grid: Sequence[float]
) -> NestedFits:
    """Select C from the ascending `grid` for each fold and column of `Y`, by inner log loss.

    The inner folds are the other outer folds, so one fit without folds i and j serves both.
    """
    fold_ids, column_count = np.unique(folds), Y.shape[1]
    scores = np.empty((len(fold_ids), *Y.shape), np.float32)
    losses = np.zeros((len(fold_ids), len(grid), column_count))
    C_by_fold = np.empty((len(fold_ids), column_count))
    fit_path = crossfit.make_path_fit(grid)
    path_scores: dict[tuple[int, int], np.ndarray] = {}  # by outer fold and inner fold
    for index, outer in enumerate(fold_ids):
        for inner in fold_ids[index + 1 :]:
            is_held_out = (folds == outer) | (folds == inner)
            pair_scores = crossfit.score_held_out(X, Y, is_held_out, fit_path)
            path_scores[outer, inner] = pair_scores[folds[is_held_out] == inner]
            path_scores[inner, outer] = pair_scores[folds[is_held_out] == outer]
        inner_folds = np.delete(fold_ids, index)
        for inner in inner_folds:
            losses[index] += crossfit.sum_path_losses(path_scores[outer, inner], Y[folds == inner])
        best_indices = losses[index].argmin(axis=0)
        best_columns = best_indices * column_count + np.arange(column_count)
        for inner in inner_folds:
            scores[index, folds == inner] = path_scores.pop((outer, inner))[:, best_columns]
        C_by_fold[index] = np.take(grid, best_indices)
        fit = crossfit.make_logistic_fit(C_by_fold[index].tolist())
        scores[index, folds == outer] = crossfit.score_held_out(X, Y, folds == outer, fit)
    return NestedFits(scores, C_by_fold, crossfit.select_best_penalties(losses.sum(axis=0), grid))


def get_out_of_fold_scores(fits: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Return each row's leave-one-fold-out logits from the output of `cross_fit_twice`."""
    fold_indices = np.unique(folds, return_inverse=True)[1]
    return fits[fold_indices, np.arange(len(folds))]


def score_with_final_penalties(
    X: Matrix, Y: np.ndarray, folds: np.ndarray, nested: NestedFits
) -> np.ndarray:
    """Return out-of-fold logits under `nested.C`, refitting only where a fold's C differs.

    The scale of the logits depends on C, so these calibrate the model fitted on every row.
    """
    scores = get_out_of_fold_scores(nested.scores, folds)
    for fold, fold_C in zip(np.unique(folds), nested.C_by_fold, strict=True):
        columns = np.flatnonzero(fold_C != nested.C)
        if len(columns):
            in_fold, fit = (
                folds == fold,
                crossfit.make_logistic_fit([nested.C[index] for index in columns]),
            )
            scores[np.ix_(in_fold, columns)] = crossfit.score_held_out(
                X, Y[:, columns], in_fold, fit
            )
    return scores
