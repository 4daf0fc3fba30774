"""Out-of-fold scores. A fit function receives its training rows and no other labels."""

import itertools
import warnings
from collections.abc import Callable, Sequence

import numpy as np
lazy from sklearn.exceptions import ConvergenceWarning
lazy from sklearn.linear_model import LogisticRegression

from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.logistic import DesignMatrix, Matrix, compute_base_rate_logits, fit_logistic
from hedgelens.probing.metrics import compute_log_loss_bits

# Weights, shape `(column_count, width)`, and intercepts, shape `(column_count,)`.
LinearModel = tuple[np.ndarray, np.ndarray]
# Called with `X[is_training]`, `Y[is_training]` and the row mask `is_training`.
FitFunction = Callable[[Matrix, np.ndarray, np.ndarray], LinearModel]

# In logits per standard deviation of an input: large enough for float32 to keep the input's
# order, and small enough to leave the log loss as it is.
_MIN_SLOPE = 0.01


def cross_fit(X: Matrix, Y: np.ndarray, folds: np.ndarray, fit: FitFunction) -> np.ndarray:
    """Score each row of `X` with the model that `fit` gives without the row's fold.

    `Y` has shape `(row_count, column_count)` and `folds` has shape `(row_count,)`. Returns logits
    with a row for each row of `X` and a column for each model that `fit` returns.
    """
    if not len(folds):
        return score_held_out(X, Y, folds == 0, fit)
    fold_scores = [score_held_out(X, Y, folds == fold, fit) for fold in np.unique(folds)]
    return np.concatenate(fold_scores)[np.argsort(np.argsort(folds, kind="stable"))]


def cross_fit_twice(X: Matrix, Y: np.ndarray, folds: np.ndarray, fit: FitFunction) -> np.ndarray:
    """Return leave-two-folds-out logits, shape `(fold_count, row_count, column_count)`.

    In slice f, each row is scored without fold f and without its own fold. A second model can
    therefore be fitted on slice f's other folds and tested on fold f without leakage.
    """
    fold_ids = np.unique(folds)
    scores = np.empty((len(fold_ids), *Y.shape), np.float32)
    for (i, first), (j, second) in itertools.combinations_with_replacement(enumerate(fold_ids), 2):
        is_held_out = (folds == first) | (folds == second)
        pair_scores = score_held_out(X, Y, is_held_out, fit)
        scores[i, folds == second] = pair_scores[folds[is_held_out] == second]
        scores[j, folds == first] = pair_scores[folds[is_held_out] == first]
    return scores


