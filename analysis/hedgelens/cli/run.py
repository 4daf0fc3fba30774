import functools
from typing import Annotated

import typer

from hedgelens.cli.options import StudyArgument
from hedgelens.cli.status import print_statuses
lazy from hedgelens.api.project_experiments import load_registry
lazy from hedgelens.api.studies import open_study
lazy from hedgelens.config.project import find_project
lazy from hedgelens.pipeline.cluster import run_on_cluster
lazy from hedgelens.pipeline.running import run_study


def compute_study(
    study: StudyArgument = "main",
    limit: Annotated[
        int | None, typer.Option(min=1, help="A quick trial, on this many prompts per corpus.")
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(help="The address of a Dask scheduler to do the work.")
    ] = None,
) -> None:
    """Compute what is stale."""
    pipeline = open_study(study, may_compute=True, prompt_limit=limit)
    if scheduler:
        run_on_cluster(pipeline, scheduler, functools.partial(load_registry, find_project()))
        pipeline = open_study(study, may_compute=True, prompt_limit=limit)
    run_study(pipeline)
    if limit:
        print_statuses(open_study(study, may_compute=False, prompt_limit=limit))
