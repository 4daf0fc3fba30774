"""The first corpus's event counts, and the comparison of its layers' probes."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hedgelens.probing.labels import Labels
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Curve, Estimate, summarise_statistic

REACH_AUC = 0.6  # a probe's reach is the number of leading offsets with at least this AUC


@dataclass(frozen=True)
class CorpusStatistics:
    """How many events a corpus has.

    Attributes:
        hedges: The number of events.
        tokens: The number of response tokens.
        rate: Events per token.
        per_prompt_first: Events per prompt in the first batch.
        per_prompt_later: Events per prompt in the later batches.
    """

    hedges: int
    tokens: int
    rate: Estimate
    per_prompt_first: Estimate
    per_prompt_later: Estimate


@dataclass(frozen=True)
class LayerComparison:
    """The probed layers and a pair of them. A depth is a layer index over the layer count.

    Attributes:
        reach: The reach of each layer.
        best_mean_depth: The depth of the layer with the highest mean AUC.
        best_next_token_depth: The depth of the layer with the highest AUC at offset 1.
        best_reach: The longest reach of a single layer.
        pair_reach: The reach of probes on the pair's concatenated activations.
        pair_reach_gain: `pair_reach` minus `best_reach`.
        pair_mean_gain: The pair's mean AUC minus the highest of a single layer.
    """

    reach: dict[int, Estimate]
    best_mean_depth: Estimate
    best_next_token_depth: Estimate
    best_reach: Estimate
    pair_reach: Estimate
    pair_reach_gain: Estimate
    pair_mean_gain: Estimate


def compute_corpus_statistics(labels: Labels, batch_ends: Sequence[int]) -> CorpusStatistics:
    """Count the events of `labels`. `batch_ends` holds the cumulative sizes of the batches."""
    event_responses, responses = labels.hedges["response"], np.arange(len(labels.lengths))
    event_counts = np.bincount(event_responses, minlength=len(responses))
    rate = bootstrap.divide_or_nan(
        labels.compute_sum(event_responses), labels.compute_sum(responses, labels.lengths)
    )
    per_prompt_first, per_prompt_later = (
        summarise_statistic(labels.compute_mean(batch, event_counts[batch]))
        for batch in np.split(responses, batch_ends[:1])
    )
    return CorpusStatistics(
        hedges=len(event_responses),
        tokens=labels.lengths.sum(),
        rate=summarise_statistic(labels.mask_resamples_if_rare(rate, event_responses)),
        per_prompt_first=per_prompt_first,
        per_prompt_later=per_prompt_later,
    )


def compare_layers(
    layer_aucs: dict[int, Curve], pair_auc: Curve, layer_count: int
) -> LayerComparison:
    """Compare the AUC curves of single layers, by layer index, and of a pair of layers.

    The best layer is chosen again in each resample, so that its advantage is not overstated.
    """
    curves = layer_aucs.values()
    reaches = np.stack([curve.count_offsets_at_least(REACH_AUC) for curve in curves])
    mean_aucs = np.stack([curve.compute_mean_resamples(1) for curve in curves])
    next_token_aucs = np.stack([curve.compute_mean_resamples(1, 1) for curve in curves])
    best_reach, pair_reach = reaches.max(axis=0), pair_auc.count_offsets_at_least(REACH_AUC)

    def estimate_best_depth(aucs: np.ndarray) -> Estimate:
        depths = np.take(list(layer_aucs), aucs.argmax(axis=0)) / layer_count
        return summarise_statistic(np.where(np.isnan(aucs[0]), np.nan, depths))

    return LayerComparison(
        reach=dict(zip(layer_aucs, map(summarise_statistic, reaches), strict=True)),
        best_mean_depth=estimate_best_depth(mean_aucs),
        best_next_token_depth=estimate_best_depth(next_token_aucs),
        best_reach=summarise_statistic(best_reach),
        pair_reach=summarise_statistic(pair_reach),
        pair_reach_gain=summarise_statistic(pair_reach - best_reach),
        pair_mean_gain=summarise_statistic(
            pair_auc.compute_mean_resamples(1) - mean_aucs.max(axis=0)
        ),
    )
