"""Opening a project's study, with the package's experiments and the project's own."""

import os

from hedgelens.api.project_experiments import load_registry
from hedgelens.cache.entries import Cache
from hedgelens.config.project import find_project, find_study
from hedgelens.pipeline.pipeline import Pipeline, load_pipeline
from hedgelens.reporting.experiment import Experiment
from hedgelens.reporting.results import Results
from hedgelens.threads import limit_blas_threads
lazy from hedgelens.reporting.authoring import enable_chart_rendering, enable_estimate_rendering


def open_study(
    study: str, *, may_compute: bool, prompt_limit: int | None = None
) -> Pipeline[Experiment]:
    """Return the pipeline of `study`, a name in the current project or the path of a TOML file."""
    project = find_project()
    cache = Cache(project / "cache", may_compute=may_compute)
    return load_pipeline(find_study(project, study), cache, load_registry(project), prompt_limit)


def load_results(study: str | None = None) -> Results:
    """Return the read-only results of `study`: by default Quarto's profile, or else "main"."""
    name = study or os.environ.get("QUARTO_PROFILE") or "main"
    return Results(open_study(name, may_compute=False), find_project() / "paper")


def results(study: str | None = None) -> Results:
    """Return a study's results for the cells of a page. By default it is the one being rendered.

    From then on, an Altair chart in a cell shows in every format, with no network, and an
    estimate shows as its value and interval.
    """
    limit_blas_threads()
    study_results = load_results(study)
    enable_chart_rendering(study_results)
    enable_estimate_rendering()
    return study_results
