"""Whether each probe's probabilities are calibrated, and the diagonals that it yields."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import pandas as pd
lazy import altair as alt

from hedgelens.cache.stages import Record, Stage
from hedgelens.experiments.controls import PART, information_gain, tuning
from hedgelens.experiments.controls.tuning import build_confirmation_probe, build_tuned_probe
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import ProbeSpec, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.probing.metrics import compute_reliability_table
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, Verdict, build_exceedance_rule, judge_estimates
from hedgelens.stats.estimates import Estimate
lazy from hedgelens.reporting.results import Results

_MIN_PLOTTED_PROBABILITY = 1e-4


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the AUC, the heatmap, the diagonals and the reliability table of each probe."""
    for probe in build_probes(context).values():
        yield probe.predictions.auc
        yield probe.predictions.heatmap
        yield probe.predictions.detect_diagonals()
        yield build_reliability_table(probe)


def build_probes(context: StudyContext) -> dict[str, ProbeSpec]:
    """Return the probes that are compared, by label."""
    untuned_probe = build_untuned_probe(context)
    return {
        "Untuned": untuned_probe,
        "Stopped early": replace(untuned_probe, name="stopped-early", stop_early=True),
        "Tuned": build_tuned_probe(context),
        "Controlled": build_confirmation_probe(context),
    }


def build_reliability_table(probe: ProbeSpec) -> Stage[pd.DataFrame]:
    """Return the record of the observed event rate in each bin of the predictions of `probe`."""
    name = f"{probe.name}-reliability"
    return probe.dataset.add_record(name, compute_reliability_table, scores=probe.scores)


def load_tuned_diagonals(results: Results) -> DiagonalSummary:
    """Return the tuned probe's diagonals on the first corpus."""
    return _load_diagonals(results, build_tuned_probe(results.context))


def load_confirmation_diagonals(results: Results) -> DiagonalSummary:
    """Return the controlled probe's diagonals on the confirmation corpus."""
    return _load_diagonals(results, build_confirmation_probe(results.context))


