"""The stages of each condition and of its reference."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from hedgelens.cache.deferred import Setting, derive_setting
from hedgelens.cache.stages import Record, Stage
from hedgelens.config.conditions import Condition, ConditionSettings, list_referenced_conditions
from hedgelens.experiments.controls.tuning import (
    build_text_baseline,
    build_tuned_probe,
    get_tuned_layer,
)
from hedgelens.experiments.extensions.conditions.matched_events import cross_fit_matched
from hedgelens.experiments.extensions.conditions.measures import (
    SIDES,
    ConditionComparison,
    compare_sides,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import AnyCorpus
from hedgelens.pipeline.layers import select_layers
from hedgelens.pipeline.model_inputs import capture_layers, select_activations
from hedgelens.pipeline.probe_stages import ProbeSpec
from hedgelens.probing.events import EventSpec
from hedgelens.probing.offset_ranges import LAST_OFFSET, NEAR_OFFSETS


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield every condition's corpus, and then its labels and its comparison."""
    for name in get_conditions(context):
        yield build_condition_probe(context, name).dataset.corpus
    for name in get_conditions(context):
        for probe in build_condition_sides(context, name):
            yield probe.dataset.labels
        yield build_condition_comparison(context, name)


def get_conditions(context: StudyContext) -> dict[str, Condition]:
    """Return the study's conditions by name."""
    return context.config.get_settings(ConditionSettings).conditions


def get_matching_layer(context: StudyContext, corpus: AnyCorpus) -> Setting[int]:
    """Return the layer of the model of `corpus` at the relative depth of the tuned layer."""
    layer_counts = context.datasets.model.layer_count, corpus.model_handle.layer_count
    return derive_setting(scale_layer, get_tuned_layer(context), *layer_counts)


def scale_layer(layer: int, source_layer_count: int, target_layer_count: int) -> int:
    """Return the index among `target_layer_count` layers with the relative depth of `layer`."""
    return min(round(layer / source_layer_count * target_layer_count), target_layer_count - 1)


def get_condition_event_spec(context: StudyContext, name: str | None) -> EventSpec:
    """Return the events of the condition `name`, or for None those of the first corpus."""
    if name and (word_list_path := get_conditions(context)[name].words):
        return EventSpec(context.datasets.read_word_list(word_list_path))
    return context.datasets.event_spec


def build_condition_probe(context: StudyContext, name: str) -> ProbeSpec:
    """Return the tuned probes refitted on the condition `name`, up to `LAST_OFFSET`."""
    corpus = context.datasets.load_condition_corpus(name)
    layer = get_matching_layer(context, corpus)
    if name in list_referenced_conditions(context.config):
        # Other experiments read more from these models. Capturing it now saves a replay.
        main_layer = select_layers(corpus.model_handle.layer_count, None).main
        corpus = capture_layers(context, corpus, layer, main_layer)
    else:
        corpus = capture_layers(context, corpus, layer, with_scores=False)
    probe = build_tuned_probe(context).limit_offsets(LAST_OFFSET)
    dataset = replace(
        probe.dataset,
        name=corpus.name,
        corpus=corpus,
        event_spec=get_condition_event_spec(context, name),
        first_event_only=get_conditions(context)[name].kind == "uptake",
    )
    features = select_activations(corpus, layer)
    return replace(probe, name=corpus.name, dataset=dataset, features=features)


def build_condition_sides(context: StudyContext, name: str) -> tuple[ProbeSpec, ProbeSpec]:
    """Return the probes of the reference, and those of the condition `name`.

    If the condition uses only the leading prompts of the first corpus, so does its reference.
    """
    condition, probe = get_conditions(context)[name], build_condition_probe(context, name)
    if condition.against:
        return build_condition_probe(context, condition.against), probe
    reference = build_tuned_probe(context).limit_offsets(LAST_OFFSET)
    dataset, prompt_count = reference.dataset, len(probe.dataset.corpus.prompts)
    if not condition.prompts and prompt_count < len(dataset.corpus.prompts):
        dataset = replace(dataset, name=f"tuning-first-{prompt_count}", prompt_count=prompt_count)
    return replace(reference, name=dataset.name, dataset=dataset), probe


def build_matched_scores(name: str, probe: ProbeSpec, other: ProbeSpec) -> Stage[np.ndarray]:
    """Return the out-of-fold logits of `probe`, trained on no more events than `other` has."""
    return probe.dataset.add_array(
        f"{name}-fits",
        cross_fit_matched,
        features=probe.features,
        other_labels=other.dataset.labels,
        C=probe.C,
    )


def build_condition_comparison(context: StudyContext, name: str) -> Stage[ConditionComparison]:
    """Return the record that compares the condition `name` with its reference."""
    probes = build_condition_sides(context, name)
    probe_scores, text_scores, labels, responses = {}, {}, {}, {}
    for side, probe, other in zip(SIDES, probes, reversed(probes), strict=True):
        prefix, near_probe = f"condition-{name}-{side}", probe.limit_offsets(NEAR_OFFSETS[1])
        text_baseline = build_text_baseline(near_probe)
        probe_scores[side] = build_matched_scores(f"{prefix}-state", near_probe, other)
        text_scores[side] = build_matched_scores(f"{prefix}-text", text_baseline, other)
        labels[side], responses[side] = probe.dataset.labels, probe.dataset.corpus
    return context.graph.add_record(
        f"condition-{name}-compared",
        compare_sides,
        probe_scores=probe_scores,
        text_scores=text_scores,
        labels=labels,
        responses=responses,
    )
