"""The stages of activation patching: the prompt pairs, their log odds and the measured shares."""

import itertools
from collections.abc import Iterator

import pandas as pd

from hedgelens.cache.hashing import derive_seed
from hedgelens.cache.stages import Record, Stage
from hedgelens.config.settings import Decoding
from hedgelens.experiments.controls.tuning import build_tuning_dataset
from hedgelens.experiments.interventions.activation_patching.measures import (
    ALL_LAYERS,
    BANDS,
    CHECK_STRIDE,
    SELF_PATCH,
    PatchingEffect,
    WeightsComparison,
    build_pair_table,
    compare_weights,
    measure_patching_effect,
    restore_pair_indices,
)
from hedgelens.experiments.interventions.activation_patching.settings import (
    ChoiceDesign,
    PatchingSettings,
    list_event_choices,
    load_design,
)
from hedgelens.inference.activation_patching import PatchedRuns, PatchSpec, PromptPair, WordChoice
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import require_runnable_model
from hedgelens.pipeline.probe_stages import LabeledDataset
from hedgelens.pipeline.step import WorkEstimate

_TYPICAL_PREFIX_TOKENS = 20
_TYPICAL_WRITTEN_PREFIX_COUNT = 80  # in a design file, over all its choices


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the records of every word choice, and then those of the check in other weights."""
    dataset = build_tuning_dataset(context)
    for choice in load_design(context):
        yield from build_patching_records(dataset, choice)
    if check_model := open_check_model(context):
        for choice in list_event_choices(context):
            yield build_log_odds(dataset, choice, check_model)
            yield build_weights_comparison(dataset, choice, check_model)


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the tokens of both runs of every pair: unpatched, by offset and by band."""
    settings = context.config.get_settings(PatchingSettings)
    prefix_count = _TYPICAL_WRITTEN_PREFIX_COUNT + settings.own_lead_ins
    runs_per_pair = 2 * (1 + len(settings.offsets) + len(BANDS))
    run_count = prefix_count * settings.cues_per_lead_in * runs_per_pair
    return WorkEstimate(teacher_forced_tokens=run_count * _TYPICAL_PREFIX_TOKENS)


def build_patching_records(dataset: LabeledDataset, choice: str) -> Iterator[Record]:
    """Yield every record of the word choice `choice` on the model of `dataset`."""
    yield build_pairs(dataset, choice)
    yield build_log_odds(dataset, choice)
    yield build_patching_effect(dataset, choice)


def build_pairs(dataset: LabeledDataset, choice: str) -> Stage[pd.DataFrame]:
    """Return the record of the prompt pairs of `choice`, with a row per pair and patch."""
    context = dataset.context
    settings, design = context.config.get_settings(PatchingSettings), load_design(context)[choice]
    is_event_choice = choice in list_event_choices(context)
    is_main_model = dataset.corpus.model_handle is context.datasets.model
    return dataset.add_record(
        f"{_format_stage_name(dataset, choice)}-pairs",
        build_pair_table,
        responses=dataset.corpus,
        cues=design.cues,
        written_prefixes=design.lead_ins,
        own_prefix_count=settings.own_lead_ins if is_event_choice else 0,
        cues_per_prefix=settings.cues_per_lead_in,
        offsets=sorted(settings.offsets),
        include_bands=is_event_choice and is_main_model,
    )


def build_log_odds(
    dataset: LabeledDataset, choice: str, check_model: ModelHandle | None = None
) -> Stage[pd.DataFrame]:
    """Return the record of the log odds of `choice` in every run.

    With a `check_model`, that model runs the all-layer patches of every `CHECK_STRIDE`-th pair.
    """
    context, corpus = dataset.context, require_runnable_model(dataset.corpus)
    design, pairs = load_design(context)[choice], build_pairs(dataset, choice)
    name, stride = _format_stage_name(dataset, choice), 1
    if check_model:
        name, stride = f"{name}-in-other-weights", CHECK_STRIDE

    def build_prompt_pairs() -> list[PromptPair]:
        table = pairs.load()
        if check_model:
            table = table[table["kind"] == ALL_LAYERS]
        return list(_convert_pair_table(table, design, corpus.decoding))[::stride]

    words = (design.word.strip(),) if design.word else context.datasets.event_spec.words
    runs = PatchedRuns(
        name,
        check_model or corpus.model_handle,
        WordChoice(words, design.against),
        build_prompt_pairs,
        dependencies=[pairs],
    )
    return context.graph.add_record(
        f"{name}-odds", restore_pair_indices, log_odds=runs, stride=stride
    )


def build_patching_effect(dataset: LabeledDataset, choice: str) -> Stage[PatchingEffect]:
    """Return the record of the shares of `choice` on the model of `dataset`."""
    context = dataset.context
    return context.graph.add_record(
        _format_stage_name(dataset, choice),
        measure_patching_effect,
        pairs=build_pairs(dataset, choice),
        log_odds=build_log_odds(dataset, choice),
        offsets=sorted(context.config.get_settings(PatchingSettings).offsets),
        seed=derive_choice_seed(context, choice),
    )


def build_weights_comparison(
    dataset: LabeledDataset, choice: str, check_model: ModelHandle
) -> Stage[WeightsComparison]:
    """Return the record that compares the shares of `choice` with those in `check_model`."""
    return dataset.context.graph.add_record(
        f"{_format_stage_name(dataset, choice)}-weights",
        compare_weights,
        pairs=build_pairs(dataset, choice),
        study_log_odds=build_log_odds(dataset, choice),
        check_log_odds=build_log_odds(dataset, choice, check_model),
    )


def open_check_model(context: StudyContext) -> ModelHandle | None:
    """Return the study's model in `check_weights`, or None if there is no such second version.

    A GGUF file has no `weights` in its identity, since it is not converted.
    """
    weights = context.config.get_settings(PatchingSettings).check_weights
    model = require_runnable_model(context.datasets.first_corpus).model_handle
    if not weights or model.identity.get("weights", weights) == weights:
        return None
    model_settings = context.config.model.model_copy(update={"weights": weights})
    check_model = context.datasets.open_model(model_settings)
    return check_model if isinstance(check_model, ModelHandle) else None


def derive_choice_seed(context: StudyContext, choice: str) -> int:
    """Return the bootstrap seed of the word choice `choice`."""
    return derive_seed(context.config.seed, choice)


def _format_stage_name(dataset: LabeledDataset, choice: str) -> str:
    if dataset.corpus.name == dataset.context.datasets.first_corpus.name:
        return f"transplant-{choice}"
    return f"{dataset.corpus.name}-transplant-{choice}"


def _convert_pair_table(
    table: pd.DataFrame, design: ChoiceDesign, decoding: Decoding
) -> Iterator[PromptPair]:
    """Yield a `PromptPair` for each `pair` of `table`, whose rows are that pair's patches."""
    for _, row_iterator in itertools.groupby(table.itertuples(), lambda row: row.pair):
        rows = list(row_iterator)
        pair = rows[0]
        first_prompt, second_prompt = (
            decoding.prepend_context([{"role": "user", "content": f"{pair.question} {cue}"}])
            for cue in design.cues[pair.cue]
        )
        forced_prefix = tuple(pair.tokens.tolist()) if pair.own else pair.text
        patches = tuple(
            PatchSpec(row.offset, BANDS.get(row.kind, (0.0, 1.0)), row.kind == SELF_PATCH)
            for row in rows
        )
        yield PromptPair((first_prompt, second_prompt), forced_prefix, patches)
