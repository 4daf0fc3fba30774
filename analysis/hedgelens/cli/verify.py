from enum import StrEnum
from typing import Annotated

import typer

from hedgelens.cli.options import StudyArgument
from hedgelens.errors import HedgelensError, InputError
lazy from hedgelens.api.studies import load_results
lazy from hedgelens.pipeline.pipeline import Pipeline
lazy from hedgelens.pipeline.spot_check import run_spot_check
lazy from hedgelens.pipeline.verification import find_damaged_entries
lazy from hedgelens.reporting import recomputation
lazy from hedgelens.reporting.checks import Check, save_check


class Recompute(StrEnum):
    FIGURES = "figures"
    SAMPLE = "sample"
    REPLAY = "replay"
    EVERYTHING = "everything"


def verify_study(
    study: StudyArgument = "main",
    recompute: Annotated[
        Recompute | None,
        typer.Option(help="Also redo the figures, a few sequences, or all by replay or afresh."),
    ] = None,
    adopt: Annotated[
        bool, typer.Option("--adopt", help="Replace the records with the recomputed ones.")
    ] = False,
    shared: Annotated[
        bool, typer.Option("--shared", help="Let --adopt replace other studies' responses too.")
    ] = False,
    save: Annotated[
        bool, typer.Option("--save", help="Keep the outcome, for the site's Check page.")
    ] = False,
) -> None:
    """Check the cache's checksums, and optionally how far recomputed results move.

    Exits 1 if a figure's bytes differ or, without --adopt, if a verdict changes or an estimate
    leaves its interval.
    """
    if save and recompute in (None, Recompute.SAMPLE):
        raise InputError("--save needs --recompute figures, replay or everything.")
    if adopt and recompute not in (Recompute.REPLAY, Recompute.EVERYTHING):
        raise InputError("--adopt needs --recompute replay or everything, which make new records.")
    if shared and not adopt:
        raise InputError("--shared needs --adopt.")
    if adopt and save:
        raise InputError("--save describes the records that --adopt replaces. Choose one.")
    results = load_results(study)
    if damaged_entries := list(find_damaged_entries(results.context.graph.cache)):
        raise HedgelensError(
            f"Damaged, and never used: {', '.join(damaged_entries)}. Restore them from git. Or "
            "delete those directories, and `hedgelens run` computes what the study needs, though a "
            "model may not generate the same text again."
        )
    print("All checksums match.")
    if recompute is None:
        return
    if recompute is Recompute.SAMPLE:
        _print_spot_check(results.pipeline)
        return

    results.pipeline.run()  # raises now, and not in an hour, if a committed record is stale
    if recompute is Recompute.FIGURES:
        check = recomputation.check_figures(results)
    else:
        replay = recompute is Recompute.REPLAY
        check = recomputation.check_results(results, replay=replay, adopt=adopt, shared=shared)
    changed_count = _print_check(check)
    if save:
        save_check(check, results, recompute)
    if recompute is Recompute.FIGURES and changed_count:
        raise HedgelensError(
            f"{changed_count} of {len(check.moved)} files differ between two renders."
        )
    if (check.verdicts or check.outside) and not adopt:
        raise HedgelensError(
            f"The records were not reproduced. Verdicts that changed: {len(check.verdicts)}. "
            f"Estimates that left their intervals: {len(check.outside)}."
        )


def _print_check(check: Check) -> int:
    """Print `check`, and return the number of results or files that changed."""
    for name, change in check.moved.items():
        print(f"{name}: {change or 'identical'}")
    for committed_text, recomputed_text in (*check.verdicts, *check.outside):
        print(f"- {committed_text}\n+ {recomputed_text}")
    changed_count = sum(change is not None for change in check.moved.values())
    print(f"{changed_count} of {len(check.moved)} results moved.")
    if check.estimates:
        print(f"{len(check.outside)} of {check.estimates} estimates left their intervals.")
    return changed_count


def _print_spot_check(pipeline: Pipeline) -> None:
    all_differing_keys = []
    for name, sample_size, differing_keys in run_spot_check(pipeline):
        same_count = sample_size - len(differing_keys)
        print(f"{name}: {same_count} of {sample_size} have the same bytes", flush=True)
        all_differing_keys += differing_keys
    if all_differing_keys:
        raise HedgelensError(
            f"These responses or rollouts came out differently: {', '.join(all_differing_keys)}."
        )
