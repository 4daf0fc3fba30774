"""Relate the rows of an activation array to tokens, and detect rows that are one position off.

With "predicts", row i is the activation from which the model predicted token i, as in a generation
loop. With "reads", row i is the activation at token i, as in one forward pass over the text.
"""

from typing import Any, Literal

import numpy as np
import pandas as pd

from hedgelens.errors import InputError

Alignment = Literal["predicts", "reads"]

NO_ROW = -1
# An optional column of a token table: false for a first token that no activation predicted.
HAS_ACTIVATION = "has_activation"
_MIN_ROW_COUNT, _MAX_ROW_COUNT = 64, 1536
_MIN_PIECE_COUNT = 4
_MIN_SIMILARITY, _MIN_SIMILARITY_RATIO, _MIN_STANDARD_ERRORS = 0.1, 2.5, 4


def find_predicting_rows(ids: pd.Series, rows: np.ndarray, alignment: Alignment) -> np.ndarray:
    """Return the array row that predicted each token, or `NO_ROW` if the array has none.

    `ids` has the response id of each token, and `rows` its row number in the input table.
    """
    if alignment == "predicts":
        return rows
    return np.where(ids == ids.shift(), np.roll(rows, 1), NO_ROW)


def check_alignment(
    array: Any, rows: np.ndarray, tokens: pd.DataFrame, alignment: Alignment, source: str
) -> None:
    """Raise `InputError` if the rows of `array` clearly have the other alignment.

    At every layer, activations that have just read the same token resemble each other. The check
    compares that similarity under both alignments. It passes if the evidence is weak, as it is for
    noise, for few tokens, and for a signal that marks only some pieces.

    Args:
        array: Activations, shape `(input_row_count, width)`.
        rows: The row of `array` for each row of `tokens`.
        tokens: A table with the columns `id` and `piece`.
        alignment: The stated alignment.
        source: The name of the array in the error message.
    """
    responses, pieces = pd.factorize(tokens["id"])[0], pd.factorize(tokens["piece"])[0]
    sample = np.flatnonzero(responses[2:] == responses[:-2]) + 1  # tokens with both neighbours
    if len(sample) < _MIN_ROW_COUNT:
        return
    sample = np.sort(np.random.default_rng(0).permutation(sample)[:_MAX_ROW_COUNT])
    similarity = _compute_cosine_similarity(np.asarray(array[rows[sample]], np.float64))

    def match_pairs(values: np.ndarray) -> np.ndarray:
        return values[:, None] == values

    previous, current = pieces[sample - 1], pieces[sample]
    same_previous, same_current = match_pairs(previous), match_pairs(current)
    unrelated = ~match_pairs(responses[sample]) & ~match_pairs(pieces[sample + 1])
    by_previous = _average_by_piece(similarity, unrelated & same_previous & ~same_current, previous)
    by_current = _average_by_piece(similarity, unrelated & same_current & ~same_previous, current)
    if alignment == "predicts":
        stated, other = by_previous, by_current
        other_alignment, meaning = "reads", "has read token i, as in a plain forward pass"
    else:
        stated, other = by_current, by_previous
        other_alignment, meaning = "predicts", "has not read token i, as in a generation loop"
    if _is_clearly_larger(other, stated):
        raise InputError(
            f"{source} is one position off for alignment={alignment!r}: row i {meaning}. Rows are "
            f"{np.median(by_current):.2f} similar where token i is the same, and "
            f"{np.median(by_previous):.2f} where token i - 1 is. Pass "
            f'alignment="{other_alignment}", or put "alignment": "{other_alignment}" in model.json.'
        )


def _compute_cosine_similarity(rows: np.ndarray) -> np.ndarray:
    """Return the pairwise cosine similarity of `rows` after standardizing each column."""
    centered = rows - rows.mean(axis=0)
    scaled = centered / np.maximum(centered.std(axis=0), 1e-30)
    unit = scaled / np.maximum(np.linalg.norm(scaled, axis=1, keepdims=True), 1e-30)
    unit = unit.astype(np.float32)
    return unit @ unit.T


def _average_by_piece(similarity: np.ndarray, pairs: np.ndarray, pieces: np.ndarray) -> np.ndarray:
    """Return the mean `similarity` over `pairs` for each distinct piece that has a pair."""
    totals = np.bincount(pieces, similarity.sum(axis=1, where=pairs))
    counts = np.bincount(pieces, pairs.sum(axis=1))
    return totals[counts > 0] / counts[counts > 0]


def _is_clearly_larger(candidate: np.ndarray, reference: np.ndarray) -> bool:
    if min(len(candidate), len(reference)) < _MIN_PIECE_COUNT:
        return False
    variance = sum(values.var(ddof=1) / len(values) for values in (candidate, reference))
    is_significant = candidate.mean() - reference.mean() > _MIN_STANDARD_ERRORS * np.sqrt(variance)
    threshold = max(_MIN_SIMILARITY, _MIN_SIMILARITY_RATIO * float(np.median(reference)))
    return bool(is_significant and np.median(candidate) > threshold)
