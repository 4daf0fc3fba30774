"""The tuned probes. Their layer and penalties are chosen on the first corpus alone."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from hedgelens.cache.deferred import Setting, derive_setting
from hedgelens.cache.stages import Input, Record, Stage
from hedgelens.config.conditions import ConditionSettings
from hedgelens.config.sections import (
    FALSE_AS_NONE,
    Capability,
    ConditionReference,
    ExperimentSettings,
    PenaltyGrid,
    Requires,
)
from hedgelens.config.study_schema import PROBE_GRID, TEXT_GRID, PromptFile
from hedgelens.errors import InputError
from hedgelens.experiments.controls import PART
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import AnyCorpus, require_runnable_model
from hedgelens.pipeline.layers import select_layers
from hedgelens.pipeline.model_inputs import (
    capture_layers,
    force_responses_in_model,
    select_activations,
)
from hedgelens.pipeline.probe_stages import LabeledDataset, ProbeSpec, build_first_dataset
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.crossfit import compute_held_out_losses, select_best_penalties
from hedgelens.probing.fitted_probe import FittedProbe, fit_probe
from hedgelens.probing.fold_probes import FoldProbes, fit_fold_probes
from hedgelens.probing.offset_ranges import LAST_OFFSET
from hedgelens.probing.text_features import BASELINES
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
lazy from hedgelens.reporting.probe_views import ProbeView
lazy from hedgelens.reporting.results import Results

# The predictors that have hyperparameters, by the key that records store.
TUNED_PREDICTOR_LABELS = {
    "state": "Activations",
    "position": "Position",
    "ngrams": "Last three tokens",
    "text": "Text baseline",
    "observer": "Cross-model probe",
}


class TuningSettings(ExperimentSettings, PromptFile):
    """The confirmation corpus, and the grids from which the penalties are chosen."""

    section: ClassVar[str] = "controls"

    prompts: str
    observer: Annotated[
        str | None, FALSE_AS_NONE, ConditionReference(), Requires(Capability.GENERATION)
    ] = None
    cut_at_repeat: PositiveInt = 12
    probe_C: PenaltyGrid = PROBE_GRID
    text_C: PenaltyGrid = TEXT_GRID


@dataclass(frozen=True)
class Hyperparameters:
    """The best layer, and its best penalty at each offset.

    Attributes:
        layer: The chosen layer, or 0 for a text baseline.
        C: The chosen penalty of each offset.
        at_edge: The number of offsets whose penalty is the smallest or the largest of the grid.
    """

    layer: int
    C: tuple[float, ...]
    at_edge: int


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the hyperparameters of the probe and of every baseline, and the tuned probe."""
    yield build_tuning_dataset(context).labels
    yield tune_probe(context)
    for baseline in BASELINES:
        yield tune_text_baseline(context, baseline)
    probe = build_tuned_probe(context)
    yield build_final_probe(context)
    yield probe.predictions.auc
    yield build_text_baseline(probe).predictions.auc
    if context.config.get_settings(TuningSettings).observer:
        yield tune_cross_model_probe(context)


def build_tuning_dataset(context: StudyContext) -> LabeledDataset:
    """Return the first corpus, with each response cut where it starts to repeat itself."""
    cut_at_repeat = context.config.get_settings(TuningSettings).cut_at_repeat
    return replace(build_first_dataset(context), name="tuning", cut_at_repeat=cut_at_repeat)


def load_confirmation_corpus(context: StudyContext) -> AnyCorpus:
    """Return the responses to `controls.prompts`, which share no prompt with the first corpus."""

    def build_corpus() -> AnyCorpus:
        datasets = context.datasets
        corpus = datasets.load_corpus("confirmation", context.config.get_settings(TuningSettings))
        is_shared = _list_prompt_keys(corpus).isin(_list_prompt_keys(datasets.first_corpus))
        if is_shared.any():
            prompt = corpus.prompts["prompt"][is_shared].iloc[0]
            raise InputError(f"{context.path}: both corpora hold the prompt {prompt!r}.")
        return capture_layers(context, corpus, get_tuned_layer(context), datasets.layers.main)

    return context.graph.share_input("confirmation", build_corpus)


def get_observer_model(context: StudyContext) -> ModelHandle:
    """Return the model of the condition that `controls.observer` names."""
    condition_name = str(context.config.get_settings(TuningSettings).observer)
    return require_runnable_model(
        context.datasets.load_condition_corpus(condition_name)
    ).model_handle


