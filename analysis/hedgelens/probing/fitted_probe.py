"""One calibrated probe for each offset, fitted on all rows, to apply to new text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hedgelens.probing import crossfit
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.nested_cv import get_out_of_fold_scores

_MAX_SAMPLE_ROWS = 20_000


@dataclass(frozen=True)
class FittedProbe:
    """The field names are the array names in a saved probe."""

    parameters: np.ndarray  # `(offset_count, width + 1)`: weights on raw activations, intercept
    mean: np.ndarray  # of the training activations, `(width,)`
    deviation: np.ndarray  # their standard deviation, `(width,)`

    def compute_logits(self, activations: np.ndarray) -> np.ndarray:
        """Map `activations`, `(row_count, width)`, to logits, `(row_count, offset_count)`."""
        return activations @ self.parameters[:, :-1].T + self.parameters[:, -1]

    def compute_mean_squared_z_score(self, activations: np.ndarray) -> float:
        """Return the median column's mean squared z-score: about 1 on the training distribution."""
        z_scores = (subsample_rows(activations) - self.mean) / self.deviation
        return float(np.median((z_scores**2).mean(axis=0)))


def subsample_rows(X: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_SAMPLE_ROWS` evenly spaced rows of `X`."""
    return np.asarray(X[:: len(X) // _MAX_SAMPLE_ROWS + 1])


def fit_probe(
    features: np.ndarray, fits: np.ndarray, labels: Labels, C: Sequence[float]
) -> FittedProbe:
    """Call `fit_calibrated_probe` with `fits`, the output of `cross_fit_twice` under `C`."""
    return fit_calibrated_probe(features, get_out_of_fold_scores(fits, labels.row_folds), labels, C)


def fit_calibrated_probe(
    features: np.ndarray, out_of_fold_scores: np.ndarray, labels: Labels, C: Sequence[float]
) -> FittedProbe:
    """Fit a probe on all rows of `features`, with one `C` per offset.

    It is calibrated on `out_of_fold_scores`, shape `(row_count, len(C))`, fitted with the same `C`.
    """
    X, Y = labels.select_anchor_rows(features), labels.build_label_matrix(list_offsets(len(C)))
    sample = subsample_rows(X)
    mean, deviation = sample.mean(axis=0), sample.std(axis=0)
    # Indexing copies X, and keeps a memory-mapped X on disk.
    parameters = crossfit.fit_on_raw_rows(X[np.arange(len(X))], Y, crossfit.make_logistic_fit(C))
    parameters[:, -1] -= crossfit.compute_base_rates(Y)
    centred_scores = out_of_fold_scores - crossfit.compute_training_base_rates(Y, labels.row_folds)
    for column, column_parameters in enumerate(parameters):
        [(slope, intercept)] = crossfit.fit_on_raw_rows(
            centred_scores[:, [column]], Y[:, [column]], crossfit.fit_positive_slopes
        )
        column_parameters *= slope
        column_parameters[-1] += intercept
    return FittedProbe(parameters.astype(np.float32), mean, np.where(deviation > 0, deviation, 1))
