"""How well predictors that were trained on written events predict unsaid ones."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.experiments.controls.information_gain import WITH_ACTIVATIONS
from hedgelens.probing import crossfit, metrics
from hedgelens.probing.categories import compute_distance_to_nearest
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.offset_ranges import (
    LAST_OFFSET,
    NEAR_OFFSETS,
    Comparison,
    compare_statistics,
)
from hedgelens.stats.estimates import Curve

UNSAID_ABOVE = 0.2  # the target probability above which an unwritten event is unsaid


@dataclass(frozen=True)
class UnsaidAuc:
    """The AUC for unsaid events of predictors that were trained only on written ones.

    Attributes:
        count: The number of unsaid events.
        auc: The AUC by offset, for each predictor.
    """

    count: int
    auc: dict[str, Curve]

    def gain_over(self, baseline: str) -> Curve:
        """Return the AUC that the activations add to the predictor `baseline`."""
        return self.auc[WITH_ACTIVATIONS[baseline]] - self.auc[baseline]


def extract_target_probability(token_scores: pd.DataFrame) -> np.ndarray:
    """Return the target probability of each row of `token_scores`, as float32."""
    return token_scores["mass"].to_numpy(np.float32)


def build_unsaid_labels(
    target_probability: np.ndarray, labels: Labels, within: int, offset_count: int
) -> np.ndarray:
    """Return whether each anchor row has an unsaid event at each offset.

    Args:
        target_probability: The next-token probability of an event, shape `(row_count,)`.
        labels: The rows and their written events.
        within: A position at most this many tokens from a written event is NaN.
        offset_count: The number of offsets, from 1.

    Returns:
        1, 0 or NaN, shape `(row_count, offset_count)`.
    """
    distances = compute_distance_to_nearest(
        labels.row_responses, labels.row_anchors + 1, labels.hedges
    )
    is_unsaid = np.where(distances > within, target_probability > UNSAID_ABOVE, np.nan)
    return labels.shift_by_offsets(is_unsaid, list_offsets(offset_count))


def list_unsaid_events(target_probability: np.ndarray, labels: Labels, within: int) -> pd.DataFrame:
    """Return the `response` and `position` of each unsaid event, the most probable first."""
    rows = np.flatnonzero(build_unsaid_labels(target_probability, labels, within, 1) == 1)
    rows = rows[np.argsort(-target_probability[rows], stable=True)]
    return pd.DataFrame(
        {"response": labels.row_responses[rows], "position": labels.row_anchors[rows] + 1}
    )


def measure_unsaid_auc(
    predictor_scores: dict[str, np.ndarray], token_scores: pd.DataFrame, labels: Labels, within: int
) -> UnsaidAuc:
    """Return each predictor's AUC for unsaid events, up to `LAST_OFFSET`.

    Args:
        predictor_scores: Out-of-fold logits by predictor, shape `(row_count, offset_count)`.
        token_scores: A row per stored token, with the target probability in `mass`.
        labels: The rows and their written events.
        within: Positions at most this many tokens from a written event are excluded.
    """
    offset_count = min(predictor_scores["state"].shape[1], LAST_OFFSET)
    target_probability = labels.select_anchor_rows(token_scores["mass"].to_numpy())
    unsaid_labels = build_unsaid_labels(target_probability, labels, within, offset_count)
    auc = {
        name: _compute_auc_curve(scores, labels, unsaid_labels)
        for name, scores in predictor_scores.items()
    }
    return UnsaidAuc((unsaid_labels[:, 0] == 1).sum(), auc)


def compare_soft_label_probes(
    features: np.ndarray,
    hard_label_scores: np.ndarray,
    token_scores: pd.DataFrame,
    labels: Labels,
    C: Sequence[float],
    within: int,
) -> dict[str, Comparison]:
    """Compare probes trained on the target probability with probes trained on written events.

    Args:
        features: A row per stored token.
        hard_label_scores: Out-of-fold logits of the probes trained on written events.
        token_scores: A row per stored token, with the target probability in `mass`.
        labels: The rows and their written events.
        C: The penalty of each offset from 1.
        within: Positions at most this many tokens from a written event are not unsaid.

    Returns:
        The mean AUC over `NEAR_OFFSETS` for "written" and for "unsaid" events.
    """
    target_probability = labels.select_anchor_rows(token_scores["mass"].to_numpy())
    offsets = list_offsets(len(C))
    soft_label_scores = crossfit.cross_fit(
        labels.select_anchor_rows(features),
        labels.shift_by_offsets(target_probability, offsets),
        labels.row_folds,
        crossfit.make_logistic_fit(C),
    )
    label_matrices = {
        "written": labels.build_label_matrix(offsets),
        "unsaid": build_unsaid_labels(target_probability, labels, within, len(C)),
    }
    comparisons = {}
    for name, label_matrix in label_matrices.items():
        hard_label_auc, soft_label_auc = (
            _compute_auc_curve(scores, labels, label_matrix).compute_mean_resamples(*NEAR_OFFSETS)
            for scores in (hard_label_scores, soft_label_scores)
        )
        comparisons[name] = compare_statistics(hard_label_auc, soft_label_auc)
    return comparisons


def _compute_auc_curve(scores: np.ndarray, labels: Labels, label_matrix: np.ndarray) -> Curve:
    scores = scores[:, : label_matrix.shape[1]]
    return Curve.from_statistic(
        metrics.evaluate_metric_by_column(metrics.compute_auc, scores, labels, label_matrix)
    )
