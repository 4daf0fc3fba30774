"""The Check page: how to verify the results, the stored checks, and each exhibit's code."""

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from hedgelens.cache.stages import Input
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.reporting import provenance
from hedgelens.reporting.checks import LEVELS, Check, load_check, load_substudy_checks
from hedgelens.reporting.markdown import Markdown
from hedgelens.reporting.pages.rendered_exhibits import RenderedExhibit
from hedgelens.reporting.pages.templates import render_template
from hedgelens.reporting.results import Results

_KIND_NAMES = {"fig": "Figure", "tbl": "Table"}


class ExhibitPage(NamedTuple):
    """A page with exhibits: its name in a sentence, its link target, and its exhibits in order."""

    name: str
    path: str
    exhibits: Sequence[RenderedExhibit]


def render_check_page(results: Results, pages: Sequence[ExhibitPage], repository_url: str) -> str:
    """Return the Check page's Markdown, with the exhibits of `pages`."""
    values = collect_check_values(results, pages, repository_url)
    return render_template(results.paper_directory, "check", values)


def collect_check_values(
    results: Results, pages: Sequence[ExhibitPage], repository_url: str
) -> dict[str, Any]:
    """Return the values of the Check page's template, which docs/site.md lists."""
    checks = {level: load_check(results, level) for level in LEVELS}
    model_metadata = [corpus.model_handle.metadata for corpus in results.pipeline.corpora]
    model_names = {metadata["gguf_sha256"]: metadata["name"] for metadata in model_metadata}
    return {
        "study": results.context.name,
        "repository_url": repository_url,
        "has_makefile": (results.paper_directory.parent / "Makefile").exists(),
        "are_runs_exact": provenance.are_runs_exact(results),
        "computing_minutes": provenance.sum_computing_minutes(results),
        "checks": {
            level: _describe_check(results, check) for level, check in checks.items() if check
        },
        "substudy_checks": {
            name: _describe_check(results, check) | {"record_links": _link_records(check.moved)}
            for name, check in load_substudy_checks(results).items()
        },
        "exhibits": _describe_exhibits(pages),
        "records": list(_describe_records(results)),
        "models": [
            {"name": name, "sha256": checksum, "label": _format_model_label(checksum)}
            for checksum, name in model_names.items()
        ],
    }


def _describe_check(results: Results, check: Check) -> dict[str, Any]:
    return {
        "date": check.date,
        "seconds": check.seconds,
        "core_count": check.cores,
        "blas": check.blas,
        "other_processor": check.other_processor,
        "compared_count": len(check.moved),
        "estimate_count": check.estimates,
        "changed_verdict_count": len(check.verdicts),
        "outside_interval_count": len(check.outside),
        "changes": check.changes,
        "differences": check.differences,
        "coverage": check.describe_coverage(results),
    }


def _describe_exhibits(pages: Sequence[ExhibitPage]) -> list[dict[str, Any]]:
    """Return each distinct exhibit, with a numbered link to every page that shows it."""
    descriptions: dict[str, dict[str, Any]] = {}
    for page in pages:
        counts_by_kind = Counter[str]()
        for rendered in page.exhibits:
            kind, label = rendered.exhibit.kind, rendered.exhibit.label
            counts_by_kind[kind] += 1
            heading = f"{_KIND_NAMES[kind]} {counts_by_kind[kind]} of {page.name}"
            if label not in descriptions:
                descriptions[label] = {
                    "label": Markdown(label),
                    "heading": heading,
                    "title": rendered.title,
                    "page_links": [],
                    "record_links": _link_records(rendered.record_names),
                    "source": inspect.getsource(rendered.exhibit.build),
                }
            descriptions[label]["page_links"].append(Markdown(f"[{heading}]({page.path}#{label})"))
    return list(descriptions.values())


def _describe_records(results: Results) -> Iterator[dict[str, Markdown]]:
    """Yield a table row for each record, with its cache directories and its inputs."""
    for name, record in sorted(results.records.items()):
        input_links = [_link_records(_find_input_records(record, results.records))]
        if isinstance(record, GenerationRecord):
            model_label = _format_model_label(record.model_handle.metadata["gguf_sha256"])
            input_links.append(Markdown(f"[the model](#{model_label})"))
        directories = [f"`{entry.path.name}`" for _, entry in record.list_entries()]
        yield {
            "Result": Markdown(f"[{name}]{{#key-{name}}}"),
            "Directories": Markdown(" ".join(directories)),
            "Inputs": Markdown(", ".join(filter(None, input_links))),
        }


def _find_input_records(node: Input, records: Mapping[str, Any]) -> Iterator[str]:
    """Yield the names of the nearest `records` among the direct and indirect inputs of `node`."""
    for source in node.list_inputs():
        if source.name in records:
            yield source.name
        else:
            yield from _find_input_records(source, records)


def _link_records(names: Iterable[str]) -> Markdown:
    return Markdown(", ".join(f"[{name}](#key-{name})" for name in dict.fromkeys(names)))


def _format_model_label(checksum: str) -> Markdown:
    return Markdown(f"model-{checksum[:12]}")
