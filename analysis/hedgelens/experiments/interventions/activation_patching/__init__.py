"""Activation patching: how much of a cue's effect on a word choice earlier activations carry."""

import functools

from hedgelens.experiments.controls import tuning
from hedgelens.experiments.grounding import unsaid
from hedgelens.experiments.interventions.activation_patching import findings, report, stages
from hedgelens.experiments.interventions.activation_patching.report import SHARE_SCALE
from hedgelens.experiments.interventions.activation_patching.results import (
    find_strongest_choice,
    load_patching_effects,
    measure_written_prefixes,
)
from hedgelens.experiments.interventions.activation_patching.settings import (
    PatchingSettings,
    list_event_choices,
)
from hedgelens.experiments.interventions.activation_patching.stages import (
    build_patching_effect,
    build_patching_records,
)
from hedgelens.reporting.charts import build_offset_axis
from hedgelens.reporting.experiment import Experiment

__all__ = [
    "EXPERIMENT",
    "SHARE_SCALE",
    "PatchingSettings",
    "build_offset_axis",
    "build_patching_effect",
    "build_patching_records",
    "find_strongest_choice",
    "list_event_choices",
]

EXPERIMENT = Experiment(
    name="activation_patching",
    settings=[unsaid.GroundingSettings, PatchingSettings],
    dependencies=[tuning.EXPERIMENT, unsaid.EXPERIMENT],
    uses_target_probability=True,
    build_stages=stages.build_stages,
    estimate_work=stages.estimate_work,
    section=report.SECTION,
    exhibits=report.EXHIBITS,
    evaluate_findings=findings.evaluate_findings,
    result_members={
        "transplants": load_patching_effects,
        "measure_written_prefixes": lambda results: functools.partial(
            measure_written_prefixes, results
        ),
    },
    add_explorer_data=report.add_explorer_data,
)
