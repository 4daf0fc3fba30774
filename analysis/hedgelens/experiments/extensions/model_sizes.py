"""The untuned probes' AUC, unsaid events and activation patching, on models of other sizes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Annotated, ClassVar

import pandas as pd
lazy import altair as alt

from hedgelens.cache.stages import Record
from hedgelens.config.sections import (
    Capability,
    ConditionReference,
    ExperimentSettings,
    Identifier,
    Requires,
)
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.extensions import PART, conditions
from hedgelens.experiments.grounding.unsaid import build_unsaid_auc
from hedgelens.experiments.interventions import activation_patching
from hedgelens.experiments.replication.original import (
    CHANCE,
    ORIGINAL_LABEL,
    load_reported_auc_curve,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.layers import select_layers
from hedgelens.pipeline.probe_stages import ProbeSpec, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.offset_ranges import LAST_OFFSET
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, figure, stack_tables
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_list
lazy from hedgelens.reporting.results import Results

_AUC_PANEL = "Generated: AUC"
_UNSAID_PANEL = "Unsaid: gain over text baseline"
_PATCHING_PANEL = "Patching: share of effect"
_CURVE_COLUMNS = ["offset", "value", "low", "high"]
_MODEL_COLOURS = (charts.INDIGO, charts.GREEN, charts.ORANGE, charts.GREY)  # from the largest


class ModelSizeSettings(ExperimentSettings):
    """The conditions with other models of the same family, smallest first."""

    section: ClassVar[str] = "extensions"
    required_sections: ClassVar[tuple[str, ...]] = ("controls",)

    sizes: Annotated[
        tuple[Identifier, ...],
        ConditionReference(),
        Requires(Capability.ROLLOUTS, ()),
        Requires(Capability.TARGET_PROBABILITY, ()),
    ] = ()


@dataclass(frozen=True)
class ModelProbes:
    """Both kinds of probe, on one model's responses to the first corpus's prompts.

    Attributes:
        tuned: With the relative depth and the penalties that were tuned on the study's model.
        untuned: With the original's settings.
    """

    tuned: ProbeSpec
    untuned: ProbeSpec

    @property
    def model_name(self) -> str:
        """The model's name, without its publisher."""
        return self.tuned.dataset.corpus.model_handle.name.rpartition("/")[2]


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield each model's AUC for generated and for unsaid events, and any patching effects."""
    for probes in build_model_probes(context):
        yield probes.untuned.dataset.labels
        yield probes.untuned.predictions.auc
        yield build_unsaid_auc(probes.tuned, with_observer=False)
        if _has_patching(context):
            for choice in activation_patching.list_event_choices(context):
                yield from activation_patching.build_patching_records(probes.tuned.dataset, choice)


def build_model_probes(context: StudyContext) -> list[ModelProbes]:
    """Return the probes of each model in `extensions.sizes`, and then of the study's model."""
    untuned_probe, model_probes = build_untuned_probe(context), []
    for condition_name in context.config.get_settings(ModelSizeSettings).sizes:
        tuned_probe = conditions.build_condition_probe(context, condition_name)
        corpus, name = tuned_probe.dataset.corpus, f"{tuned_probe.name}-reported"
        main_layer = select_layers(corpus.model_handle.layer_count, None).main
        probe = replace(
            untuned_probe.limit_offsets(LAST_OFFSET),
            name=name,
            dataset=replace(untuned_probe.dataset, name=name, corpus=corpus),
            features=corpus.get_activations(main_layer),
        )
        model_probes.append(ModelProbes(tuned_probe, probe))
    return [*model_probes, ModelProbes(tuning.build_tuned_probe(context), untuned_probe)]


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    *other_models, _ = build_model_probes(results.context)
    description = (
        f"{results.model} is compared with "
        f"{format_list(probes.model_name for probes in other_models)}, each on its own responses "
        "to the first corpus's prompts. The measures are the untuned probe's AUC for generated "
        f"{results.target.plural}, and the AUC that the tuned probe adds to an n-gram and "
        "bag-of-words baseline for unsaid ones, which were probable but were not generated."
    )
    if _has_patching(results.context):
        description += " Activation patching is repeated on each model too."
    return description