def stack_predictions(inputs: Sequence[np.ndarray], Y: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Combine `cross_fit_twice` outputs into out-of-fold logits with the shape of `Y`.

    Each column has a logistic model with positive slopes. With one input this is Platt
    calibration, which keeps the order of the scores within each fold.
    """
    stacked = np.empty(Y.shape, np.float32)
    for index, fold in enumerate(np.unique(folds)):
        in_fold = folds == fold
        base_rates = compute_training_base_rates(Y, folds, excluded_fold=fold)
        for column in range(Y.shape[1]):
            X = np.stack([scores[index, :, column] for scores in inputs], axis=1)
            X -= base_rates[:, [column]]
            logits = score_held_out(X, Y[:, [column]], in_fold, fit_positive_slopes)
            stacked[in_fold, column] = logits[:, 0]
    return stacked


def compute_base_rates(Y: np.ndarray) -> np.ndarray:
    """Return the logit of each column's mean label, shape `(column_count,)`."""
    return compute_base_rate_logits(np.nansum(Y, axis=0), (~np.isnan(Y)).sum(axis=0))


def compute_training_base_rates(
    Y: np.ndarray, folds: np.ndarray, excluded_fold: int | None = None
) -> np.ndarray:
    """Return the base-rate logit of each row's training set, with the shape of `Y`.

    The training set omits the row's own fold and `excluded_fold`. A fold with many events has a
    training set with few, so scores pooled across folds correlate negatively with the labels
    until this term is subtracted.
    """
    fold_ids, fold_indices = np.unique(folds, return_inverse=True)
    membership = (fold_ids[:, None] == folds).astype(np.float32)
    is_training = (fold_ids[:, None] != fold_ids) & (fold_ids != excluded_fold)
    positive_counts = is_training @ (membership @ np.nan_to_num(Y))
    row_counts = is_training @ (membership @ ~np.isnan(Y))
    return compute_base_rate_logits(positive_counts, row_counts)[fold_indices]


def fit_positive_slopes(X: np.ndarray, Y: np.ndarray, is_training: np.ndarray) -> LinearModel:
    """Fit the single column of `Y` on standardised scores `X`, with slopes of `_MIN_SLOPE` or more.

    An unconstrained slope can be zero or negative by chance, which erases or reverses a weak
    signal. Inputs that reach the bound are fixed there, and the others are fitted again.
    """
    slopes = np.full((1, X.shape[1]), _MIN_SLOPE, np.float32)
    free_inputs = np.arange(X.shape[1])
    while len(free_inputs):
        weights, intercepts = fit_logistic(DesignMatrix(X[:, free_inputs]), Y, 1.0)
        if weights.min() >= _MIN_SLOPE:
            slopes[:, free_inputs] = weights
            return slopes, intercepts
        free_inputs = np.delete(free_inputs, weights.argmin())
    return slopes, compute_base_rates(Y)


def compute_held_out_losses(
    features: Matrix, labels: Labels, grid: Sequence[float], offset_count: int
) -> np.ndarray:
    """Return the out-of-fold log loss for each C of an ascending `grid`.

    The result has shape `(len(grid), offset_count)`.
    """
    Y = labels.build_label_matrix(list_offsets(offset_count))
    scores = cross_fit(
        labels.select_anchor_rows(features), Y, labels.row_folds, make_path_fit(grid)
    )
    return sum_path_losses(scores, Y)


def sum_path_losses(path_scores: np.ndarray, Y: np.ndarray) -> np.ndarray:
    """Sum the log loss of logits from `make_path_fit`, giving `(grid_size, column_count)`."""
    losses = [
        np.where(np.isnan(Y), 0, compute_log_loss_bits(logits, Y == 1)).sum(axis=0, dtype=float)
        for logits in np.hsplit(path_scores, path_scores.shape[1] // Y.shape[1])
    ]
    return np.stack(losses)


def select_best_penalties(losses: np.ndarray, grid: Sequence[float]) -> tuple[float, ...]:
    """Return each column's C with the least loss. `losses` is `(len(grid), column_count)`."""
    return tuple(grid[index] for index in losses.argmin(axis=0))


def fit_on_raw_rows(X: np.ndarray, Y: np.ndarray, fit: FitFunction) -> np.ndarray:
    """Standardise `X` in place, call `fit`, and return the model in the original units of `X`.

    The result has shape `(column_count, width + 1)`: the weights, then the intercept.
    """
    mean, deviation = _standardise_in_place(X)
    weights, intercepts = fit(X, Y, np.ones(len(X), bool))
    weights = weights / deviation
    return np.column_stack([weights, intercepts - weights @ mean])


def make_logistic_fit(C: float | Sequence[float]) -> FitFunction:
    """Return a function that fits L2 logistic regressions, with one `C` or one per column."""
    return lambda X, Y, is_training: fit_logistic(DesignMatrix(X), Y, np.asarray(C))


def make_path_fit(grid: Sequence[float]) -> FitFunction:
    """Return a function that fits all columns for each C of an ascending `grid`, with warm starts.

    Its models are ordered by C, then by column.
    """

    def fit_path(X: Matrix, Y: np.ndarray, is_training: np.ndarray) -> LinearModel:
        design = DesignMatrix(X)
        path: list[LinearModel] = []
        for C in grid:
            path.append(fit_logistic(design, Y, C, start=path[-1] if path else None))
        weights, intercepts = zip(*path, strict=True)
        return np.vstack(weights), np.hstack(intercepts)

    return fit_path


def make_early_stopping_fit(C: Sequence[float]) -> FitFunction:
    """Return a function that fits with scikit-learn's default tolerance and iteration limit."""

    def fit_columns(X: Matrix, Y: np.ndarray, is_training: np.ndarray) -> LinearModel:
        weights = np.zeros((Y.shape[1], X.shape[1]), np.float32)
        intercepts = compute_base_rates(Y)
        for column, y in enumerate(Y.T):
            if (y == 0).any() and (y == 1).any():
                is_labelled = ~np.isnan(y)
                # Sample weights of C equal a penalty of 1 / C, in every scikit-learn version.
                sample_weights = np.full(is_labelled.sum(), C[column])
                with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                    model = LogisticRegression().fit(X[is_labelled], y[is_labelled], sample_weights)
                weights[column], intercepts[column] = model.coef_[0], model.intercept_[0]
        return weights, intercepts

    return fit_columns


def score_held_out(
    X: Matrix, Y: np.ndarray, is_held_out: np.ndarray, fit: FitFunction
) -> np.ndarray:
    """Fit on the rows outside the mask `is_held_out`, and return the logits of the rows in it.

    A dense `X` is standardised on the training rows. A sparse `X` is not scaled.
    """
    is_training = ~is_held_out
    X_train, X_test = X[is_training], X[is_held_out]
    if isinstance(X, np.ndarray):
        mean, deviation = _standardise_in_place(X_train)
        X_test -= mean
        X_test /= deviation
    weights, intercepts = fit(X_train, Y[is_training], is_training)
    return (X_test @ weights.T + intercepts).astype(np.float32)


def _standardise_in_place(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply StandardScaler without its float64 copies. Return the mean and standard deviation."""
    row_count = max(len(X), 1)
    mean = (X.sum(axis=0, dtype=np.float64) / row_count).astype(np.float32)
    X -= mean
    deviation = np.sqrt(np.einsum("ij,ij->j", X, X) / row_count)
    deviation[deviation == 0] = 1
    X /= deviation
    return mean, deviation
