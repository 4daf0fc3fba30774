"""The settings and stages of the rollout heatmap."""

from collections.abc import Iterator, Set
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import Field, PositiveInt

from hedgelens.cache.stages import Input, Record, Stage
from hedgelens.config.sections import ExperimentSettings, Probability, SampleCount
from hedgelens.experiments.controls.tuning import build_text_baseline
from hedgelens.experiments.grounding.rollout_heatmap.measures import (
    RolloutComparison,
    compare_with_rollouts,
    compute_heatmap_cells,
)
from hedgelens.experiments.grounding.rollout_heatmap.positions import (
    HEATMAP_KINDS,
    SampledPositions,
    choose_positions,
)
from hedgelens.experiments.grounding.unsaid.settings import (
    GroundingSettings,
    build_grounding_detector,
)
from hedgelens.experiments.grounding.unsaid.stages import build_grounding_diagonals
from hedgelens.experiments.replication.recursive_probes import (
    RecursiveProbeSettings,
    build_chain_predictions,
)
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import add_rollouts, select_token_scores
from hedgelens.pipeline.probe_stages import build_first_dataset, build_untuned_probe
from hedgelens.pipeline.step import TYPICAL_ROLLOUT_TOKENS, WorkEstimate, estimate_prefix_tokens

ROLLOUT_TEMPERATURE = 1.0  # the rollouts sample the model's own distribution


class RolloutHeatmapSettings(ExperimentSettings):
    """The numbers of sampled positions, anchors per position and rollouts per anchor."""

    section: ClassVar[str] = "grounding"

    sites: Annotated[PositiveInt, SampleCount()] = 30
    anchors: int = Field(8, ge=2)
    rollouts: int = Field(32, ge=2)
    max_firing_rate: Probability = 0.1


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the sampled positions, their rollouts, the heatmap and its comparison with probes."""
    yield build_sampled_positions(context)
    yield build_heatmap_rollouts(context)
    yield build_heatmap_cells(context)
    yield build_rollout_comparison(context)


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the rollout tokens, if every kind has enough positions to sample from."""
    settings = context.config.get_settings(RolloutHeatmapSettings)
    requested_pairs = max(context.config.get_settings(GroundingSettings).pairs, settings.sites)
    pair_count = min(requested_pairs, len(context.datasets.first_corpus.prompts))
    heatmap_count = len(HEATMAP_KINDS) * settings.sites
    position_count = heatmap_count + 2 * pair_count
    # About half of the samples from a further anchor stop at the stored token.
    anchor_count = position_count + heatmap_count * (settings.anchors - 1) // 2
    prefix_tokens = position_count * estimate_prefix_tokens(context)
    sampled_tokens = anchor_count * settings.rollouts * TYPICAL_ROLLOUT_TOKENS
    return WorkEstimate(rollout_tokens=prefix_tokens + sampled_tokens)


def build_sampled_positions(context: StudyContext) -> Stage[SampledPositions]:
    """Return the record of the first corpus's positions from which rollouts start."""
    config = context.config
    settings = config.get_settings(RolloutHeatmapSettings)
    grounding_settings = config.get_settings(GroundingSettings)
    return build_first_dataset(context).add_record(
        "grounding-sites",
        choose_positions,
        direct_diagonals=build_grounding_diagonals(build_untuned_probe(context).predictions),
        recursive_diagonals=build_grounding_diagonals(build_chain_predictions(context)),
        predictor_scores=_build_predictor_scores(context),
        responses=context.datasets.first_corpus,
        detector=build_grounding_detector(config),
        firing_threshold=config.get_settings(RecursiveProbeSettings).chain_threshold,
        max_firing_rate=settings.max_firing_rate,
        position_count=settings.sites,
        pair_count=grounding_settings.pairs,
        max_pair_offset=grounding_settings.pairs_within,
    )


def build_heatmap_rollouts(context: StudyContext) -> Rollouts:
    """Return the record of the rollouts from every sampled position."""
    positions = build_sampled_positions(context)
    settings = context.config.get_settings(RolloutHeatmapSettings)
    detector = context.config.diagonals

    def build_specs() -> Iterator[RolloutSpec]:
        for position in positions.load().sites.itertuples():
            anchors = {position.anchor}
            if position.mapped:
                diagonal_start = position.anchor - detector.min_length + 1
                start = max(min(diagonal_start, position.target - settings.anchors), 0)
                anchors.update(range(start, min(start + settings.anchors, position.target)))
            yield from build_position_specs(
                position, anchors, detector.hit_within, settings.rollouts, sample_set=0
            )

    return add_rollouts(context, "truth-forks", build_specs, [positions])


def build_position_specs(
    position: Any, anchors: Set[int], within: int, sample_count: int, sample_set: int
) -> Iterator[RolloutSpec]:
    """Yield a spec for each of `anchors`, with the tags that `read_continuations` needs.

    Args:
        position: A row from `itertuples`, with a `response` and a `target`.
        anchors: Where the rollouts start.
        within: They end this many tokens after the target.
        sample_count: The number of rollouts per anchor.
        sample_set: Another value gives independent samples.
    """
    last_position = position.target + within
    for anchor in sorted(anchors):
        has_successor = anchor + 1 in anchors
        yield RolloutSpec(
            position.response,
            anchor,
            max_tokens=last_position - anchor,
            temperature=ROLLOUT_TEMPERATURE,
            sample_count=sample_count,
            sample_set=sample_set,
            stops_at_stored_token=has_successor,
            tags={"site": position.Index, "last": last_position, "joins": has_successor},
        )


def add_heatmap_cells(context: StudyContext, name: str, rollouts: Rollouts) -> Stage[pd.DataFrame]:
    """Return the record `name` of the heatmap of `rollouts` from `build_position_specs`."""
    return context.graph.add_record(
        name,
        compute_heatmap_cells,
        rollouts=rollouts,
        token_scores=select_token_scores(context, rollouts),
        responses=context.datasets.first_corpus,
        words=context.datasets.event_spec.words,
        within=context.config.diagonals.hit_within,
    )


def build_heatmap_cells(context: StudyContext) -> Stage[pd.DataFrame]:
    """Return the record of the heatmap at the sampled positions."""
    return add_heatmap_cells(context, "truth-cells", build_heatmap_rollouts(context))


def build_rollout_comparison(context: StudyContext) -> Stage[RolloutComparison]:
    """Return the record that compares the heatmap with the predictors."""
    return build_first_dataset(context).add_record(
        "truth",
        compare_with_rollouts,
        cells=build_heatmap_cells(context),
        positions=build_sampled_positions(context),
        predictor_scores=_build_predictor_scores(context),
    )


def _build_predictor_scores(context: StudyContext) -> dict[str, Input[np.ndarray]]:
    probe = build_untuned_probe(context)
    return {
        "direct": probe.scores,
        "recursive": build_chain_predictions(context).scores,
        "ngrams": build_text_baseline(probe, "ngrams").scores,
    }
