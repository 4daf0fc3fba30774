"""Rendering a chart to image files: for wide screens, for phones and for print."""

import hashlib
import json
from importlib import metadata
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import vl_convert

from hedgelens.errors import InputError
from hedgelens.reporting.charts import apply_theme
from hedgelens.reporting.files import FIGURES_DIRECTORY, write_file

_MAX_PHONE_WIDTH = 300  # pixels
_MAX_PHONE_PANEL_WIDTH = 125  # pixels, in a grid of two columns
_SUFFIXES = (".svg", ".pdf", ".png")


def specify_chart(chart: Any) -> str:
    """Return the Vega-Lite JSON of the Altair `chart`, with the package's theme."""
    return apply_theme(chart).to_json(validate=False, indent=None)


def render_picture(specification: str, suffix: str) -> bytes:
    """Return the Vega-Lite `specification` as an image in the format of `suffix`.

    No URL is fetched. A PDF embeds its font.
    """
    if suffix not in _SUFFIXES:
        raise InputError(
            f"The figure's file suffix is {suffix!r}; expected one of {', '.join(_SUFFIXES)}."
        )
    if suffix == ".png":
        return vl_convert.vegalite_to_png(specification, scale=2, allowed_base_urls=[])
    if suffix == ".pdf":
        return vl_convert.vegalite_to_pdf(specification, allowed_base_urls=[])
    return vl_convert.vegalite_to_svg(specification, allowed_base_urls=[]).encode()


def write_picture(
    specification: str, paper_directory: Path, name: str, suffix: str = ".svg"
) -> str:
    """Render `specification` unless its file exists, and return the path from `paper_directory`.

    The file name is `name` and a hash of the specification and the renderer's version.
    """
    key = hashlib.sha256(f"{specification}{metadata.version('vl-convert-python')}".encode())
    relative_path = f"{FIGURES_DIRECTORY}/{name}-{key.hexdigest()[:12]}{suffix}"
    if not (paper_directory / relative_path).exists():
        write_file(paper_directory / relative_path, render_picture(specification, suffix))
    return relative_path


def read_svg_width(path: Path) -> float:
    """Return the width in pixels of the SVG file `path`."""
    with path.open("rb") as file:
        _, root = next(ElementTree.iterparse(file, ["start"]))
    return float(root.attrib["width"])


def narrow_specification(specification: str) -> str:
    """Return `specification` for a phone: panels are stacked, and a grid has two columns."""
    return json.dumps(json.loads(specification, object_hook=_narrow_node))


def _narrow_node(node: dict[str, Any]) -> dict[str, Any]:
    if "hconcat" in node:
        node["vconcat"] = node.pop("hconcat")
    if "concat" in node:
        node["columns"] = 2
        for panel in node["concat"]:
            panel["width"] = min(panel["width"], _MAX_PHONE_PANEL_WIDTH)
    if node.get("orient") == "right":
        node["orient"] = "bottom"
    if node.get("labels") is False:  # a stacked panel cannot share its neighbour's axis labels
        del node["labels"]
    if "layer" in node and "width" in node:
        node["width"] = min(node["width"], _MAX_PHONE_WIDTH)
    return node