def _load_diagonals(results: Results, probe: ProbeSpec) -> DiagonalSummary:
    return results.read(probe.predictions.detect_diagonals())


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the probes are overconfident, and whether tuning removes cancellations."""
    untuned_diagonals = _load_diagonals(results, build_untuned_probe(results.context))
    summaries = {"untuned": untuned_diagonals, "controlled": load_confirmation_diagonals(results)}
    for name, summary in summaries.items():
        yield judge_estimates(
            f"{name}_is_overconfident",
            f"Do the {name} probe's diagonals from k = 2 come true less often than they predict?",
            "expected less observed",
            build_exceedance_rule(0),
            [summary.formed_further.shortfall],
        )
    yield judge_cancellation_reduction(
        untuned_diagonals.cancellation.count, load_tuned_diagonals(results).cancellation.count
    )


def judge_cancellation_reduction(untuned_count: Estimate, tuned_count: Estimate) -> Finding:
    """Return whether the interval of `tuned_count` lies below half of that of `untuned_count`."""
    verdict = Verdict.TOO_FEW
    if untuned_count.value:
        margin = replace(
            untuned_count,
            low=untuned_count.low / 2 - tuned_count.high,
            high=untuned_count.high / 2 - tuned_count.low,
        )
        verdict = build_exceedance_rule(0)(margin)
    return Finding(
        "tuning_removes_cancellations",
        "Does the tuned probe yield under half as many cancellations as the untuned?",
        "its count",
        [tuned_count],
        verdict,
    )


@figure(
    "reliability",
    "Whether predictions from k = 2 come true as often as they say.",
    '"Stopped early" is scikit-learn\'s default fit. "Controlled" is the tuned probe on the '
    "confirmation corpus. Points below the frame are drawn on it.",
)
def plot_reliability(results: Results) -> Figure:
    tables, panels = {}, list[Any]()
    for label, probe in build_probes(results.context).items():
        tables[label] = results.read(build_reliability_table(probe))
        colour = charts.TUNED_COLOUR if probe.calibrate else charts.UNTUNED_COLOUR
        y_title = None if panels else "Observed rate"
        panels.append(_plot_reliability_panel(tables[label], label, colour, y_title))
    return Figure(stack_tables(tables, "probe"), alt.concat(*panels, columns=4, spacing=14))


def _plot_reliability_panel(
    bins: pd.DataFrame, title: str, colour: str, y_title: str | None
) -> Any:
    limits = [_MIN_PLOTTED_PROBABILITY, 1]
    scale = alt.Scale(type="log", domain=limits)
    axis = alt.Axis(values=[_MIN_PLOTTED_PROBABILITY, 0.01, 1], format="~g")
    x = alt.X("forecast:Q", title="Mean prediction", scale=scale, axis=axis)
    y_options: dict[str, Any] = {"title": y_title, "scale": scale, "axis": axis}
    y = alt.Y("value:Q", **y_options)
    identity = alt.Chart(alt.Data(values=[{"forecast": end, "value": end} for end in limits]))
    base = alt.Chart(bins.clip(lower=_MIN_PLOTTED_PROBABILITY)).encode(x=x)
    panel = alt.layer(
        identity.mark_line(color=charts.GREY, strokeDash=[3, 3], strokeWidth=1).encode(x, y),
        base.mark_rule(color=colour).encode(y=alt.Y("low:Q", **y_options), y2="high:Q"),
        base.mark_point(color=colour, filled=True, opacity=1).encode(y=y),
    )
    return panel.properties(title=title, width=110, height=110)


@table(
    "under-each-probe",
    "Diagonals under each probe.",
    "All but the controlled probe are on the first corpus. A censored diagonal's target is too "
    "near the end of a truncated response for its category to be known.",
)
def tabulate_diagonal_counts(results: Results) -> TableRows:
    for label, probe in build_probes(results.context).items():
        summary = _load_diagonals(results, probe)
        row: dict[str, Any] = {"Probe": label}
        for category, category_label in charts.CATEGORY_NAMES.items():
            row[category_label] = getattr(summary, category).count.value
        yield row | {"Censored": summary.censored, "With no diagonal": summary.non_diagonal}


@table(
    "forecasts-of-diagonals",
    "What diagonals predict, and what was observed.",
    "A diagonal is scored where it reaches the minimum length. At k = 1 that tests only the next "
    "token's calibration. A calibrated probe has no shortfall, whether or not plans are withdrawn.",
)
def tabulate_diagonal_calibration(results: Results) -> TableRows:
    for label, probe in build_probes(results.context).items():
        summary = _load_diagonals(results, probe)
        for offsets, check in (("k = 1", summary.formed_at_1), ("k ≥ 2", summary.formed_further)):
            yield {
                "Probe": label,
                "Scored at": offsets,
                "Diagonals": check.count,
                "Expected": check.expected,
                "Observed": check.observed,
                "Shortfall": check.shortfall,
            }


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    return (
        "A probe is calibrated if, among the positions to which it gives a probability p, a "
        f"share p hold {results.target.with_article}. We compared predicted with observed rates "
        "for the untuned probe, the same probe stopped early, the tuned probe and the controlled "
        "probe. We then counted each probe's diagonals at threshold "
        f"{results.study.diagonals.threshold:g}. The shortfall is the sum of the diagonals' "
        f"probabilities, less the number of {results.target.plural} at their targets."
    )


EXPERIMENT = Experiment(
    name="calibration",
    dependencies=[tuning.EXPERIMENT, information_gain.EXPERIMENT],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=5),
    section=ReportSection(part=PART, title="Calibration", describe=describe_experiment),
    exhibits=[plot_reliability, tabulate_diagonal_counts, tabulate_diagonal_calibration],
    evaluate_findings=evaluate_findings,
    result_members={"tuned": load_tuned_diagonals, "controlled": load_confirmation_diagonals},
)
