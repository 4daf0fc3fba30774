"""Each fold's probes as weights on raw activations, to apply to activations outside the corpus."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hedgelens.probing.crossfit import fit_on_raw_rows, make_logistic_fit
from hedgelens.probing.fitted_probe import subsample_rows
from hedgelens.probing.labels import Labels, list_offsets


@dataclass(frozen=True)
class FoldProbes:
    """Each response is scored by the probes that were fitted without its fold."""

    parameters: np.ndarray  # `(fold_count, offset_count, width + 1)`: weights, then the intercept
    folds: np.ndarray  # the fold index of each response
    rms_distance: float  # the root mean square distance of an activation from the mean activation

    def get_weights(self, response: int) -> np.ndarray:
        """Return the weights for the response with index `response`, `(offset_count, width)`."""
        return self.parameters[self.folds[response], :, :-1]

    def compute_logits(self, X: np.ndarray, labels: Labels) -> np.ndarray:
        """Map `X`, shape `(row_count, width)`, to logits, shape `(row_count, offset_count)`."""
        response_logits = []
        for rows, fold in zip(np.split(X, labels.first_rows[1:]), self.folds, strict=False):
            parameters = self.parameters[fold]
            response_logits.append(rows @ parameters[:, :-1].T + parameters[:, -1])
        return np.vstack(response_logits)


def fit_fold_probes(features: np.ndarray, labels: Labels, C: Sequence[float]) -> FoldProbes:
    """Fit each fold's probes on the other folds' rows of `features`, with one `C` per offset."""
    X, Y = labels.select_anchor_rows(features), labels.build_label_matrix(list_offsets(len(C)))
    training_masks = (labels.row_folds != fold for fold in range(labels.fold_count))
    parameters = np.stack(
        [fit_on_raw_rows(X[mask], Y[mask], make_logistic_fit(C)) for mask in training_masks]
    )
    rms_distance = np.sqrt(subsample_rows(X).var(axis=0).sum()) if len(X) else 0.0
    folds = labels.group_order[labels.response_groups] % labels.fold_count
    return FoldProbes(parameters.astype(np.float32), folds, float(rms_distance))
