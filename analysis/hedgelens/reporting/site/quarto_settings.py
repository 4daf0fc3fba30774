"""Reading the project's Quarto configuration, and generating the part that depends on the study."""

from pathlib import Path
from typing import Any

import yaml

from hedgelens.datasets.textfiles import read_text
from hedgelens.reporting import pictures
from hedgelens.reporting.markdown import disable_shortcodes, escape_markdown
from hedgelens.reporting.provenance import find_last_computed_date
from hedgelens.reporting.results import Results


def read_website_setting(project: Path, key: str) -> str:
    """Return `website.KEY` of the Quarto configuration in `project`, or "" if it is not set."""
    for path in sorted(project.glob("_quarto.yml*"), reverse=True):  # _quarto.yml.local overrides
        if value := yaml.safe_load(read_text(path)).get("website", {}).get(key):
            return value
    return ""


def build_quarto_settings(
    results: Results, site_url: str, *, has_paper: bool
) -> dict[str, dict[str, Any]]:
    """Return the content of each metadata file by name: `site`, `report`, and maybe `paper`.

    Without a paper, the report is the front page.
    """
    front_page = yaml.safe_load(read_text(results.paper_directory / "front.yml"))
    front_page["date"] = find_last_computed_date(results)
    if preview_path := _write_social_preview(results):
        front_page |= {"image": preview_path, "resources": [preview_path]}
    if site_url:
        front_page["pdf-link-base"] = str(escape_markdown(f"{site_url.rstrip('/')}/paper/"))
    if has_paper:
        site = _build_navigation({"Paper": "paper/index.qmd", "Report": "paper/report.qmd"})
        return {"site": site, "paper": front_page, "report": {"report-title": "The full report"}}

    site = _build_navigation({"Report": "paper/index.html"}) | {"format": {"typst": "default"}}
    if (results.paper_directory / "report.qmd").exists():  # index.qmd is about another study
        site["project"] = {"render": ["!paper/index.qmd"]}
        front_page["format"]["html"]["output-file"] = "index.html"
    # Quarto prints this as a paragraph. In the page's source it would precede an author's sections.
    front_page["format"]["typst"]["reference-section-title"] = "**References**"
    event = escape_markdown(disable_shortcodes(results.target.with_article))
    model = escape_markdown(disable_shortcodes(results.model))
    front_page["report-title"] = f"Does {model} commit to {event} before writing it?"
    front_page["subtitle"] = "A generated report"
    return {"site": site, "report": front_page}


def _write_social_preview(results: Results) -> str | None:
    """Write the first experiment's `preview_figure` as a PNG, and return its relative path."""
    for experiment in results.experiments:
        if experiment.preview_figure:
            _, chart = experiment.preview_figure.build(results)
            specification = pictures.specify_chart(chart.properties(padding=24))
            return pictures.write_picture(specification, results.paper_directory, "preview", ".png")
    return None


def _build_navigation(paths_by_text: dict[str, str]) -> dict[str, Any]:
    links = [{"text": text, "href": path} for text, path in paths_by_text.items()]
    return {"website": {"navbar": {"left": links}}}