def tune_probe(context: StudyContext) -> Stage[Hyperparameters]:
    """Return the record of the probe's layer and penalties."""
    datasets = context.datasets
    features = {
        layer: datasets.first_corpus.get_activations(layer) for layer in datasets.layers.probed
    }
    grid = context.config.get_settings(TuningSettings).probe_C
    return _add_tuning_stages(context, "probe", features, grid)


def tune_text_baseline(context: StudyContext, baseline: str) -> Stage[Hyperparameters]:
    """Return the record of the penalties of `baseline`, a key of `BASELINES`."""
    features = {0: build_tuning_dataset(context).build_text_features(baseline)}
    grid = context.config.get_settings(TuningSettings).text_C
    return _add_tuning_stages(context, baseline, features, grid)


def tune_cross_model_probe(context: StudyContext) -> Stage[Hyperparameters]:
    """Return the record of the layer and penalties of a probe on the observer model."""
    model = get_observer_model(context)
    layers = select_layers(model.layer_count, None).probed
    sequences = force_responses_in_model(context, model, context.datasets.first_corpus, layers)
    features = {layer: sequences.get_activations(layer) for layer in layers}
    grid = context.config.get_settings(TuningSettings).probe_C
    return _add_tuning_stages(context, "observer", features, grid)


def get_tuned_layer(context: StudyContext) -> Setting[int]:
    """Return the layer that tuning chooses."""
    return derive_setting(_get_layer, tune_probe(context))


def build_tuned_probe(context: StudyContext) -> ProbeSpec:
    """Return the tuned and calibrated probes on the corpus that they were tuned on."""
    return ProbeSpec(
        name="tuned",
        dataset=build_tuning_dataset(context),
        features=select_activations(context.datasets.first_corpus, get_tuned_layer(context)),
        penalties=derive_setting(_get_penalties, tune_probe(context)),
        offset_count=context.config.probes.offsets,
        calibrate=True,
        censor=True,
    )


def build_confirmation_probe(context: StudyContext) -> ProbeSpec:
    """Return the tuned probes refitted on the confirmation corpus: the headline results."""
    probe, corpus = build_tuned_probe(context), load_confirmation_corpus(context)
    return replace(
        probe,
        name="controlled",
        dataset=replace(probe.dataset, name="confirmation", corpus=corpus),
        features=select_activations(corpus, get_tuned_layer(context)),
    )


def build_half_probes(context: StudyContext) -> list[ProbeSpec]:
    """Return probes fitted within each half of the confirmation corpus, up to `LAST_OFFSET`."""
    probe = build_confirmation_probe(context).limit_offsets(LAST_OFFSET)
    datasets = [replace(probe.dataset, name=f"half-{half + 1}", half=half) for half in (0, 1)]
    return [replace(probe, name=dataset.name, dataset=dataset) for dataset in datasets]


def build_text_baseline(probe: ProbeSpec, baseline: str = "text") -> ProbeSpec:
    """Return `baseline` on the rows and offsets of `probe`. Only "text" is ever calibrated."""
    hyperparameters = tune_text_baseline(probe.dataset.context, baseline)
    return replace(
        probe,
        name=f"{probe.name}-{baseline}",
        features=probe.dataset.build_text_features(baseline),
        penalties=derive_setting(_get_penalties, hyperparameters),
        calibrate=probe.calibrate and baseline == "text",
    )


def build_cross_model_probe(probe: ProbeSpec) -> ProbeSpec:
    """Return probes on the observer model as it reads the responses of `probe`."""
    context = probe.dataset.context
    hyperparameters = tune_cross_model_probe(context)
    sequences = force_responses_in_model(context, get_observer_model(context), probe.dataset.corpus)
    return replace(
        probe,
        name=f"{probe.name}-observer",
        features=select_activations(sequences, derive_setting(_get_layer, hyperparameters)),
        penalties=derive_setting(_get_penalties, hyperparameters),
    )


def build_fold_probes(context: StudyContext, max_offset: int = LAST_OFFSET) -> Stage[FoldProbes]:
    """Return the record of each fold's tuned probes, up to `LAST_OFFSET` or to `max_offset`."""
    name = "tuned-probes" if max_offset <= LAST_OFFSET else f"tuned-probes-to-{max_offset}"
    probe = build_tuned_probe(context).limit_offsets(max(max_offset, LAST_OFFSET))
    return probe.dataset.add_record(name, fit_fold_probes, features=probe.features, C=probe.C)


