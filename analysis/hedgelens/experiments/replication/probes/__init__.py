"""The original experiment: the first corpus, probes by offset, layer and size, and diagonals."""

from hedgelens.experiments.replication import PART
from hedgelens.experiments.replication.probes import report
from hedgelens.experiments.replication.probes.loading import (
    count_truncated_responses,
    find_commonest_opening,
    load_auc,
    load_corpus_statistics,
    load_diagonals,
    load_labels,
    load_responses,
)
from hedgelens.experiments.replication.probes.report import build_untuned_view
from hedgelens.experiments.replication.probes.stages import (
    build_batch_probe,
    build_layer_comparison,
    build_stages,
    list_batch_ends,
)
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.reporting.experiment import Experiment, ReportSection

__all__ = [
    "EXPERIMENT",
    "build_batch_probe",
    "build_layer_comparison",
    "build_untuned_view",
    "list_batch_ends",
    "load_auc",
    "load_corpus_statistics",
    "load_diagonals",
    "load_labels",
    "load_responses",
]

EXPERIMENT = Experiment(
    name="probes",
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=9),
    section=ReportSection(
        part=PART, title="Probes and diagonals", describe=report.describe_experiment
    ),
    exhibits=[
        report.tabulate_events,
        report.plot_approach,
        report.plot_depth,
        report.tabulate_layers,
        report.tabulate_diagonals,
    ],
    evaluate_findings=report.evaluate_findings,
    result_members={
        "answers": load_responses,
        "labels": load_labels,
        "counts": load_corpus_statistics,
        "auc": load_auc,
        "detected": load_diagonals,
        "commonest_opening": find_commonest_opening,
        "truncated_count": count_truncated_responses,
    },
    list_probe_views=lambda results: [build_untuned_view(results)],
)
