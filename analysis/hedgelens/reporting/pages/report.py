"""The generated report: a summary of the findings, and a section for each experiment."""

import itertools
import math
from collections.abc import Mapping
from typing import Any

from hedgelens.pipeline.probe_stages import build_first_dataset
from hedgelens.reporting import provenance
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, Verdict
from hedgelens.reporting.markdown import Markdown
from hedgelens.reporting.numbers import format_estimate
from hedgelens.reporting.pages.rendered_exhibits import RenderedExhibit, render_exhibit
from hedgelens.reporting.pages.templates import render_template
from hedgelens.reporting.results import Results
from hedgelens.stats.bootstrap import MIN_EVENT_GROUPS


def render_report_exhibits(results: Results) -> dict[str, RenderedExhibit]:
    """Render the available exhibits of every section, and return them by label, in order."""
    return {
        exhibit.label: render_exhibit(results, exhibit)
        for experiment in results.experiments
        if experiment.section
        for exhibit in experiment.exhibits
        if exhibit.is_available(results)
    }


def render_report(results: Results, exhibits: Mapping[str, RenderedExhibit]) -> str:
    """Return the report's Markdown. `exhibits` is the result of `render_report_exhibits`."""
    values = collect_report_values(results, exhibits)
    return render_template(results.paper_directory, "report", values)


def collect_report_values(
    results: Results, exhibits: Mapping[str, RenderedExhibit]
) -> dict[str, Any]:
    """Return the values of the report's template, which docs/site.md lists."""
    datasets = results.context.datasets
    labels = results.read(build_first_dataset(results.context).labels)
    prompts, event_spec = datasets.first_corpus.prompts["prompt"], datasets.event_spec
    return {
        "model": results.model,
        "event": results.target._asdict()
        | {"words": list(event_spec.words), "pattern": event_spec.pattern or ""},
        "response_count": len(prompts),
        "token_count": int(labels.lengths.sum()),
        "event_count": len(labels.hedges),
        "has_too_few_events": labels.hedges["response"].nunique() < MIN_EVENT_GROUPS,
        "first_prompt": prompts.iloc[0],
        "omitted_parts": dict(results.context.omitted_parts),
        "parts": _collect_parts(results, exhibits),
        "provenance": [
            {"Item": title, "Value": text}
            for title, text in provenance.describe_provenance(results).items()
        ],
        "uses_bundled_prompts": provenance.uses_bundled_prompts(results),
    }


def _collect_parts(
    results: Results, exhibits: Mapping[str, RenderedExhibit]
) -> list[dict[str, Any]]:
    """Return the sections, grouped by consecutive equal `ReportSection.part`."""
    sections = [
        (
            experiment.section.part,
            _collect_section(results, experiment, experiment.section, exhibits),
        )
        for experiment in results.experiments
        if experiment.section
    ]
    return [
        {
            "title": results.target.fill_placeholders(part),
            "sections": [section for _, section in group],
        }
        for part, group in itertools.groupby(sections, key=lambda pair: pair[0])
    ]


def _collect_section(
    results: Results,
    experiment: Experiment,
    section: ReportSection,
    exhibits: Mapping[str, RenderedExhibit],
) -> dict[str, Any]:
    return {
        "label": Markdown(f"sec-{experiment.name.replace('_', '-')}"),
        "title": results.target.fill_placeholders(section.title),
        "description": results.target.fill_placeholders(section.describe(results)),
        "findings": [
            _describe_finding(results, finding)
            for finding in experiment.evaluate_findings(results)
            if finding.is_listed
        ],
        "exhibits": [
            exhibits[exhibit.label].format_with_caption()
            for exhibit in experiment.exhibits
            if exhibit.label in exhibits
        ],
    }


def _describe_finding(results: Results, finding: Finding) -> dict[str, Any]:
    estimate = finding.estimate
    # With too few events a statistic is noise, but an exact count is still informative.
    is_exact = math.isfinite(estimate.value) and not estimate.why
    shows_estimate = finding.verdict != Verdict.TOO_FEW or is_exact
    return {
        "name": finding.name,
        "question": results.target.fill_placeholders(finding.question),
        "verdict": str(finding.verdict),
        "measure": results.target.fill_placeholders(finding.measure),
        "estimate": format_estimate(estimate) if shows_estimate else "",
        "halves": [str(verdict) for verdict in finding.halves],
    }
