"""The statistics on which a condition is compared with its reference."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.probing.labels import Labels
from hedgelens.probing.offset_ranges import (
    Comparison,
    compare_statistics_by_key,
    compute_range_aucs,
)
from hedgelens.probing.tokens import get_response_texts
from hedgelens.stats import bootstrap

SIDES = ("reference", "condition")


@dataclass(frozen=True)
class ConditionComparison:
    """A condition against its reference, with both sides' probes trained on equally many events.

    Attributes:
        prompt_count: The number of prompts of the condition.
        matched_events: The smaller of the two sides' event counts.
        changed_share: The share of responses whose text differs, or NaN if the prompts differ.
        rate: Events per thousand tokens.
        length: The mean response length in tokens.
        event_share: The share of responses with an event.
        auc: The probes' mean AUC over `NEAR_OFFSETS`.
        gain: `auc` minus that of the n-gram and bag-of-words baseline.
    """

    prompt_count: int
    matched_events: int
    changed_share: float
    rate: Comparison
    length: Comparison
    event_share: Comparison
    auc: Comparison
    gain: Comparison


def compare_sides(
    probe_scores: dict[str, np.ndarray],
    text_scores: dict[str, np.ndarray],
    labels: dict[str, Labels],
    responses: dict[str, pd.DataFrame],
) -> ConditionComparison:
    """Compare the two `SIDES`, which key every argument.

    Sides with the same prompts are resampled together, and others independently.

    Args:
        probe_scores: The probes' out-of-fold logits, shape `(row_count, offset_count)`.
        text_scores: The text baseline's, with the same shape.
        labels: The labels of those rows.
        responses: The corpora, of which `labels` may cover only the leading responses.
    """
    reference_responses, condition_responses = (
        responses[side][: len(labels[side].lengths)] for side in SIDES
    )
    event_count = min(len(labels[side].hedges) for side in SIDES)
    reference, condition = (
        _compute_statistics(probe_scores[side], text_scores[side], labels[side], event_count)
        for side in SIDES
    )
    if reference_responses["prompt"].equals(condition_responses["prompt"]):
        is_changed = np.not_equal(
            get_response_texts(reference_responses), get_response_texts(condition_responses)
        )
        changed_share = float(np.mean(is_changed))
    else:
        changed_share = np.nan
        condition = {name: _unpair_resamples(statistic) for name, statistic in condition.items()}
    comparisons = compare_statistics_by_key(reference, condition)
    return ConditionComparison(len(condition_responses), event_count, changed_share, **comparisons)


def _unpair_resamples(statistic: np.ndarray) -> np.ndarray:
    """Rotate the resamples by one, so that they are independent of the other side's."""
    return np.r_[statistic[0], np.roll(statistic[1:], 1)]


def _compute_statistics(
    probe_scores: np.ndarray, text_scores: np.ndarray, labels: Labels, event_count: int
) -> dict[str, np.ndarray]:
    event_responses, all_responses = labels.hedges["response"], np.arange(len(labels.lengths))
    rate = bootstrap.divide_or_nan(
        labels.compute_sum(event_responses), labels.compute_sum(all_responses, labels.lengths)
    )
    probe_auc = compute_range_aucs(probe_scores, labels)["near"]
    text_auc = compute_range_aucs(text_scores, labels)["near"]
    if event_count < bootstrap.MIN_EVENT_GROUPS:
        probe_auc = np.full_like(probe_auc, np.nan)
    return {
        "rate": labels.mask_resamples_if_rare(1000 * rate, event_responses),
        "length": labels.compute_mean(all_responses, labels.lengths),
        "event_share": labels.compute_mean(all_responses, np.isin(all_responses, event_responses)),
        "auc": probe_auc,
        "gain": probe_auc - text_auc,
    }
