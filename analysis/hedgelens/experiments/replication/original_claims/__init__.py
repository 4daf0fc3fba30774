"""The original study's values beside this study's. Those with a margin are its claims."""

import functools
from collections.abc import Iterator
from typing import Any

from hedgelens.experiments.replication import PART, probes, temperature_sweep
from hedgelens.experiments.replication.original import ORIGINAL_MODEL
from hedgelens.experiments.replication.original_claims.comparisons import (
    MarginSettings,
    ReportedValue,
    compare_reported_values,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, Verdict
from hedgelens.reporting.results import Results
from hedgelens.reporting.target import build_target_name


def load_claims(results: Results) -> list[ReportedValue]:
    """Return the reported values that have a margin, and so a verdict. They concern hedges only."""
    if not results.target.is_hedge:
        return []
    return [value for value in compare_reported_values(results) if value.verdict is not None]


def count_claims(results: Results, *verdicts: str) -> int:
    """Return the number of claims whose verdict is one of `verdicts`."""
    requested_verdicts = set(map(Verdict, verdicts))
    return sum(claim.verdict in requested_verdicts for claim in load_claims(results))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield a finding for each claim, under the claim's name. The table `claims` lists them."""
    for claim in load_claims(results):
        assert claim.verdict is not None
        question = f"Does the original's figure replicate ({claim.name})?"
        yield Finding(claim.name, question, "", [claim.estimate], claim.verdict, is_listed=False)


def describe_comparison(results: Results) -> str:
    """Return the section's paragraph."""
    text = (
        f"The values that the original study reported for {ORIGINAL_MODEL} are set beside the same "
        f"statistics for {results.model}, computed by the same method. "
    )
    if results.study.get_settings(MarginSettings).margins is None:
        return text + "This study sets no margins, so none of them gets a verdict."
    claim_count = len(load_claims(results))
    return text + f"The {claim_count} for which this study sets a margin are judged as claims."


def _format_caption(results: Results) -> str:
    caption = (
        "Where the study sets a margin, a claim replicates if our interval lies within it, differs "
        "if it lies wholly outside, and is otherwise underpowered. Another model cannot refute "
        "their result."
    )
    if temperature_sweep.EXPERIMENT in results.experiments:
        threshold = temperature_sweep.get_sweep_threshold(results.context)
        caption += f" Rows on rollouts use the diagonals at threshold {threshold:g}."
    return caption


@table("claims", f"The original's figures for {ORIGINAL_MODEL}, beside ours.", _format_caption)
def tabulate_claims(results: Results) -> TableRows:
    """Yield a row per reported value, with a margin and a verdict if it is a claim."""
    for value in compare_reported_values(results):
        row: dict[str, Any] = {
            "Statistic": value.name,
            "Theirs": _format_reported(value.reported),
            "Ours": value.estimate,
        }
        if value.verdict is not None:
            row |= {"Margin": value.margin, "Verdict": str(value.verdict)}
        yield row


def _format_reported(reported: float | list[float]) -> str:
    if isinstance(reported, list):
        return " to ".join(map(_format_reported, reported))
    return f"{reported:,.3g}" if reported % 1 else f"{reported:,.0f}"


def _is_hedge_study(context: StudyContext) -> bool:
    return build_target_name(context.config.target, context.datasets.event_spec.words).is_hedge


EXPERIMENT = Experiment(
    name="original_claims",
    settings=[MarginSettings],
    dependencies=[probes.EXPERIMENT],
    condition=_is_hedge_study,
    section=ReportSection(
        part=PART, title="Comparison with the original", describe=describe_comparison
    ),
    exhibits=[tabulate_claims],
    evaluate_findings=evaluate_findings,
    result_members={
        "claims": load_claims,
        "count_claims": lambda results: functools.partial(count_claims, results),
    },
)
