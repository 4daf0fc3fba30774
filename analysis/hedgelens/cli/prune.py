from pathlib import Path
from typing import Annotated

import typer

lazy from hedgelens.api.project_experiments import load_registry
lazy from hedgelens.cache.entries import Cache
lazy from hedgelens.config.project import find_project, list_studies
lazy from hedgelens.pipeline.pruning import find_unreferenced_entries


def prune_cache(
    others: Annotated[
        list[Path] | None, typer.Argument(help="Study files outside paper/studies to keep too.")
    ] = None,
    transcripts: Annotated[
        bool, typer.Option("--transcripts", help="Also responses and rollouts that no study uses.")
    ] = False,
    yes: Annotated[bool, typer.Option("--yes", help="Remove what is listed.")] = False,
) -> None:
    """List what no study refers to. With --yes, remove it."""
    project = find_project()
    cache = Cache(project / "cache", may_compute=False)
    study_paths = [*list_studies(project).values(), *(others or ())]
    entries = find_unreferenced_entries(
        cache, study_paths, load_registry(project), include_tokens=transcripts
    )
    total_megabytes = 0.0
    for entry in entries:
        megabytes = entry.measure_megabytes()
        total_megabytes += megabytes
        line = f"{megabytes:9.1f} MB  {entry.path.relative_to(project)}"
        if entry.fraction < 1:
            line += f", {len(entry.keys)} of its sequences"
        print(line)
        if yes:
            entry.remove(cache.root)
    summary = f"{len(entries)} entries, {total_megabytes:.1f} MB,"
    if yes:
        print(summary, "removed.")
    elif entries:
        print(summary, "can be removed. Add --yes to remove them.")
    else:
        print(summary, "can be removed.")
