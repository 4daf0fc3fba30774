"""The probes as a scikit-learn estimator."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field
from scipy.special import expit
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_auc_score
from sklearn.utils import ClassifierTags, Tags
from sklearn.utils.validation import check_array, check_is_fitted, validate_data

from hedgelens.config.settings import Settings, validate_settings
from hedgelens.errors import InputError
from hedgelens.probing.logistic import (
    DEFAULT_TOLERANCE,
    ONE_CLASS_LOGIT,
    DesignMatrix,
    fit_logistic,
)


class _StoppingCriterion(Settings):
    tol: float = Field(ge=0, lt=1)


@contextmanager
def _raise_as_input_error(parameter_name: str) -> Iterator[None]:
    """Convert scikit-learn's validation errors to an `InputError` that names the parameter."""
    try:
        yield
    except (TypeError, ValueError) as error:
        lines = str(error).splitlines()
        # The lines between can hold the whole array.
        advice = [line for line in lines[1:] if line.startswith("Reshape your data")]
        message = " ".join([lines[0], *advice])
        raise InputError(f"OffsetProbes: {parameter_name}: {message}") from None


def _validate_labels(Y: ArrayLike | None, row_count: int) -> np.ndarray:
    """Return `Y` as float32 of shape `(row_count, offset_count)`, or raise `InputError`."""
    if Y is None:
        raise InputError(
            "OffsetProbes: Y: the estimator requires y to be passed, but the target y is None."
        )
    with _raise_as_input_error("Y"):
        labels = check_array(Y, dtype=np.float32, ensure_all_finite=False, ensure_2d=False)
    if labels.ndim == 1:
        labels = labels[:, None]
    if len(labels) != row_count:
        raise InputError(f"Y has shape {labels.shape}; expected ({row_count}, offset_count).")
    is_valid = (labels == 0) | (labels == 1) | np.isnan(labels)
    if not is_valid.all():
        raise InputError(f"Y contains {labels[~is_valid][0]:g}; expected only 0, 1 and NaN.")
    return labels


class OffsetProbes(BaseEstimator):
    """One L2 logistic regression per column of Y, all fitted together.

    Args:
        C: The inverse penalty, as in scikit-learn: one number, or one per offset.
        tol: The fraction of a column's objective that may remain above its optimum, as the solver
            estimates it.
        soft: Whether `predict` returns probabilities. `cross_val_predict` needs this, since its
            `method="predict_proba"` treats the NaN in Y as a class.
    """

    def __init__(
        self, C: ArrayLike = 1.0, tol: float = DEFAULT_TOLERANCE, soft: bool = False
    ) -> None:
        self.C = C
        self.tol = tol
        self.soft = soft

    def __sklearn_tags__(self) -> Tags:
        # `estimator_type` stays None: as a classifier, its Y would be stratified and label-encoded,
        # and both reject NaN.
        tags = super().__sklearn_tags__()
        tags.target_tags.required = True
        tags.target_tags.multi_output = True
        tags.classifier_tags = ClassifierTags(multi_class=False, multi_label=True)
        return tags

    def fit(self, X: ArrayLike, Y: ArrayLike) -> Self:
        """Fit `X`, shape `(row_count, width)` and already scaled, to `Y`, and return `self`.

        `Y` has shape `(row_count, offset_count)` and holds 0, 1, or NaN for no label.
        """
        tol = validate_settings(_StoppingCriterion, {"tol": self.tol}, "OffsetProbes").tol
        with _raise_as_input_error("X"):
            features = validate_data(self, X, dtype=np.float32, order="C")
        labels = _validate_labels(Y, len(features))
        with _raise_as_input_error("C"):
            C = np.asarray(self.C, float)
        if C.shape not in ((), labels.shape[1:]) or not ((C > 0) & np.isfinite(C)).all():
            raise InputError(
                f"C is {self.C!r}; expected a positive number, or one for each of the "
                f"{labels.shape[1]} offsets."
            )
        self.coef_, self.intercept_ = fit_logistic(DesignMatrix(features), labels, C, tol)
        return self

    def decision_function(self, X: ArrayLike) -> np.ndarray:
        """Return the logits of `X`, shape `(row_count, offset_count)`."""
        check_is_fitted(self)
        with _raise_as_input_error("X"):
            features = validate_data(self, X, dtype=np.float32, reset=False)
        return features @ self.coef_.T + self.intercept_

    def predict_proba(self, X: ArrayLike) -> np.ndarray:
        """Return the probability of label 1, `(row_count, offset_count)`: a response's heatmap."""
        return expit(self.decision_function(X))

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return labels 0 and 1, or probabilities if `soft`, shape `(row_count, offset_count)`."""
        if self.soft:
            return self.predict_proba(X)
        return (self.decision_function(X) > 0).astype(int)

    def score(self, X: ArrayLike, y: ArrayLike) -> float:
        """Return the mean AUC over the columns of `y`, which has the form of `Y` in `fit`.

        A column is skipped if it has one class in `y` or had one in training. Raises `InputError`
        if no column remains.
        """
        logits = self.decision_function(X)
        labels = _validate_labels(y, len(logits))
        if labels.shape != logits.shape:
            raise InputError(f"Y has shape {labels.shape}; expected {logits.shape}.")
        was_constant = ~self.coef_.any(axis=1) & (np.abs(self.intercept_) == ONE_CLASS_LOGIT)
        is_scorable = (labels == 0).any(axis=0) & (labels == 1).any(axis=0) & ~was_constant
        if not is_scorable.any():
            raise InputError(
                "The AUC is undefined: no column of Y has both classes in training and in scoring."
            )
        aucs = []
        for column in np.flatnonzero(is_scorable):
            is_labelled = ~np.isnan(labels[:, column])
            aucs.append(roc_auc_score(labels[is_labelled, column], logits[is_labelled, column]))
        return float(np.mean(aucs))
