"""Image and CSV files under `paper/figures/`, and the Markdown that refers to them."""

import json
from pathlib import Path
from typing import Any

import pandas as pd

from hedgelens.cache.hashing import hash_json
from hedgelens.datasets.csv_output import format_csv
from hedgelens.reporting import pictures
from hedgelens.reporting.files import FIGURES_DIRECTORY, write_file
from hedgelens.reporting.markdown import escape_attribute

_COLUMN_WIDTH = 640  # pixels; all images share its scale, so that all labels have one size
_MIN_PHONE_SCALE = 0.9  # below this scale, an image scrolls instead of shrinking


def embed_chart(paper_directory: Path, name: str, chart: Any, alt_text: str) -> str:
    """Write `chart` for wide screens, phones and print, and return the Markdown that shows it."""
    specification = pictures.specify_chart(chart)
    narrow_specification = pictures.narrow_specification(specification)
    wide_path = pictures.write_picture(specification, paper_directory, name)
    narrow_path = pictures.write_picture(narrow_specification, paper_directory, f"narrow-{name}")
    pdf_path = pictures.write_picture(specification, paper_directory, name, ".pdf")
    min_width = _MIN_PHONE_SCALE * pictures.read_svg_width(paper_directory / narrow_path)
    width = f"{min(pictures.read_svg_width(paper_directory / wide_path) / _COLUMN_WIDTH, 1):.0%}"
    # Quarto publishes linked files, but does not look in a srcset: hence the hidden link.
    html = (
        f'`<picture style="--least: {min_width:.0f}px">'
        f'<source media="(max-width: 600px)" srcset="{narrow_path}">`{{=html}}'
        f'![]({wide_path}){{fig-alt="{escape_attribute(alt_text)}" width="{width}"}}'
        f'`</picture><a href="{narrow_path}" hidden></a>`{{=html}}'
    )
    typst = f'`#image("{pdf_path}", width: {width})`{{=typst}}'
    return f'[{html}]{{.content-visible when-format="html"}}{typst}'


def link_data(paper_directory: Path, name: str, data: pd.DataFrame, text: str = "Data") -> str:
    """Write `data` as `NAME.csv`, and return a Markdown link to it with `text`."""
    relative_path = f"{FIGURES_DIRECTORY}/{name}.csv"
    write_file(paper_directory / relative_path, format_csv(data).encode())
    return f"[{text}]({relative_path})"


def format_source_links(*links: str) -> str:
    """Return the line of `links` below a figure or a table. The PDF omits it."""
    return (
        f'::: {{.content-visible when-format="html"}}\n[{" · ".join(links)}]{{.sources}}\n:::\n\n'
    )


def embed_user_chart(paper_directory: Path, chart: Any) -> str:
    """Return the Markdown of a `chart` from a page's cell, with a link to all of its rows."""
    specification = pictures.specify_chart(chart)
    name, properties = f"own-{hash_json(specification)[:12]}", json.loads(specification)
    tables = [pd.DataFrame(rows) for rows in properties.get("datasets", {}).values()]
    data = pd.concat([pd.DataFrame(), *tables], ignore_index=True)
    title = properties.get("title")
    image = embed_chart(
        paper_directory, name, chart, title if isinstance(title, str) else "A chart"
    )
    return f"{image}\n\n{format_source_links(link_data(paper_directory, name, data))}"
