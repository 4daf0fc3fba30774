"""Events that the model nearly wrote: whether probes predict them, and diagonals point at them."""

import functools

from hedgelens.experiments.controls import halves, information_gain, tuning
from hedgelens.experiments.grounding import PART
from hedgelens.experiments.grounding.unsaid import findings, loaders, report
from hedgelens.experiments.grounding.unsaid.prediction import UNSAID_ABOVE
from hedgelens.experiments.grounding.unsaid.settings import (
    GroundingSettings,
    get_grounding_threshold,
)
from hedgelens.experiments.grounding.unsaid.stages import build_stages, build_unsaid_auc
from hedgelens.experiments.replication import probes, recursive_probes
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.reporting.experiment import Experiment, ReportSection

__all__ = [
    "EXPERIMENT",
    "UNSAID_ABOVE",
    "GroundingSettings",
    "build_unsaid_auc",
    "get_grounding_threshold",
]

EXPERIMENT = Experiment(
    name="unsaid",
    settings=[GroundingSettings],
    dependencies=[
        probes.EXPERIMENT,
        recursive_probes.EXPERIMENT,
        tuning.EXPERIMENT,
        information_gain.EXPERIMENT,
        halves.EXPERIMENT,
    ],
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=8),
    section=ReportSection(part=PART, title="Unsaid {hedges}", describe=report.describe_experiment),
    exhibits=[
        report.plot_unsaid_auc,
        report.tabulate_soft_label_comparison,
        report.tabulate_targets,
    ],
    evaluate_findings=findings.evaluate_findings,
    result_members={
        "unsaid": loaders.load_unsaid_auc,
        "unsaid_in_halves": loaders.load_half_unsaid_aucs,
        "mass": loaders.load_target_probability,
        "targets": loaders.load_targets,
        "first_corpus_targets": loaders.load_first_corpus_targets,
        "count_cancellations": lambda results: functools.partial(
            loaders.count_cancellations, results
        ),
        "estimate_cancellation_ratios": lambda results: functools.partial(
            loaders.estimate_cancellation_ratios, results
        ),
        "unsaid_threshold": lambda results: UNSAID_ABOVE,
        "grounding_threshold": lambda results: get_grounding_threshold(results.study),
    },
    add_explorer_data=report.add_explorer_data,
)
