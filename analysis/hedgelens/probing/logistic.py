"""L2 logistic regression for many label columns that share one design matrix.

All columns run L-BFGS in lockstep, so that an iteration is two matrix products rather than two
memory-bound passes per column. They share only the preconditioner, and converge independently.
"""

import copy
import warnings
from collections import deque
from typing import Any

import numpy as np

from hedgelens.probing.parallel_matmul import multiply_in_blocks, replace_blas_threads

Matrix = Any  # float32, `(row_count, width)`: a NumPy array or a SciPy sparse array

ONE_CLASS_LOGIT = 30.0  # the intercept of a column with one class, whose optimum is infinite
DEFAULT_TOLERANCE = 3e-6
_HISTORY_SIZE = 64
_MAX_EXACT_EIGEN_WIDTH = 1024
_COVARIANCE_SAMPLE_ROWS = 8000
_REWEIGHT_ITERATION = 10  # by this iteration, the rows with high curvature are known
_MAX_ITERATIONS = 2000
_MAX_LINE_SEARCH_STEPS = 40
_MAX_MATVEC_COLUMNS = 3  # up to this count, a pass per column is faster than BLAS's matrix packing


class DesignMatrix:
    """A design matrix with a covariance estimate, which approximates every column's Hessian."""

    @replace_blas_threads()
    def __init__(self, X: Matrix) -> None:
        self.X = X
        self.width = X.shape[1]
        self.mean = np.ones(X.shape[0], np.float32) @ X / max(X.shape[0], 1)
        if not isinstance(X, np.ndarray):
            self._eigenvectors = np.empty((0, self.width), np.float32)
            self._eigenvalues = np.empty(0, np.float32)
            # Most of a sparse column is zero, so its mean square approximates its variance.
            self._residual_variance = X.power(2).sum(axis=0) / max(X.shape[0], 1)
            return
        sample = X[:: max(len(X) // _COVARIANCE_SAMPLE_ROWS, 1)] - self.mean
        sample /= np.sqrt(max(len(sample), 1))
        self._decompose_covariance(sample)

    def reweight_rows(self, row_weights: np.ndarray) -> DesignMatrix:
        """Return a copy with the weighted covariance of the rows with the largest `row_weights`."""
        design = copy.copy(self)
        if isinstance(self.X, np.ndarray):
            rows = np.sort(np.argsort(-row_weights)[: _COVARIANCE_SAMPLE_ROWS * 3 // 2])
            sample = self.X[rows] - self.mean
            sample *= np.sqrt(row_weights[rows] / max(row_weights[rows].sum(), 1e-30))[:, None]
            design._decompose_covariance(sample)
        return design

    def _decompose_covariance(self, sample: np.ndarray) -> None:
        """Store the leading eigenpairs of `sample.T @ sample`, and one variance for the rest."""
        if self.width <= _MAX_EXACT_EIGEN_WIDTH:
            self._eigenvalues, eigenvectors = np.linalg.eigh(multiply_in_blocks(sample.T, sample))
        else:  # a randomised range finder, whose cost is linear in the width
            sketch_shape = (len(sample), _MAX_EXACT_EIGEN_WIDTH // 4)
            sketch = np.random.default_rng(0).standard_normal(sketch_shape, np.float32)
            for factor in (sample.T, sample, sample.T):
                sketch = multiply_in_blocks(factor, sketch)
            basis, _ = np.linalg.qr(sketch)
            projected = multiply_in_blocks(sample, basis)
            self._eigenvalues, rotation = np.linalg.eigh(projected.T @ projected)
            eigenvectors = basis @ rotation
        self._eigenvalues = np.maximum(self._eigenvalues, 0)
        self._eigenvectors = np.ascontiguousarray(eigenvectors.T)
        residual_rank = self.width - len(self._eigenvectors)
        if residual_rank:
            residual_trace = np.einsum("ij,ij", sample, sample) - self._eigenvalues.sum()
            self._residual_variance = np.float32(max(residual_trace, 0) / residual_rank)
        else:
            self._residual_variance = np.float32(np.median(self._eigenvalues))

    def compute_logits(self, parameters: np.ndarray) -> np.ndarray:
        """Return logits, shape `(column_count, row_count)`.

        Each row of `parameters` holds a column's weights, then its logit at the mean of X.
        """
        weights = parameters[:, :-1]
        logits = multiply_in_blocks(weights, self.X.T, _multiply_matrices)
        logits += parameters[:, -1:] - (weights * self.mean).sum(axis=1, keepdims=True)
        return logits

    def compute_loss_gradient(self, residuals: np.ndarray) -> np.ndarray:
        """Map `residuals`, `(column_count, row_count)`, to the log loss's parameter gradient."""
        totals = residuals.sum(axis=1, keepdims=True)
        gradient = multiply_in_blocks(residuals, self.X, _multiply_matrices)
        return np.hstack([gradient - totals * self.mean, totals])

    def precondition_gradient(
        self, gradient: np.ndarray, penalty: np.ndarray, total_curvature: np.ndarray
    ) -> np.ndarray:
        """Solve with `penalty + total_curvature * covariance`, the Hessian at uniform curvature."""
        weight_gradient = gradient[:, :-1]
        residual_scale = 1 / (penalty + total_curvature * self._residual_variance)
        solution = weight_gradient * residual_scale
        if len(self._eigenvectors):
            scales = 1 / (penalty + total_curvature * self._eigenvalues) - residual_scale
            solution += ((weight_gradient @ self._eigenvectors.T) * scales) @ self._eigenvectors
        return np.hstack([solution, gradient[:, -1:] / total_curvature])


def _multiply_matrices(rows: np.ndarray, matrix: Matrix) -> np.ndarray:
    if len(rows) <= _MAX_MATVEC_COLUMNS:
        return np.stack([row @ matrix for row in rows])
    return np.ascontiguousarray(rows @ matrix)


def compute_base_rate_logits(positive_counts: np.ndarray, row_counts: np.ndarray) -> np.ndarray:
    """Return the logit of `positive_counts / row_counts`, or ±`ONE_CLASS_LOGIT` at 0 and 1."""
    logits = np.where(positive_counts > 0, ONE_CLASS_LOGIT, -ONE_CLASS_LOGIT).astype(np.float32)
    has_both_classes = (positive_counts > 0) & (positive_counts < row_counts)
    negative_counts = (row_counts - positive_counts)[has_both_classes]
    logits[has_both_classes] = np.log(positive_counts[has_both_classes] / negative_counts)
    return logits


@replace_blas_threads()
def fit_logistic(
    design: DesignMatrix,
    Y: np.ndarray,
    C: float | np.ndarray,
    tolerance: float = DEFAULT_TOLERANCE,
    start: tuple[np.ndarray, np.ndarray] | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise |w|^2 / 2 + C * log loss for each column of `Y`.

    Args:
        design: The features.
        Y: Probabilities, shape `(row_count, column_count)`, with NaN for no label.
        C: The inverse penalty: one number, or one per column.
        tolerance: A column converges when its predicted remaining decrease is below this fraction
            of its objective.
        start: The initial weights and intercepts.

    Returns:
        The weights, shape `(column_count, width)`, and the intercepts, shape `(column_count,)`.
    """
    is_labelled = np.ascontiguousarray(~np.isnan(Y.T))
    targets = np.nan_to_num(np.array(Y.T, np.float32, order="C"), copy=False)
    positive_counts, row_counts = targets.sum(axis=1), is_labelled.sum(axis=1)
    is_fitted = (positive_counts > 0) & (positive_counts < row_counts)

    parameters = np.zeros((Y.shape[1], design.width + 1), np.float32)
    parameters[:, -1] = compute_base_rate_logits(positive_counts, row_counts)
    if start is not None:
        start_weights, start_intercepts = start
        logits_at_mean = start_intercepts + start_weights @ design.mean
        parameters[is_fitted] = np.column_stack([start_weights, logits_at_mean])[is_fitted]
    if is_fitted.any():
        penalty = (1 / np.broadcast_to(C, len(is_fitted)))[is_fitted, None].astype(np.float32)
        solver = _LbfgsSolver(
            design, parameters[is_fitted], targets[is_fitted], is_labelled[is_fitted], penalty
        )
        parameters[is_fitted] = solver.minimise_objective(tolerance)
    weights = parameters[:, :-1]
    return weights, parameters[:, -1] - (weights * design.mean).sum(axis=1)


def _dot_rows(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    return np.vecdot(left, right)[:, None]


class _LbfgsSolver:
    """L-BFGS on log loss + penalty * |w|^2 / 2. Each array has a row per unconverged column."""

    def __init__(
        self,
        design: DesignMatrix,
        parameters: np.ndarray,
        targets: np.ndarray,
        is_labelled: np.ndarray,
        penalty: np.ndarray,
    ) -> None:
        self.design, self.parameters = design, parameters
        self.targets, self.penalty = targets, penalty
        # An unlabelled row is a negative with logit -inf, so it adds nothing to any sum.
        self.logits = np.where(is_labelled, design.compute_logits(parameters), -np.inf)
        self.residuals = _compute_residuals(self.logits, targets, out=np.empty_like(targets))
        self.gradient = self._compute_gradient()
        # In the usual notation: the step s, the gradient change y, and rho = 1 / (s . y).
        self.history: deque[tuple[np.ndarray, np.ndarray, np.ndarray]] = deque(maxlen=_HISTORY_SIZE)

    def minimise_objective(self, tolerance: float) -> np.ndarray:
        """Iterate until every column converges, and return the parameters of all columns."""
        solutions = np.empty_like(self.parameters)
        columns = np.arange(len(solutions))
        for iteration in range(_MAX_ITERATIONS):
            total_error = np.array([[np.abs(row).sum()] for row in self.residuals])
            squared_error = _dot_rows(self.residuals, self.residuals)
            total_curvature = np.maximum(total_error - squared_error, total_error / 1e3)
            if iteration == _REWEIGHT_ITERATION:
                errors = np.abs(self.residuals)
                row_weights = (errors * (1 - errors) / (total_curvature + 1e-30)).sum(axis=0)
                self.design = self.design.reweight_rows(row_weights)
            direction = self._compute_direction(total_curvature)
            weights = self.parameters[:, :-1]
            objective_lower_bound = total_error + self.penalty * _dot_rows(weights, weights) / 2
            threshold = tolerance * objective_lower_bound
            if iteration == 0:
                # Under a strong penalty, even the first step can be below the tolerance. Zero
                # weights would tie every score, so they always take that step.
                threshold[~weights.any(axis=1)] = 0
            is_unconverged = (-_dot_rows(self.gradient, direction) / 2 > threshold).ravel()
            solutions[columns] = self.parameters
            if not is_unconverged.any():
                return solutions
            if not is_unconverged.all():
                columns, direction = columns[is_unconverged], direction[is_unconverged]
                self._select_columns(is_unconverged)
            self._take_step(direction)
        warnings.warn(
            f"{len(columns)} probes did not converge in {_MAX_ITERATIONS} iterations.", stacklevel=3
        )
        return solutions

    def _select_columns(self, mask: np.ndarray) -> None:
        self.parameters, self.gradient = self.parameters[mask], self.gradient[mask]
        self.targets, self.penalty = self.targets[mask], self.penalty[mask]
        self.logits, self.residuals = self.logits[mask], self.residuals[mask]
        entries = ((s[mask], y[mask], rho[mask]) for s, y, rho in self.history)
        self.history = deque(entries, maxlen=_HISTORY_SIZE)

    def _compute_direction(self, total_curvature: np.ndarray) -> np.ndarray:
        """Run the two-loop recursion, with the preconditioner as the initial inverse Hessian."""
        direction = -self.gradient
        alphas = []
        for s, y, rho in reversed(self.history):
            alphas.append(rho * _dot_rows(s, direction))
            direction -= alphas[-1] * y
        direction = self.design.precondition_gradient(direction, self.penalty, total_curvature)
        if self.history:
            s, y, rho = self.history[-1]
            preconditioned_y = self.design.precondition_gradient(y, self.penalty, total_curvature)
            curvature = rho * _dot_rows(y, preconditioned_y)
            direction /= np.where(curvature > 0, curvature, 1)
        for (s, y, rho), alpha in zip(self.history, reversed(alphas), strict=True):
            direction += (alpha - rho * _dot_rows(y, direction)) * s
        return direction

    def _take_step(self, direction: np.ndarray) -> None:
        step, previous_gradient = self._search_step_lengths(direction) * direction, self.gradient
        self.parameters = self.parameters + step
        self.gradient = self._compute_gradient()
        gradient_change = self.gradient - previous_gradient
        curvature = _dot_rows(step, gradient_change)
        rho = np.divide(1, curvature, np.zeros_like(curvature), where=curvature > 1e-30)
        self.history.append((step, gradient_change, rho))

    def _search_step_lengths(self, direction: np.ndarray) -> np.ndarray:
        """Bisect until each slope is an eighth of its initial size. Update logits and residuals."""
        logit_changes = self.design.compute_logits(direction)
        weights, weight_direction = self.parameters[:, :-1], direction[:, :-1]
        penalty_slope = self.penalty * _dot_rows(weights, weight_direction)
        penalty_curvature = self.penalty * _dot_rows(weight_direction, weight_direction)
        max_slopes = np.abs(_dot_rows(self.gradient, direction)) / 8
        lengths = np.ones_like(max_slopes)
        for column, residuals in enumerate(self.residuals):  # one column fits in the CPU cache
            low, high, length = 0.0, np.inf, 1.0
            for _ in range(_MAX_LINE_SEARCH_STEPS):
                lengths[column] = length
                trial_logits = self.logits[column] + length * logit_changes[column]
                _compute_residuals(trial_logits, self.targets[column], out=residuals)
                loss_slope = np.einsum("i,i", residuals, logit_changes[column])
                slope = loss_slope + penalty_slope[column] + length * penalty_curvature[column]
                if abs(slope) <= max_slopes[column]:
                    break
                if slope < 0:
                    low = length
                else:
                    high = length
                length = 2 * low if high == np.inf else (low + high) / 2
            self.logits[column] = trial_logits
        return lengths

    def _compute_gradient(self) -> np.ndarray:
        gradient = self.design.compute_loss_gradient(self.residuals)
        gradient[:, :-1] += self.penalty * self.parameters[:, :-1]
        return gradient


def _compute_residuals(logits: np.ndarray, targets: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Write sigmoid(logits) - targets to `out`. Clipping avoids overflow and slow denormals."""
    np.clip(logits, -40, 40, out=out)
    np.exp(np.negative(out, out=out), out=out)
    out += 1
    return np.subtract(np.divide(1, out, out=out), targets, out=out)
