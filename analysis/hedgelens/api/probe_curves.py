"""The held-out AUC by offset of a probe and of its text baseline, and their table."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.config.study_schema import PROBE_GRID, TEXT_GRID
from hedgelens.probing.crossfit import stack_predictions
from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.logistic import Matrix
from hedgelens.probing.metrics import compute_auc_curve, explain_undefined_score
from hedgelens.probing.nested_cv import NestedFits, cross_fit_nested
from hedgelens.probing.text_features import BASELINES, build_text_features
from hedgelens.stats.estimates import Curve

_ESTIMATE_COLUMNS = ["value", "low", "high"]
_TEXT_COLUMNS = ["text_auc", "text_low", "text_high"]
_GAIN_COLUMNS = ["gain", "gain_low", "gain_high"]


@dataclass(frozen=True)
class Evaluation:
    """The out-of-fold predictions from one set of features."""

    nested: NestedFits
    logits: np.ndarray  # calibrated, `(row_count, offset_count)`
    auc: Curve


def evaluate_features(
    features: Matrix, labels: Labels, offset_count: int, grid: Sequence[float]
) -> Evaluation:
    """Score `features`, which has a row per anchor, by nested cross-validation over `grid`."""
    Y = labels.build_label_matrix(list_offsets(offset_count))
    nested = cross_fit_nested(features, Y, labels.row_folds, grid)
    logits = stack_predictions([nested.scores], Y, labels.row_folds)
    return Evaluation(nested, logits, compute_auc_curve(logits, labels, nested.scores))


def evaluate_activations(activations: np.ndarray, labels: Labels, offset_count: int) -> Evaluation:
    """Score `activations`, shape `(row_count, width)`, with the paper's penalties for probes."""
    return evaluate_features(activations, labels, offset_count, PROBE_GRID)


def evaluate_text_baseline(
    responses: pd.DataFrame, labels: Labels, event_spec: EventSpec, offset_count: int
) -> Curve:
    """Return the AUC of the n-gram and bag-of-words baseline at each offset."""
    features = build_text_features(responses, labels, BASELINES["text"], event_spec)
    return evaluate_features(features, labels, offset_count, TEXT_GRID).auc


def build_curve_table(
    auc: Curve, text_auc: Curve | None, labels: Labels, *, has_prompts: bool = True
) -> pd.DataFrame:
    """Return a row per offset. `gain` is `auc` minus `text_auc`, with a paired interval.

    Without prompts the baseline lacks text that the model read, so `gain` is NaN. The column
    `why` gives the reason for each NaN in a row, and is empty if there is none.
    """
    table = auc.curve.rename(columns={"value": "auc", "positives": "events"})
    table[_TEXT_COLUMNS + _GAIN_COLUMNS] = np.nan
    gain_reason = ""
    if text_auc is None:
        gain_reason = "no text baseline"
    else:
        table[_TEXT_COLUMNS] = text_auc.curve[_ESTIMATE_COLUMNS].to_numpy()
        if has_prompts:
            table[_GAIN_COLUMNS] = (auc - text_auc).curve[_ESTIMATE_COLUMNS].to_numpy()
        else:
            gain_reason = "no gain without prompts"
    Y = labels.build_label_matrix(list_offsets(len(table)))
    reasons = []
    for y, value, low in zip(Y.T, table["auc"], table["low"], strict=True):
        if np.isnan(value):
            reasons.append(explain_undefined_score(y, labels) or "no fold has both classes")
        elif np.isnan(low):
            reasons.append("; ".join(filter(None, ["too few groups for an interval", gain_reason])))
        else:
            reasons.append(gain_reason)
    return table.assign(why=reasons)
