"""Writing the generated pages, their Quarto settings and the explorer's data."""

import re
from pathlib import Path

import yaml

from hedgelens.cache.hashing import compute_checksum, hash_json
from hedgelens.datasets.textfiles import read_text
from hedgelens.errors import InputError
from hedgelens.locations import PACKAGE_DIRECTORY
from hedgelens.reporting.contents import get_exhibit, list_disabled_labels
from hedgelens.reporting.explorer.data import write_explorer_data
from hedgelens.reporting.files import FIGURES_DIRECTORY, write_file
from hedgelens.reporting.pages.check import ExhibitPage, render_check_page
from hedgelens.reporting.pages.rendered_exhibits import render_exhibit
from hedgelens.reporting.pages.report import render_report, render_report_exhibits
from hedgelens.reporting.pages.templates import list_template_directories, log_ignored_templates
from hedgelens.reporting.provenance import hash_results
from hedgelens.reporting.results import Results
from hedgelens.reporting.site.quarto_settings import build_quarto_settings, read_website_setting

_SHOW_CALL = re.compile(r'paper\.show\("([\w-]+)"\)')


def prepare_site(results: Results) -> None:
    """Write the site's generated files, unless nothing that they depend on has changed."""
    paper_directory = results.paper_directory
    output_directory = paper_directory / FIGURES_DIRECTORY
    if not (paper_directory / "front.yml").is_file():
        raise InputError(
            f"{paper_directory} has no front.yml. If it is from before 0.3.0, create a project "
            "with `hedgelens init`, and copy its studies, prompts, words and cache into that."
        )
    log_ignored_templates(paper_directory)
    paper_labels = find_paper_labels(results)
    repository_url = read_website_setting(paper_directory.parent, "repo-url")
    site_url = read_website_setting(paper_directory.parent, "site-url")
    key = hash_json(
        {
            "results": hash_results(results),
            "study": [results.context.name, results.study.model_dump()],
            "paper_labels": paper_labels,
            "urls": [repository_url, site_url],
            "files": sorted(map(compute_checksum, _list_source_files(paper_directory))),
        }
    ).encode()
    key_path = output_directory / ".key"
    if key_path.exists() and key_path.read_bytes() == key:
        return
    key_path.unlink(missing_ok=True)
    _write_pages(results, paper_labels, repository_url)
    settings_by_name = build_quarto_settings(results, site_url, has_paper=paper_labels is not None)
    for name, settings in settings_by_name.items():
        text = yaml.safe_dump(settings, sort_keys=False)
        write_file(output_directory / f"{name}.yml", text.encode())
    write_explorer_data(results)
    write_file(key_path, key)


def find_paper_labels(results: Results) -> list[str] | None:
    """Return the labels of the exhibits that the written paper shows, or None if there is none.

    `index.qmd` is a paper about the study "main" if the report has a page of its own, and the
    study enables the experiment of every exhibit that it shows.
    """
    paper_directory = results.paper_directory
    if results.context.name != "main" or not (paper_directory / "report.qmd").exists():
        return None
    labels = _SHOW_CALL.findall(read_text(paper_directory / "index.qmd"))
    return labels if list_disabled_labels(results).isdisjoint(labels) else None


def _list_source_files(paper_directory: Path) -> list[Path]:
    """Return the code, templates, checks and settings that the generated files depend on."""
    paths = [
        *PACKAGE_DIRECTORY.rglob("*.py"),
        *paper_directory.parent.glob("analysis/*.py"),
        *paper_directory.glob("checks/*"),
        *paper_directory.glob("*.[ty]*ml"),
    ]
    for directory in list_template_directories(paper_directory):
        paths += directory.rglob("*")
    return [path for path in paths if path.is_file()]


def _write_pages(results: Results, paper_labels: list[str] | None, repository_url: str) -> None:
    exhibits = render_report_exhibits(results)
    if paper_labels is None:
        pages = [ExhibitPage("the report", "index.html", list(exhibits.values()))]
    else:
        paper_exhibits = [
            exhibits.get(label) or render_exhibit(results, get_exhibit(results, label))
            for label in paper_labels
        ]
        pages = [
            ExhibitPage("the paper", "index.qmd", paper_exhibits),
            ExhibitPage("the report", "report.qmd", list(exhibits.values())),
        ]
    output_directory = results.paper_directory / FIGURES_DIRECTORY
    write_file(output_directory / "report.md", render_report(results, exhibits).encode())
    check_page = render_check_page(results, pages, repository_url)
    write_file(output_directory / "check.md", check_page.encode())
