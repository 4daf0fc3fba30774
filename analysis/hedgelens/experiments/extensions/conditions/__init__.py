"""Conditions: the tuned probes under another persona, model, domain or word list."""

from hedgelens.config.conditions import ConditionSettings
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.extensions import PART
from hedgelens.experiments.extensions.conditions import report
from hedgelens.experiments.extensions.conditions.measures import SIDES
from hedgelens.experiments.extensions.conditions.stages import (
    build_condition_probe,
    build_condition_sides,
    build_matched_scores,
    build_stages,
    get_conditions,
    get_matching_layer,
)
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.reporting.experiment import Experiment, ReportSection

__all__ = [
    "EXPERIMENT",
    "SIDES",
    "build_condition_probe",
    "build_condition_sides",
    "build_matched_scores",
    "get_conditions",
    "get_matching_layer",
]

EXPERIMENT = Experiment(
    name="conditions",
    settings=[ConditionSettings],
    dependencies=[tuning.EXPERIMENT],
    condition=lambda context: bool(get_conditions(context)),
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=2),
    section=ReportSection(
        part=PART, title="Each condition and its reference", describe=report.describe_experiment
    ),
    exhibits=[report.tabulate_behaviour, report.plot_auc_by_condition],
)
