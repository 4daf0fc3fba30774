"""The explorer's file for each response: its tokens, heatmaps, probabilities and rollouts."""

import base64
import codecs
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.probing.labels import Labels
from hedgelens.probing.word_lists import find_hedges
from hedgelens.reporting.explorer.contributions import ExplorerData, RolloutOrigin


def encode_heatmap(heatmap: np.ndarray, labels: Labels, offset_count: int) -> list[str]:
    """Return each response's rows of `heatmap` in base64, with one byte per cell, in percent."""
    padded = np.pad(heatmap, ((0, 0), (0, offset_count - heatmap.shape[1])))
    percentages = (100 * padded).round().astype(np.uint8)
    return [
        base64.b64encode(rows.tobytes()).decode()
        for rows in np.split(percentages, labels.first_rows[1:])
    ]


def build_response_files(
    prompts: Sequence[str],
    pieces: Sequence[Sequence[bytes]],
    labels: Labels,
    encoded_heatmaps: Mapping[str, Sequence[str]],
    data: ExplorerData,
    words: Sequence[str],
) -> Iterator[dict[str, Any]]:
    """Yield the content of each response's file. The scripts depend on its keys.

    Args:
        prompts: The prompt of each response.
        pieces: The tokens of each response.
        labels: The first corpus's labels.
        encoded_heatmaps: The result of `encode_heatmap` by probe key.
        data: What the experiments added.
        words: The event words, which are highlighted in rollouts.
    """
    rollout_cells = _group_rollout_cells(data.rollout_cells)
    rollouts = _group_rollouts(data.rollout_texts, words)
    for response, prompt in enumerate(prompts):
        decoder = codecs.getincrementaldecoder("utf-8")("replace")  # a character can span tokens
        target_probabilities = []
        if data.target_probability is not None:
            target_probabilities = data.target_probability[
                labels.row_responses == response
            ].tolist()
        yield {
            "prompt": prompt,
            "tokens": [decoder.decode(piece) for piece in pieces[response]],
            "hedges": labels.hedges["position"][labels.hedges["response"] == response].tolist(),
            "cells": {key: heatmaps[response] for key, heatmaps in encoded_heatmaps.items()},
            "mass": [_round_probability(value) for value in target_probabilities],
            "truth": rollout_cells.get(response, []),
            "rollouts": rollouts.get(response, {}),
        }


def _round_probability(probability: float) -> float:
    """Round to two significant digits, so that only an exact zero is shown as zero."""
    return float(f"{probability:.2g}")


def _group_rollout_cells(cells: pd.DataFrame | None) -> dict[int, list]:
    """Return `[anchor, offset, probability]` for each distinct cell, by response."""
    cells_by_response = defaultdict(list)
    if cells is not None:
        for cell in cells.drop_duplicates(["response", "anchor", "offset"]).itertuples():
            probability = _round_probability(cell.q)
            cells_by_response[cell.response].append([cell.anchor, cell.offset, probability])
    return cells_by_response


def _group_rollouts(
    texts_by_origin: Mapping[RolloutOrigin, Sequence[bytes]], words: Sequence[str]
) -> dict[int, dict[int, list]]:
    """Return `[temperature, [[count, segments], ...]]` for each origin, by response and anchor."""
    rollouts: dict[int, dict[int, list]] = defaultdict(lambda: defaultdict(list))
    for origin, texts in sorted(texts_by_origin.items()):
        samples = [
            [count, _split_at_events(text.decode(errors="replace"), words)]
            for text, count in Counter(texts).most_common()
        ]
        rollouts[origin.response][origin.anchor].append([origin.temperature, samples])
    return rollouts


def _split_at_events(text: str, words: Sequence[str]) -> list[str]:
    """Return `text` in segments. Those at odd indices are events."""
    boundaries = [0, *itertools.chain.from_iterable(find_hedges(text, words)), len(text)]
    return [text[start:stop] for start, stop in itertools.pairwise(boundaries)]
