"""The model's own probability of an event ahead, from rollouts at sampled positions."""

from hedgelens.experiments.controls import tuning
from hedgelens.experiments.grounding import PART, unsaid
from hedgelens.experiments.grounding.rollout_heatmap import report, stages
from hedgelens.experiments.replication import probes, recursive_probes
from hedgelens.reporting.experiment import Experiment, ReportSection

EXPERIMENT = Experiment(
    name="rollout_heatmap",
    settings=[
        stages.RolloutHeatmapSettings,
        unsaid.GroundingSettings,
        recursive_probes.RecursiveProbeSettings,
    ],
    dependencies=[
        probes.EXPERIMENT,
        recursive_probes.EXPERIMENT,
        tuning.EXPERIMENT,
        unsaid.EXPERIMENT,
    ],
    uses_target_probability=True,
    build_stages=stages.build_stages,
    estimate_work=stages.estimate_work,
    section=ReportSection(part=PART, title="Rollout heatmaps", describe=report.describe_experiment),
    exhibits=[
        report.plot_cancellation_ratios,
        report.tabulate_kinds,
        report.tabulate_pairs,
        report.tabulate_correlations,
    ],
    evaluate_findings=report.evaluate_findings,
    result_members={"truth": report.load_rollout_comparison},
    add_explorer_data=report.add_explorer_data,
)
