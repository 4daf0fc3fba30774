"""Diagonals: runs of active heatmap cells that predict the same target position."""

from typing import Annotated, Any

import numpy as np
import pandas as pd
from pydantic import AfterValidator, NonNegativeInt, PositiveInt

from hedgelens.arguments import validate_arguments


def mask_active_cells(heatmap: np.ndarray, threshold: float, peaks_only: bool) -> np.ndarray:
    """Return the mask of active cells: those above `threshold`.

    With `peaks_only`, a cell must also be a local maximum along the offset axis. A missing or NaN
    neighbour counts as lower.
    """
    is_active = heatmap > threshold
    if peaks_only:
        is_active[:, 1:] &= ~(heatmap[:, 1:] < heatmap[:, :-1])
        is_active[:, :-1] &= ~(heatmap[:, :-1] < heatmap[:, 1:])
    return is_active


def trace_diagonals(
    is_active: np.ndarray, min_length: int, max_gaps: int
) -> list[tuple[int, list[int]]]:
    """Return each diagonal's target and the anchors of its active cells, ordered by first cell.

    A run starts at the earliest active cell that is in no earlier run, and skips up to `max_gaps`
    single inactive cells. Runs with fewer than `min_length` active cells are dropped.
    """
    anchors, columns = np.nonzero(is_active)
    runs: list[tuple[int, list[int]]] = []
    latest_run_by_target: dict[int, list[int]] = {}
    for anchor, target in zip(anchors.tolist(), (anchors + columns + 1).tolist(), strict=True):
        run = latest_run_by_target.get(target)
        if run and anchor - run[-1] <= 2 and anchor - run[0] - len(run) <= max_gaps:
            run.append(anchor)
        else:
            latest_run_by_target[target] = [anchor]
            runs.append((target, latest_run_by_target[target]))
    return [(target, run) for target, run in runs if len(run) >= min_length]


def _validate_heatmap(values: Any) -> np.ndarray:
    heatmap = np.asarray(values)
    if heatmap.ndim != 2 or heatmap.dtype.kind not in "biuf":
        raise ValueError(
            f"it must be numbers of shape [anchors, offsets], and is {heatmap.dtype} of shape "
            f"{list(heatmap.shape)}"
        )
    return heatmap


@validate_arguments
def find_diagonals(
    heatmap: Annotated[Any, AfterValidator(_validate_heatmap)],
    threshold: float = 0.15,
    min_length: PositiveInt = 3,
    peaks_only: bool = True,
    max_gaps: NonNegativeInt = 0,
) -> pd.DataFrame:
    """Find the diagonals of one response's heatmap.

    Args:
        heatmap: Shape `(anchor_count, offset_count)`. Cell `[t, k - 1]` is the probability of an
            event at position t + k.
        threshold: A cell is active if it is above this probability.
        min_length: The least number of active cells in a diagonal.
        peaks_only: Whether an active cell must be a local maximum along the offset axis.
        max_gaps: The number of single inactive cells that a diagonal may skip.

    Returns:
        A row per diagonal: its first cell's `anchor` and `offset`, its `length` and its `target`.
    """
    runs = trace_diagonals(mask_active_cells(heatmap, threshold, peaks_only), min_length, max_gaps)
    rows = [(run[0], target - run[0], len(run), target) for target, run in runs]
    return pd.DataFrame(rows, columns=["anchor", "offset", "length", "target"], dtype=np.int64)
