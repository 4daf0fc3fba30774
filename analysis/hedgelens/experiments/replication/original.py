"""The values that the original study reported, read from `paper/reported.toml`."""

import tomllib
from statistics import fmean
from typing import Any

from hedgelens.datasets.textfiles import read_text
from hedgelens.reporting.results import Results

ORIGINAL_MODEL = "Gemma-4-26B"
ORIGINAL_LABEL = f"{ORIGINAL_MODEL}, as reported"
ORIGINAL_LAYER_COUNT = 30
CHANCE = 0.5  # the AUC of an uninformative score


def load_reported_values(results: Results) -> dict[str, Any]:
    """Return the tables of the project's `paper/reported.toml`."""
    return tomllib.loads(read_text(results.paper_directory / "reported.toml"))


def load_reported_auc_curve(results: Results) -> dict[float, float]:
    """Return the reported AUC by offset on the main layer, with a range at its mean offset."""
    reported = load_reported_values(results)["auc_layer_25"]
    curve = {float(offset): auc for offset, auc in reported["by_offset"].items()}
    curve[fmean((7, 10))] = reported["offsets_7_to_10"]
    curve[reported["chance_from"]] = CHANCE
    return curve