def _describe_figure(results: Results) -> str:
    caption = "The other models use the relative depth and the penalties of the study's model."
    if _has_patching(results.context):
        caption += (
            " Activation patching is for the cue with the largest effect on the study's model, "
            "after the forced prefixes written for the test, and is shown where that cue has a "
            "clear effect."
        )
    return caption


@figure(
    "by-size",
    "Models of different sizes, each on its own responses to the first corpus's prompts.",
    _describe_figure,
)
def plot_by_size(results: Results) -> Figure:
    curves = _load_curves(results)
    colours = dict(zip(reversed(curves[_AUC_PANEL]), _MODEL_COLOURS, strict=False))
    if results.target.is_hedge:
        points = pd.DataFrame(load_reported_auc_curve(results).items(), columns=["offset", "value"])
        curves[_AUC_PANEL][ORIGINAL_LABEL] = points[points["offset"] <= LAST_OFFSET]
    tables = {panel: stack_tables(by_model) for panel, by_model in curves.items() if by_model}

    auc_panel = charts.plot_curves(tables[_AUC_PANEL], colours, _AUC_PANEL, "", rule=CHANCE)
    if results.target.is_hedge:
        auc_panel += charts.plot_reference_points(curves[_AUC_PANEL][ORIGINAL_LABEL])
    unsaid_panel = charts.plot_curves(tables[_UNSAID_PANEL], colours, _UNSAID_PANEL, "", rule=0)
    panels = [auc_panel, unsaid_panel]
    if _PATCHING_PANEL in tables:
        patching_panel = charts.plot_curves(
            tables[_PATCHING_PANEL],
            colours,
            _PATCHING_PANEL,
            "",
            rule=0,
            x=activation_patching.build_offset_axis("From k tokens before"),
            scale=activation_patching.SHARE_SCALE,
        )
        panels.append(patching_panel)
    chart = alt.hconcat(*(panel.properties(width=175, height=165) for panel in panels))
    return Figure(stack_tables(tables, "measure").rename(columns={"series": "model"}), chart)


def _load_curves(results: Results) -> dict[str, dict[str, pd.DataFrame]]:
    """Return the curves by panel and model. A patching curve needs a clear effect of the cue."""
    auc_curves, unsaid_curves, patching_curves = {}, {}, {}
    for probes in build_model_probes(results.context):
        name = probes.model_name.removesuffix("-Instruct")
        auc = results.read(probes.untuned.predictions.auc)
        auc_curves[name] = auc.curve[:LAST_OFFSET][_CURVE_COLUMNS]
        unsaid_auc = results.read(build_unsaid_auc(probes.tuned, with_observer=False))
        unsaid_curves[name] = unsaid_auc.gain_over("text").curve[_CURVE_COLUMNS]
        if _has_patching(results.context):
            choice = activation_patching.find_strongest_choice(results)
            record = activation_patching.build_patching_effect(probes.tuned.dataset, choice)
            shares = results.read(record).written
            if shares.effect.is_above(0):
                patching_curves[name] = shares.curve[_CURVE_COLUMNS]
    return {_AUC_PANEL: auc_curves, _UNSAID_PANEL: unsaid_curves, _PATCHING_PANEL: patching_curves}


def _has_patching(context: StudyContext) -> bool:
    return activation_patching.EXPERIMENT.is_enabled(context)


EXPERIMENT = Experiment(
    name="model_sizes",
    settings=[ModelSizeSettings],
    # The unsaid and patching experiments are not listed: this one also runs without [grounding].
    dependencies=[tuning.EXPERIMENT, conditions.EXPERIMENT],
    condition=lambda context: bool(context.config.get_settings(ModelSizeSettings).sizes),
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=2),
    section=ReportSection(part=PART, title="Model sizes", describe=describe_experiment),
    exhibits=[plot_by_size],
)
