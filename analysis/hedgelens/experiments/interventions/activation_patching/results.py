"""The loaded results of activation patching on the study's own model."""

from dataclasses import replace

from hedgelens.experiments.controls.tuning import build_tuning_dataset
from hedgelens.experiments.interventions.activation_patching import stages
from hedgelens.experiments.interventions.activation_patching.measures import (
    PatchingEffect,
    measure_patching_effect,
)
from hedgelens.experiments.interventions.activation_patching.settings import (
    list_event_choices,
    load_design,
)
lazy from hedgelens.reporting.results import Results


def load_patching_effects(results: Results) -> dict[str, PatchingEffect]:
    """Return the effect of each word choice by name, pooled over all forced prefixes."""
    dataset = build_tuning_dataset(results.context)
    return {
        choice: results.read(stages.build_patching_effect(dataset, choice))
        for choice in load_design(results.context)
    }


def measure_written_prefixes(results: Results, choice: str) -> PatchingEffect:
    """Return the effect of `choice`, with each pooled share restricted to the design's prefixes.

    A pooled share would include the model's own prefixes, on which the cue may have no effect.
    """
    dataset = build_tuning_dataset(results.context)
    pooled = results.read(stages.build_patching_effect(dataset, choice))
    pairs = results.read(stages.build_pairs(dataset, choice))
    restricted = measure_patching_effect(
        pairs[~pairs["own"]],
        results.read(stages.build_log_odds(dataset, choice)),
        pooled.overall.curve["offset"].tolist(),
        stages.derive_choice_seed(results.context, choice),
    )
    return replace(
        pooled,
        pairs=restricted.pairs,
        overall=pooled.written,
        halves=restricted.halves,
        toward=restricted.toward,
        away=restricted.away,
        bands=restricted.bands,
    )


def find_strongest_choice(results: Results) -> str:
    """Return the choice of the study's event words whose cue has the largest effect."""
    effects = load_patching_effects(results)
    event_choices = list_event_choices(results.context)
    return max(event_choices, key=lambda choice: effects[choice].overall.effect.value)