def build_final_probe(context: StudyContext) -> Stage[FittedProbe]:
    """Return the record of the tuned probe fitted on all rows, as `hedgelens.probe` saves it."""
    probe = build_tuned_probe(context)
    return probe.dataset.add_record(
        "tuned-probe", fit_probe, features=probe.features, fits=probe.fits, C=probe.C
    )


def choose_hyperparameters(losses: dict[int, np.ndarray], grid: Sequence[float]) -> Hyperparameters:
    """Return the layer with the lowest loss from offset 2, and its best penalty at each offset.

    Args:
        losses: By layer, the held-out loss with shape `(len(grid), offset_count)`.
        grid: The penalties, in ascending order.
    """
    layer = min(losses, key=lambda layer: losses[layer].min(axis=0)[1:].sum())
    penalties = select_best_penalties(losses[layer], grid)
    edge_count = sum(penalty in (grid[0], grid[-1]) for penalty in penalties)
    return Hyperparameters(layer, penalties, edge_count)


def _add_tuning_stages(
    context: StudyContext, name: str, features: Mapping[int, Input], grid: Sequence[float]
) -> Stage[Hyperparameters]:
    dataset, grid = build_tuning_dataset(context), sorted(grid)
    losses = {
        layer: dataset.add_array(
            f"{name}-{layer}-losses",
            compute_held_out_losses,
            features=layer_features,
            grid=grid,
            offset_count=context.config.probes.offsets,
        )
        for layer, layer_features in features.items()
    }
    return context.graph.add_record(
        f"{name}-choices", choose_hyperparameters, losses=losses, grid=grid
    )


def _list_prompt_keys(corpus: AnyCorpus) -> pd.Series:
    keys = corpus.messages if isinstance(corpus, Corpus) else corpus.prompts["id"]
    return pd.Series(map(str, keys))


def _get_layer(hyperparameters: Hyperparameters) -> int:
    return hyperparameters.layer


def _get_penalties(hyperparameters: Hyperparameters) -> tuple[float, ...]:
    return hyperparameters.C


def get_observer_name(results: Results) -> str | None:
    """Return the observer model's name without its publisher, or None if the study has none."""
    if not results.study.get_settings(TuningSettings).observer:
        return None
    return get_observer_model(results.context).name.rpartition("/")[2]


def list_probe_views(results: Results) -> Iterator[ProbeView]:
    """Yield the tuned probe, which the pages show by default."""
    predictions = build_tuned_probe(results.context).predictions
    yield ProbeView("calibrated", "Tuned", charts.TUNED_COLOUR, predictions, rank=0)


@table(
    "choices",
    "The hyperparameters that were chosen on the first corpus.",
    "A penalty at the edge of its grid might have been improved on by a wider one.",
)
def tabulate_hyperparameters(results: Results) -> TableRows:
    context = results.context
    stages = {"state": tune_probe(context)}
    for baseline in BASELINES:
        stages[baseline] = tune_text_baseline(context, baseline)
    if results.study.get_settings(TuningSettings).observer:
        stages["observer"] = tune_cross_model_probe(context)
    for predictor, stage in stages.items():
        hyperparameters = results.read(stage)
        yield {
            "Predictor": TUNED_PREDICTOR_LABELS[predictor],
            "Layer": "" if predictor in BASELINES else hyperparameters.layer,
            "C at k = 2": f"{hyperparameters.C[1]:g}",
            "C at the last k": f"{hyperparameters.C[-1]:g}",
            "Offsets at an edge": hyperparameters.at_edge,
        }


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    cut_at_repeat = results.study.get_settings(TuningSettings).cut_at_repeat
    text = (
        "The tuned probe has its layer, and its penalty C at each offset, chosen by held-out log "
        "loss on the first corpus, and its scores are calibrated. Each baseline's penalties are "
        "chosen in the same way. For these probes a response ends where it starts to repeat a "
        f"sequence of {cut_at_repeat} tokens."
    )
    if observer_name := get_observer_name(results):
        text += (
            f" The cross-model probe is a probe on the activations of {observer_name} as it "
            "reads the same text."
        )
    return text


EXPERIMENT = Experiment(
    name="tuning",
    settings=[TuningSettings, ConditionSettings],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=6),
    section=ReportSection(part=PART, title="Tuning", describe=describe_experiment),
    exhibits=[tabulate_hyperparameters],
    result_members={"observer_name": get_observer_name},
    list_probe_views=list_probe_views,
)
