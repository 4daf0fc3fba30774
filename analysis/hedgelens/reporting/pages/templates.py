"""Rendering the Jinja templates in `paper/templates/`. docs/site.md lists their values."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from hedgelens.locations import get_template_directory
from hedgelens.progress import log_message
from hedgelens.reporting.markdown import Markdown, disable_shortcodes, escape_markdown
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.reporting.pages.tables import format_table
from hedgelens.reporting.target import sentence_case

_TEMPLATE_NAMES = ("report", "check")
_SUFFIX = ".md.jinja"
_FILTERS = {
    "format_count": format_count,
    "format_list": format_list,
    "format_table": format_table,
    "sentence_case": sentence_case,
    "markdown": Markdown,
    "code": lambda text: Markdown(disable_shortcodes(text)),
}


def list_template_directories(paper_directory: Path) -> list[Path]:
    """Return the search path for templates: the project's directory, then the package's."""
    return [paper_directory / "templates", get_template_directory() / "paper" / "templates"]


def render_template(paper_directory: Path, name: str, values: Mapping[str, Any]) -> str:
    """Return the template `name` rendered with `values`. Text that is not `Markdown` is escaped."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(list_template_directories(paper_directory)),
        undefined=jinja2.StrictUndefined,
        finalize=escape_markdown,
        trim_blocks=True,
        comment_start_string="<!--",  # Quarto's {#id} would open a Jinja comment
        comment_end_string="-->",
    )
    environment.filters.update(_FILTERS)
    return environment.get_template(f"{name}{_SUFFIX}").render(values)


def log_ignored_templates(paper_directory: Path) -> None:
    """Log one line if the project has templates in the format of version 0.3."""
    paths = [paper_directory / "templates" / f"{name}.md" for name in _TEMPLATE_NAMES]
    if names := [f"paper/templates/{path.name}" for path in paths if path.exists()]:
        log_message(
            f"Ignoring {format_list(names)}: templates are now named *{_SUFFIX}, and the package "
            'supplies the defaults. See "Templates" in docs/site.md.'
        )
