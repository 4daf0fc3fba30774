"""The stages that read the model's target probability along the responses that it wrote."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hedgelens.cache.stages import Record, Stage
from hedgelens.experiments.controls.information_gain import build_predictor_scores
from hedgelens.experiments.controls.tuning import build_confirmation_probe, build_half_probes
from hedgelens.experiments.grounding.unsaid.prediction import (
    UnsaidAuc,
    compare_soft_label_probes,
    extract_target_probability,
    measure_unsaid_auc,
)
from hedgelens.experiments.grounding.unsaid.settings import (
    GroundingSettings,
    build_grounding_detector,
    get_grounding_threshold,
)
from hedgelens.experiments.grounding.unsaid.targets import (
    FIRST_CORPUS,
    DiagonalTargets,
    measure_targets,
)
from hedgelens.experiments.replication.recursive_probes import (
    build_chain_predictions,
    build_rate_capped_chain,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import select_token_scores
from hedgelens.pipeline.probe_stages import OutOfFoldPredictions, ProbeSpec, build_untuned_probe
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.probing.offset_ranges import LAST_OFFSET, NEAR_OFFSETS, Comparison


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the AUCs for unsaid events, and the target probability at cancellations."""
    for probe in (build_confirmation_probe(context), *build_half_probes(context)):
        yield build_unsaid_auc(probe)
    yield build_soft_label_comparison(context)
    for prediction_pair in _build_prediction_pairs(context).values():
        for predictions in prediction_pair:
            yield predictions.heatmap
            yield build_grounding_diagonals(predictions)
    yield build_targets(context)
    yield build_target_probability(context)


def build_unsaid_auc(probe: ProbeSpec, *, with_observer: bool = True) -> Stage[UnsaidAuc]:
    """Return the record of the AUC for unsaid events of `probe` and its baselines.

    `with_observer` includes the cross-model probe, if the study has one.
    """
    context = probe.dataset.context
    return probe.dataset.add_record(
        f"{probe.name}-unsaid",
        measure_unsaid_auc,
        predictor_scores=build_predictor_scores(probe, with_observer=with_observer),
        token_scores=select_token_scores(context, probe.dataset.corpus),
        within=context.config.diagonals.hit_within,
    )


def build_soft_label_comparison(context: StudyContext) -> Stage[dict[str, Comparison]]:
    """Return the record of the confirmation probes retrained on the target probability."""
    probe = build_confirmation_probe(context)
    return probe.dataset.add_record(
        "trained-on-mass",
        compare_soft_label_probes,
        features=probe.features,
        hard_label_scores=probe.scores,
        token_scores=select_token_scores(context, probe.dataset.corpus),
        C=probe.limit_offsets(NEAR_OFFSETS[1]).C,
        within=context.config.diagonals.hit_within,
    )


def build_target_probability(context: StudyContext) -> Stage[np.ndarray]:
    """Return the record of the first corpus's target probability, so that pages need no model."""
    token_scores = select_token_scores(context, context.datasets.first_corpus)
    return context.graph.add_record(
        "corpus-mass", extract_target_probability, token_scores=token_scores
    )


def build_grounding_diagonals(predictions: OutOfFoldPredictions) -> Stage[DiagonalSummary]:
    """Return the record of the diagonals of `predictions` at the grounding threshold."""
    threshold = get_grounding_threshold(predictions.dataset.context.config)
    return predictions.detect_diagonals("grounded", threshold=threshold)


def build_targets(context: StudyContext) -> Stage[DiagonalTargets]:
    """Return the record of the target probability at cancellations, in both corpora."""
    direct_diagonals, recursive_diagonals, labels, token_scores = {}, {}, {}, {}
    for name, (direct, recursive) in _build_prediction_pairs(context).items():
        direct_diagonals[name] = build_grounding_diagonals(direct)
        recursive_diagonals[name] = build_grounding_diagonals(recursive)
        labels[name] = direct.dataset.labels
        token_scores[name] = select_token_scores(context, direct.dataset.corpus)
    return context.graph.add_record(
        "diagonal-targets",
        measure_targets,
        direct_diagonals=direct_diagonals,
        recursive_diagonals=recursive_diagonals,
        labels=labels,
        token_scores=token_scores,
        detector=build_grounding_detector(context.config),
        near_offset=context.config.get_settings(GroundingSettings).pairs_within,
    )


def _build_prediction_pairs(
    context: StudyContext,
) -> dict[str, tuple[OutOfFoldPredictions, OutOfFoldPredictions]]:
    """Return the untuned and the rate-capped recursive probes on the first corpus and each half."""
    untuned_probe = build_untuned_probe(context)
    pairs = {FIRST_CORPUS: (untuned_probe.predictions, build_chain_predictions(context))}
    for half in build_half_probes(context):
        probe = replace(
            untuned_probe.limit_offsets(LAST_OFFSET),
            name=f"{half.name}-reported",
            dataset=half.dataset,
            features=half.dataset.corpus.get_activations(context.datasets.layers.main),
        )
        pairs[half.name] = probe.predictions, build_rate_capped_chain(probe)
    return pairs
