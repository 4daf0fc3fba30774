"""Validate an activation array against its tokens, and index it by the token that it predicted."""

from functools import cached_property
from typing import Any

import numpy as np

from hedgelens.datasets.activations.alignment import NO_ROW, check_alignment, find_predicting_rows
from hedgelens.datasets.activations.token_tables import TokenTable
from hedgelens.errors import InputError
from hedgelens.progress import log_once

CHUNK_ROW_COUNT = 4096


class AlignedActivations:
    """A read-only view of `array` in which row i predicted token i.

    A token that no row of `array` predicted gets the mean row, which carries no information.
    """

    def __init__(self, array: np.ndarray, rows: np.ndarray) -> None:
        self._array, self._rows = array, rows
        self.shape = (len(rows), array.shape[1])

    def __getitem__(self, indices: np.ndarray | slice) -> np.ndarray:
        rows = self._rows[indices]
        values = np.asarray(self._array[rows], np.float32)
        if (rows == NO_ROW).any():
            values[rows == NO_ROW] = self._mean_row
        return values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    @cached_property
    def _mean_row(self) -> np.ndarray:
        rows = self._rows[self._rows != NO_ROW]
        total = np.zeros(self.shape[1])
        for start in range(0, len(rows), CHUNK_ROW_COUNT):
            chunk = self._array[rows[start : start + CHUNK_ROW_COUNT]]
            total += chunk.astype(np.float32).sum(axis=0, dtype=np.float64)
        return total / max(len(rows), 1)


Activations = np.ndarray | AlignedActivations


def reshape_to_matrix(array: np.ndarray, table: TokenTable, source: str) -> np.ndarray:
    """Return `array` with shape `(input_row_count, width)`, or raise `InputError`.

    Axes of length 1 are dropped. A batch of shape `(response_count, length, width)` is flattened
    if the table has `length` rows for each response.
    """
    if array.ndim < 2 or not array.shape[-1] or sum(size != 1 for size in array.shape[:-1]) > 2:
        raise InputError(f"{source} has shape {list(array.shape)}; expected shape [tokens, width].")
    leading_shape = [size for size in array.shape[:-1] if size != 1]
    lengths = table.input_lengths
    if len(leading_shape) == 2:
        response_count, length = leading_shape
        if len(lengths) != response_count or (lengths != length).any():
            raise InputError(
                f"{source} has shape {list(array.shape)}; expected shape [tokens, width], with "
                f"{lengths.sum():,} tokens. For a padded batch [responses, length, width], the "
                "tokens must include the padding, which shows the side that was padded."
            )
    matrix = array if array.ndim == 2 else array.reshape(-1, array.shape[-1])
    if len(matrix) != lengths.sum():
        raise InputError(
            f"{source} has {len(matrix):,} rows for {lengths.sum():,} tokens; expected one row "
            "per token."
        )
    return matrix


def align_activations(
    array: np.ndarray, table: TokenTable, source: str, verify_alignment: bool = True
) -> Activations:
    """Validate `array`, and return it with shape `(token_count, width)`, without copying.

    Args:
        array: Activations with a row for each input row of `table`.
        table: The tokens, and the alignment of `array`.
        source: The name of the array in error messages.
        verify_alignment: Whether to test the rows against the stated alignment.

    Returns:
        Rows in which row i predicted token i of `table.tokens`.
    """
    matrix, tokens = reshape_to_matrix(array, table, source), table.tokens
    _check_is_finite(matrix, table, source)
    if verify_alignment:
        check_alignment(matrix, table.input_rows, tokens, table.alignment, source)
    if table.alignment == "predicts" and len(tokens) == len(matrix):
        return matrix
    rows = find_predicting_rows(tokens["id"], table.input_rows, table.alignment)
    if missing_count := (tokens["in_response"] & (rows == NO_ROW)).sum():
        log_once(
            f"No row predicted the first token of {missing_count} responses, so their first "
            "anchor is not fitted or scored. To include it, start each response with the prompt's "
            "last token and its row, with in_response false."
        )
    return AlignedActivations(matrix, rows)


def _check_is_finite(matrix: np.ndarray, table: TokenTable, source: str) -> None:
    for start in range(0, len(table.input_rows), CHUNK_ROW_COUNT):
        rows = table.input_rows[start : start + CHUNK_ROW_COUNT]
        with np.errstate(over="ignore", invalid="ignore"):
            is_finite = np.isfinite(matrix[rows].astype(np.float32, copy=False)).all(axis=1)
        if not is_finite.all():
            index = start + int(is_finite.argmin())
            token = table.tokens.iloc[index]
            raise InputError(
                f"{source} has a NaN or an infinity in row {table.input_rows[index]}, which is "
                f"position {token['position']} of {token['id']}."
            )
