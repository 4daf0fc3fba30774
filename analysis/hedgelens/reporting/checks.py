"""The outcome of a recomputation, as it is stored in `paper/checks/` for the pages."""

import contextlib
import datetime
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import joblib
from threadpoolctl import threadpool_info

from hedgelens.cache.entries import StaleError
from hedgelens.cache.stages import Record
from hedgelens.config.project import list_studies
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.rollouts import Rollouts
from hedgelens.reporting.files import write_file
from hedgelens.reporting.numbers import format_list
from hedgelens.reporting.provenance import hash_results
from hedgelens.reporting.results import Results

LEVELS = ("figures", "replay", "everything")


def _describe_blas_kernels() -> str:
    libraries = threadpool_info()
    return format_list(
        sorted({info["architecture"] for info in libraries if "architecture" in info})
    )


@dataclass(frozen=True)
class Check:
    """One recomputation, compared with the records. The field names are stored.

    Attributes:
        results: `hash_results` of the records that were checked.
        seconds: The duration of the recomputation.
        moved: How each result or file differs, by name. None means that it is identical.
        verdicts: The recorded and the recomputed text of each verdict that changed.
        estimates: The number of estimates that have an interval.
        outside: The recorded and the recomputed text of each estimate that left its interval.
        other_processor: Whether the CPU features differ from those that wrote the responses.
        blas: The OpenBLAS kernels that were used.
        date: The ISO date of the recomputation.
        cores: The number of CPU cores that were available.
    """

    results: str
    seconds: int
    moved: Mapping[str, str | None]
    verdicts: Sequence[Sequence[str]] = ()
    estimates: int = 0
    outside: Sequence[Sequence[str]] = ()
    other_processor: bool = False
    blas: str = field(default_factory=_describe_blas_kernels)
    date: str = field(default_factory=lambda: datetime.date.today().isoformat())
    cores: int = field(default_factory=joblib.cpu_count)

    @property
    def differences(self) -> list[dict[str, str]]:
        """A table row for each result that is not identical."""
        return [
            {"Result": name, "Difference": difference}
            for name, difference in self.moved.items()
            if difference
        ]

    @property
    def changes(self) -> list[dict[str, str]]:
        """A table row for each changed verdict, and each estimate that left its interval."""
        return [
            {"Recorded": recorded, "Recomputed": recomputed}
            for recorded, recomputed in (*self.verdicts, *self.outside)
        ]

    def describe_coverage(self, results: Results) -> str:
        """Return which of `results` a regeneration covers, and whether its model runs changed."""
        records = results.records
        covered = {name: record for name, record in records.items() if name in self.moved}
        sentences = [f"That covers {len(covered)} of this study's {len(records)} results."]
        for noun, record_type in (("responses", Corpus), ("rollouts", Rollouts)):
            names = [name for name, record in covered.items() if isinstance(record, record_type)]
            total_count = sum(isinstance(record, record_type) for record in records.values())
            changed_count = sum(bool(self.moved[name]) for name in names)
            if names:
                outcome = f"{changed_count} changed" if changed_count else "no byte changed"
                sentences.append(
                    f"It includes {len(names)} of the {total_count} sets of {noun}, and {outcome}."
                )
            else:
                sentences.append(f"It includes no {noun}.")
        return " ".join(sentences)


def save_check(check: Check, results: Results, level: str) -> None:
    """Store `check` as the study's outcome at `level`, one of `LEVELS`."""
    text = json.dumps(asdict(check), indent=1, ensure_ascii=False)
    write_file(_get_check_path(results, level), f"{text}\n".encode())


def load_check(results: Results, level: str) -> Check | None:
    """Return the stored check at `level`, or None if there is none for the current records."""
    path = _get_check_path(results, level)
    if not path.exists():
        return None
    fields = json.loads(path.read_bytes())
    return Check(**fields) if fields["results"] == hash_results(results) else None


def load_substudy_checks(results: Results) -> dict[str, Check]:
    """Return the stored regeneration of each other study whose records are all in `results`."""
    checks, paper_directory = {}, results.paper_directory
    for name, path in list_studies(paper_directory.parent).items():
        has_check = (paper_directory / "checks" / f"{name}-everything.json").exists()
        if name == results.context.name or not has_check:
            continue
        pipeline = results.pipeline.load_other_study(path, results.context.graph.cache)
        substudy = Results(pipeline, paper_directory)
        with contextlib.suppress(StaleError):
            is_subset = all(_has_record(results, record) for record in substudy.records.values())
            if is_subset and (check := load_check(substudy, "everything")):
                checks[name] = check
    return checks


def _has_record(results: Results, record: Record) -> bool:
    counterpart = results.records.get(record.name)
    return counterpart is not None and counterpart.get_identity() == record.get_identity()


def _get_check_path(results: Results, level: str) -> Path:
    return results.paper_directory / "checks" / f"{results.context.name}-{level}.json"
