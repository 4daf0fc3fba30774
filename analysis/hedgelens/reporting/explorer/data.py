"""Writing the explorer's files: an index, the responses, the event lists, and experiments' own.

A project keeps its own copy of the scripts, so the file names and JSON keys are a stored format.
"""

import json
import shutil
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.config.study_schema import HEATMAP_FLOOR
from hedgelens.pipeline.probe_stages import build_first_dataset
from hedgelens.probing.labels import Labels
from hedgelens.probing.tokens import get_response_values
from hedgelens.reporting import charts
from hedgelens.reporting.detector_text import describe_cell_rules
from hedgelens.reporting.explorer.contributions import ExplorerData
from hedgelens.reporting.explorer.events import count_reported_events, list_event_kinds, list_events
from hedgelens.reporting.explorer.responses import build_response_files, encode_heatmap
from hedgelens.reporting.files import FIGURES_DIRECTORY, write_file
from hedgelens.reporting.probe_views import ProbeView, collect_probe_views
from hedgelens.reporting.results import Results

_THRESHOLDS = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 0.9)


def write_explorer_data(results: Results) -> None:
    """Replace `figures/explorer/`. The files are scripts, since a `file:` page cannot fetch."""
    directory = results.paper_directory / FIGURES_DIRECTORY / "explorer"
    shutil.rmtree(directory, ignore_errors=True)  # or another study's responses would be published
    for name, content in build_explorer_files(results):
        text = json.dumps(content, separators=(",", ":"), allow_nan=False)
        write_file(directory / f"{name}.js", f'received("{name}",{text})'.encode())


def build_explorer_files(results: Results) -> Iterator[tuple[str, Any]]:
    """Yield the name and the JSON content of each file."""
    data = ExplorerData()
    for experiment in results.experiments:
        experiment.add_explorer_data(results, data)
    dataset, views = build_first_dataset(results.context), collect_probe_views(results)
    responses, labels = results.read(dataset.corpus), results.read(dataset.labels)
    pieces = get_response_values(responses, "pieces")
    thresholds = sorted({*_THRESHOLDS, results.study.diagonals.threshold})

    encoded_heatmaps, offset_count = {}, results.study.probes.offsets
    for key, view in views.items():
        heatmap = view.load_heatmap(results)
        encoded_heatmaps[key] = encode_heatmap(heatmap, view.load_labels(results), offset_count)
        for threshold_index, threshold in enumerate(thresholds):
            events = list_events(results, view, heatmap, threshold, data.event_lists, pieces)
            yield f"events-{key}-{threshold_index}", events

    prompts, words = responses["prompt"].tolist(), results.event_words
    contents = build_response_files(prompts, pieces, labels, encoded_heatmaps, data, words)
    for response, content in enumerate(contents):
        yield f"answer-{response}", content
    yield from data.files.items()
    yield "index", _build_index(results, responses, labels, views, data, thresholds)


def _build_index(
    results: Results,
    responses: pd.DataFrame,
    labels: Labels,
    views: Mapping[str, ProbeView],
    data: ExplorerData,
    thresholds: list[float],
) -> dict[str, Any]:
    detector, target = results.study.diagonals, results.target
    event_counts = np.bincount(labels.hedges["response"], minlength=len(responses))
    return {
        **dict.fromkeys(data.files, True),  # tells a panel that its file exists
        "words": {
            "hedge": target.name,
            "hedges": target.plural,
            "a_hedge": target.with_article,
            "model": results.model,
            "cell_rules": describe_cell_rules(detector),
            **detector.model_dump(include={"threshold", "hit_within", "near_within", "min_length"}),
            **data.placeholders,
        },
        "responses": [
            {
                "id": response.id,
                "prompt": textwrap.shorten(response.prompt[:200], 80, placeholder="…"),
                "hedges": int(event_count),
            }
            for response, event_count in zip(responses.itertuples(), event_counts, strict=True)
        ],
        "probes": [
            {
                "key": key,
                "name": view.name,
                "colour": view.colour,
                "totals": count_reported_events(results, view),
            }
            for key, view in views.items()
        ],
        "kinds": list_event_kinds(results, data.event_lists),
        "example": data.example._asdict() if data.example else None,
        "threshold": detector.threshold,
        "thresholds": thresholds,
        "offsets": results.study.probes.offsets,
        "floor": HEATMAP_FLOOR,
        "hedgeColour": charts.EVENT_COLOUR,
        "grounded": data.target_probability is not None,
        "hasRollouts": bool(data.rollout_texts),
    }
