"""The probes' probability of an event as a function of the distance to that event."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from hedgelens.probing.labels import Labels
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic

MAX_SLOPE_OFFSET = 10


@dataclass(frozen=True)
class Approach:
    """The mean probability of the heatmap cells whose target is an event.

    Attributes:
        curve: `offset`, `value`, `low` and `high`, and the other cells' mean in `elsewhere`.
        slope: The rise in probability per token, from `MAX_SLOPE_OFFSET` down to offset 2.
        last_step: The rise in probability from offset 2 to offset 1.
    """

    curve: pd.DataFrame
    slope: Estimate
    last_step: Estimate


def measure_approach(logits: np.ndarray, labels: Labels) -> Approach:
    """Summarise the cells of `logits`, shape `(row_count, offset_count)`, that target an event.

    The slope is fitted by least squares to each event that has an anchor at all of its offsets.
    """
    offsets = np.arange(1, logits.shape[1] + 1)
    responses = labels.hedges["response"].to_numpy()
    anchors = labels.hedges["position"].to_numpy()[:, None] - offsets
    has_anchor = anchors >= 0
    probabilities = expit(np.asarray(logits))
    rows = labels.first_rows[responses, None] + anchors.clip(min=0)
    event_probabilities = probabilities[rows, offsets - 1]
    means = [
        labels.compute_mean(responses[is_valid], column[is_valid])
        for column, is_valid in zip(event_probabilities.T, has_anchor.T, strict=True)
    ]
    is_non_event = labels.build_label_matrix(offsets.tolist()) == 0
    non_event_means = bootstrap.divide_or_nan(
        (probabilities * is_non_event).sum(axis=0), is_non_event.sum(axis=0)
    )
    curve = pd.DataFrame(
        {
            "offset": offsets,
            **bootstrap.compute_interval(np.column_stack(means)),
            "elsewhere": non_event_means,
        }
    )

    slope_offsets = offsets[1:MAX_SLOPE_OFFSET]
    centred_offsets = slope_offsets.mean() - slope_offsets
    slope_weights = centred_offsets / (centred_offsets**2).sum()
    is_complete = has_anchor[:, slope_offsets[-1] - 1]
    complete_probabilities = event_probabilities[is_complete]
    slopes = complete_probabilities[:, slope_offsets - 1] @ slope_weights
    last_steps = complete_probabilities[:, 0] - complete_probabilities[:, 1]
    return Approach(
        curve=curve,
        slope=summarise_statistic(labels.compute_mean(responses[is_complete], slopes)),
        last_step=summarise_statistic(labels.compute_mean(responses[is_complete], last_steps)),
    )
