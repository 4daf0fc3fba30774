"""Null labels for the probes: placebo word lists, matched to the events by frequency."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np
import pandas as pd

from hedgelens.probing.labels import Labels
from hedgelens.probing.tokens import get_response_values

_CANDIDATE_COUNT = 12
_WORD = re.compile(r"(?<![^\W_]|['’])[^\W\d_]+(?![^\W_])")


def sample_placebo_sets(
    response_table: pd.DataFrame, labels: Labels, excluded_words: Sequence[str], set_count: int
) -> tuple[tuple[str, ...], ...]:
    """Sample `set_count` word lists, with a word of similar frequency for each labelled word."""
    response_pieces = zip(
        get_response_values(response_table, "pieces"), labels.lengths, strict=True
    )
    texts = (
        b"".join(pieces[:length]).decode(errors="replace") for pieces, length in response_pieces
    )
    frequencies = Counter(_WORD.findall(" ".join(texts).lower()))
    vocabulary = sorted(set(frequencies) - set(excluded_words))
    word_counts = np.array([frequencies[word] for word in vocabulary])
    rng = np.random.default_rng(labels.seed)
    word_sets = []
    for _ in range(set_count):
        selected_indices: list[int] = []
        for _, target_count in sorted(Counter(labels.hedges["word"]).items()):
            tie_breakers = rng.random(len(word_counts))
            nearest_indices = np.argsort(np.abs(word_counts - target_count) + tie_breakers)
            candidates = [
                index
                for index in nearest_indices[: _CANDIDATE_COUNT + len(selected_indices)]
                if index not in selected_indices
            ]
            selected_indices += rng.permutation(candidates[:_CANDIDATE_COUNT])[:1].tolist()
        word_sets.append(tuple(vocabulary[index] for index in selected_indices))
    return tuple(word_sets)
