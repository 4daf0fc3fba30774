"""`hedgelens.probe_responses`: a probe and a text baseline for one label per response."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from pydantic import InstanceOf, NonNegativeInt, PositiveInt
from scipy.special import expit

from hedgelens.api.probe_arguments import (
    FoldCount,
    check_group_count,
    check_prompts,
    resolve_layer,
)
from hedgelens.api.probe_curves import evaluate_features
from hedgelens.api.runs import Run
from hedgelens.arguments import validate_arguments
from hedgelens.datasets.response_labels import convert_response_labels
from hedgelens.errors import InputError
from hedgelens.probing.labels import Labels
from hedgelens.probing.metrics import explain_undefined_score
from hedgelens.probing.response_features import (
    Pooling,
    build_response_labels,
    build_response_text_features,
    locate_activation_rows,
    pool_activations,
)
from hedgelens.progress import log_message
from hedgelens.reporting.numbers import format_interval, format_number
from hedgelens.stats.bootstrap import MIN_EVENT_GROUPS
from hedgelens.stats.estimates import Curve, Estimate
from hedgelens.threads import limit_threads

# The values of C. There are far fewer responses than tokens, so they exceed those of `probe`.
RESPONSE_PROBE_GRID = (0.0001, 0.001, 0.01, 0.1, 1.0)
RESPONSE_TEXT_GRID = (0.01, 0.1, 1.0, 10.0, 100.0)


@dataclass(frozen=True)
class ResponseProbe:
    """The held-out scores of a probe of whole responses.

    Attributes:
        layer: The probed layer.
        auc: The probe's AUC.
        text_auc: The AUC of the baseline, which has the text and its lengths.
        gain: `auc` minus `text_auc`, with a paired interval.
        predictions: A row per scored response: `id`, `label`, `fold`, and the out-of-fold
            `probability` and `text_probability`.
    """

    layer: int
    auc: Estimate
    text_auc: Estimate
    gain: Estimate
    predictions: pd.DataFrame

    def __repr__(self) -> str:
        estimates = {"auc": self.auc, "text_auc": self.text_auc, "gain": self.gain}
        lines = [
            f"{name:<9}{format_number(estimate, 3)}  {estimate.why or format_interval(estimate, 3)}"
            for name, estimate in estimates.items()
        ]
        title = f"<ResponseProbe of layer {self.layer}, on {len(self.predictions)} responses>"
        return "\n".join([title, *lines])


@validate_arguments
def probe_responses(
    run: InstanceOf[Run],
    labels: Any,
    layer: int | None = None,
    *,
    pooling: Pooling = "mean",
    folds: FoldCount = 5,
    seed: NonNegativeInt = 0,
    threads: PositiveInt | None = None,
) -> ResponseProbe:
    """Predict one binary label per response from its activations, and from its text and length.

    Args:
        run: The responses and their activations.
        labels: Booleans, or 0 and 1: a list in the order of `run.prompts`, a dict or Series by
            id, or the name of a column of `run.prompts`. An unlabelled response is excluded.
        layer: The layer to probe. Optional if `run` has one layer.
        pooling: "mean" averages a response's activations, and "last" takes the one that produced
            its last token. A reasoning block's are excluded.
        folds: The number of cross-validation folds. A group is never split between folds.
        seed: Seeds the folds and the bootstrap.
        threads: The BLAS thread count. The default is `HEDGELENS_THREADS`, or the available cores.

    Returns:
        A `ResponseProbe` whose scores are all out of fold, computed as those of `probe` are.
    """
    layer = resolve_layer(run, layer, "probe_responses")
    y = convert_response_labels(run.prompts, labels)
    starts, stops = locate_activation_rows(run.responses)
    is_scored = _select_responses(y, has_activation=starts < stops)
    responses, y = run.responses[is_scored].reset_index(drop=True), y[is_scored]
    response_labels = build_response_labels(responses, y == 1, folds, seed)
    check_group_count(response_labels, "probe_responses")
    activations = pool_activations(
        run.get_response_activations(layer), starts[is_scored], stops[is_scored], pooling
    )
    with limit_threads(threads):
        text_features = build_response_text_features(responses)
        baseline = evaluate_features(text_features, response_labels, 1, RESPONSE_TEXT_GRID)
        evaluation = evaluate_features(activations, response_labels, 1, RESPONSE_PROBE_GRID)
    if check_prompts(responses):
        gain = _summarise_score(evaluation.auc - baseline.auc, y, response_labels)
    else:
        gain = Estimate(why="no gain without prompts")
    predictions = responses[["id"]].assign(
        label=y == 1,
        fold=response_labels.row_folds,
        probability=expit(evaluation.logits[:, 0].astype(float)),
        text_probability=expit(baseline.logits[:, 0].astype(float)),
    )
    auc = _summarise_score(evaluation.auc, y, response_labels)
    text_auc = _summarise_score(baseline.auc, y, response_labels)
    return ResponseProbe(layer, auc, text_auc, gain, predictions)


def _select_responses(y: np.ndarray, has_activation: np.ndarray) -> np.ndarray:
    """Return the mask of the responses to score, and log the others. Both classes must remain."""
    is_labelled = ~np.isnan(y)
    exclusions = {"label": ~is_labelled, "activation": is_labelled & ~has_activation}
    for name, is_excluded in exclusions.items():
        if is_excluded.any():
            log_message(
                f"{is_excluded.sum()} of {len(y)} responses have no {name}, and are excluded."
            )
    is_scored = is_labelled & has_activation
    positive_count, negative_count = (y[is_scored] == 1).sum(), (y[is_scored] == 0).sum()
    if not positive_count or not negative_count:
        raise InputError(
            f"probe_responses: `labels` has {positive_count} true and {negative_count} false "
            "values; expected both."
        )
    return is_scored


def _summarise_score(curve: Curve, y: np.ndarray, labels: Labels) -> Estimate:
    """Return the estimate at the only offset of `curve`, with the reason for any NaN."""
    value, low, high = map(float, curve.curve[["value", "low", "high"]].iloc[0])
    if np.isnan(value):
        return Estimate(why=explain_undefined_score(y, labels) or "no fold has both classes")
    # Unlike among tokens, the negatives can be the rare class.
    if np.isnan(low) or len(np.unique(labels.row_groups[y == 0])) < MIN_EVENT_GROUPS:
        return Estimate(value, why="too few groups for an interval")
    return Estimate(value, low, high)
