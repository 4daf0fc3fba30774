"""An experiment: its settings and stages, and everything that the pages show of it."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hedgelens.pipeline.step import PipelineStep
lazy from hedgelens.reporting.exhibits import Exhibit
lazy from hedgelens.reporting.explorer.contributions import ExplorerData
lazy from hedgelens.reporting.findings import Finding
lazy from hedgelens.reporting.probe_views import ProbeView
lazy from hedgelens.reporting.results import Results


@dataclass(frozen=True, kw_only=True)
class ReportSection:
    """An experiment's section of the generated report.

    Attributes:
        part: The heading above it, which consecutive sections share.
        title: Its own heading. `{hedge}`, `{hedges}`, `{a_hedge}` and `{Hedges}` stand for the
            study's noun for an event.
        describe: Returns its opening paragraph as plain text: what was done, and against what.
            The experiment's findings, figures and tables follow.
    """

    part: str
    title: str
    describe: Callable[[Results], str]


@dataclass(frozen=True, kw_only=True, eq=False)
class Experiment(PipelineStep):
    """Each callback is called only for a study that enables the experiment.

    Attributes:
        section: Its section of the report. Without one, only a written paper shows its exhibits.
        exhibits: Its figures and tables, in order.
        preview_figure: A figure for the site's social preview. The study's first is used.
        evaluate_findings: Yields its findings.
        result_members: Attributes that it adds to `hedgelens.results()`, each with its loader.
        list_probe_views: Yields probes on the first corpus whose heatmaps the pages may show.
        add_explorer_data: Adds its rollouts or other data to the explorer.
    """

    section: ReportSection | None = None
    exhibits: Sequence[Exhibit] = ()
    preview_figure: Exhibit | None = None
    evaluate_findings: Callable[[Results], Iterable[Finding]] = lambda results: ()
    result_members: Mapping[str, Callable[[Results], Any]] = field(default_factory=dict)
    list_probe_views: Callable[[Results], Iterable[ProbeView]] = lambda results: ()
    add_explorer_data: Callable[[Results, ExplorerData], None] = lambda results, data: None
