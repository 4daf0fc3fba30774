"""The original study's recursive probes, and two variants that serve as their nulls.

A chain is one variant's probes for all offsets. Each is fitted to the output of the one before.
"""

from hedgelens.experiments.replication import PART, probes
from hedgelens.experiments.replication.recursive_probes import report
from hedgelens.experiments.replication.recursive_probes.stages import (
    RecursiveProbeSettings,
    build_chain_predictions,
    build_firing_summary,
    build_rate_capped_chain,
    build_stages,
    detect_relaxed_diagonals,
)
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.reporting.experiment import Experiment, ReportSection

__all__ = [
    "EXPERIMENT",
    "RecursiveProbeSettings",
    "build_chain_predictions",
    "build_firing_summary",
    "build_rate_capped_chain",
    "detect_relaxed_diagonals",
]

EXPERIMENT = Experiment(
    name="recursive_probes",
    settings=[RecursiveProbeSettings],
    dependencies=[probes.EXPERIMENT],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=10),
    section=ReportSection(part=PART, title="Recursive probes", describe=report.describe_experiment),
    exhibits=[
        report.plot_chains,
        report.tabulate_training_labels,
        report.tabulate_diagonal_counts,
        report.plot_diagonal_lengths,
        report.plot_recursive_auc,
    ],
    list_probe_views=report.list_probe_views,
)
