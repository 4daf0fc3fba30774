"""Making a paper again, from its records or from its model, and comparing the outcome."""

import shutil
import subprocess
import time
from pathlib import Path

from hedgelens.cache.entries import Cache
from hedgelens.cache.hashing import compute_checksum
from hedgelens.config.project import list_studies
from hedgelens.errors import HedgelensError
from hedgelens.pipeline import verification
from hedgelens.pipeline.comparison import compare_records, format_full_precision, pair_estimates
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.progress import log_message
from hedgelens.reporting.checks import Check
from hedgelens.reporting.files import FIGURES_DIRECTORY
from hedgelens.reporting.findings import collect_findings
from hedgelens.reporting.numbers import format_list
from hedgelens.reporting.provenance import hash_results, list_processors
from hedgelens.reporting.results import Results
lazy from hedgelens.backend.build_info import get_cpu_features


def check_figures(results: Results) -> Check:
    """Render the site twice with no figure kept, and compare the bytes of every generated file."""
    start_time = time.perf_counter()
    project, study_name = results.paper_directory.parent, results.context.name
    first_checksums = _render_figures(project, study_name)
    second_checksums = _render_figures(project, study_name)
    changes = {
        name: None if first_checksums.get(name) == second_checksums.get(name) else "differs"
        for name in first_checksums | second_checksums
    }
    return Check(hash_results(results), round((time.perf_counter() - start_time) / 2), changes)


def check_results(results: Results, *, replay: bool, adopt: bool, shared: bool) -> Check:
    """Recompute every record in a scratch cache, and compare it with `results`.

    Args:
        results: The committed results.
        replay: Start from the stored responses and rollouts, and not from the prompts.
        adopt: Replace the committed records with the recomputed ones.
        shared: Let `adopt` also replace responses and rollouts that other studies use.
    """
    pipeline, cache = results.pipeline, results.context.graph.cache
    protected_studies = _load_other_studies(results) if adopt and not shared else []
    if not replay:
        stored_keys = verification.list_stored_keys(pipeline)
        if names := verification.find_studies_using_keys(stored_keys, protected_studies):
            log_message(
                f"This study shares responses with {format_list(names)}. If those come out "
                "differently, nothing will be adopted without --shared."
            )
    start_time = time.perf_counter()
    with verification.recompute_study(pipeline, replay=replay) as recomputed:
        seconds = round(time.perf_counter() - start_time)
        check = compare_results(results, Results(recomputed, results.paper_directory), seconds)
        replaced_keys = verification.find_replaced_keys(recomputed, cache)
        if names := verification.find_studies_using_keys(replaced_keys, protected_studies):
            raise HedgelensError(
                f"Nothing was adopted, because it would change the responses of "
                f"{format_list(names)} too. Add --shared to allow that, and then run those studies "
                "again."
            )
        if adopt:
            verification.copy_records(recomputed, Cache(cache.root))
    return check


def compare_results(committed: Results, recomputed: Results, seconds: int) -> Check:
    """Return how the records, verdicts and estimates of `recomputed` differ from `committed`."""
    old_verdicts, new_verdicts = _format_verdicts(committed), _format_verdicts(recomputed)
    changed_verdicts = [
        (
            f"{question} {old_verdicts.get(question, 'absent')}",
            f"{question} {new_verdicts.get(question, 'absent')}",
        )
        for question in old_verdicts | new_verdicts
        if old_verdicts.get(question) != new_verdicts.get(question)
    ]
    estimates = pair_estimates(committed.pipeline, recomputed.pipeline)
    is_inside = estimates["recomputed_value"].between(estimates["low"], estimates["high"])
    is_unchanged = estimates["recomputed_value"] == estimates["value"]
    outside_estimates = [
        (
            f"{', '.join(row.Index)}: {row.value:,.5g} [{row.low:,.5g}, {row.high:,.5g}]",
            format_full_precision(row.recomputed_value),
        )
        for row in estimates[~(is_inside | is_unchanged)].itertuples()
    ]
    return Check(
        hash_results(committed),
        seconds,
        compare_records(committed.pipeline, recomputed.pipeline),
        verdicts=changed_verdicts,
        estimates=len(estimates),
        outside=outside_estimates,
        other_processor=get_cpu_features() not in list_processors(committed.records.values()),
    )


def _load_other_studies(results: Results) -> list[Pipeline]:
    context = results.context
    return [
        results.pipeline.load_other_study(path, context.graph.cache)
        for path in list_studies(results.paper_directory.parent).values()
        if not path.samefile(context.path)
    ]


def _format_verdicts(results: Results) -> dict[str, str]:
    verdicts = {}
    for finding in collect_findings(results).values():
        text = str(finding.verdict)
        if finding.halves:
            text += f" (halves: {format_list(finding.halves)})"
        verdicts[results.target.fill_placeholders(finding.question)] = text
    return verdicts


def _render_figures(project: Path, study_name: str) -> dict[str, str]:
    """Render with no figure kept from before, and return each generated file's checksum."""
    output_directory = project / "_site" / "paper" / FIGURES_DIRECTORY
    for directory in (project / "paper" / FIGURES_DIRECTORY, output_directory):
        shutil.rmtree(directory, ignore_errors=True)
    command = ["quarto", "render", "--profile", study_name, "--quiet"]
    if subprocess.run(command, cwd=project, check=False).returncode:
        raise HedgelensError("The render failed. Run `quarto render` to see why.")
    paths = sorted(path for path in output_directory.rglob("*") if path.is_file())
    return {path.relative_to(output_directory).as_posix(): compute_checksum(path) for path in paths}
