from typing import Annotated

import typer

from hedgelens.cli.options import StudyArgument
lazy from hedgelens.api.studies import open_study
lazy from hedgelens.pipeline.pipeline import Pipeline
lazy from hedgelens.pipeline.staleness import StalenessChecker


def show_status(
    study: StudyArgument = "main",
    check: Annotated[bool, typer.Option("--check", help="Exit 1 if anything is stale.")] = False,
) -> None:
    """Say what is stale, why, and how long it took last time. Computes nothing."""
    is_fresh = print_statuses(open_study(study, may_compute=False))
    if check and not is_fresh:
        raise typer.Exit(1)


def print_statuses(pipeline: Pipeline) -> bool:
    """Print a line for each record and a summary, and return whether all are fresh."""
    if not pipeline.has_begun():
        print(
            f"{pipeline.context.datasets.model.name} has never been run here, so every result is "
            "stale. `hedgelens plan` says what the study needs."
        )
        return False

    checker, name_width = StalenessChecker(), max(map(len, pipeline.records))
    all_seconds: dict[str, float] = {}
    stale_seconds: dict[str, float] = {}
    stale_count = waiting_count = untimed_count = 0
    for name, record in pipeline.records.items():
        status = checker.get_status(record)
        # An array's time is shown with the first record that is computed from it.
        seconds = sum(time for part, time in status.seconds.items() if part not in all_seconds)
        all_seconds |= status.seconds
        duration = f"{seconds:7.1f} s" if status.seconds else ""
        state = f"stale: {status.stale_reason}" if status.stale_reason else "fresh"
        print(f"{name:<{name_width}} {duration:>9}  {state}")
        if status.stale_reason:
            stale_seconds |= checker.estimate_seconds(record)
            stale_count += 1
            waiting_count += checker.find_blocker(record) is not None
            untimed_count += not status.seconds

    sentences = [f"{stale_count} of {len(pipeline.records)} results are stale."]
    if waiting_count:
        sentences.append(f"{waiting_count} of them wait for another, and may not change.")
    if stale_count == 0:
        sentences.append(f"All took {_format_duration(all_seconds)} last time.")
    elif stale_seconds:
        sentences.append(f"The stale ones took {_format_duration(stale_seconds)} last time.")
    if untimed_count:
        sentences.append(f"{untimed_count} have no recorded time: see `hedgelens plan`.")
    print(*sentences)
    return stale_count == 0


def _format_duration(seconds_by_name: dict[str, float]) -> str:
    seconds = sum(seconds_by_name.values())
    return f"{seconds:.1f} s" if seconds < 60 else f"{seconds / 60:.1f} min"
