"""A corpus's heatmaps, shape `(row_count, offset_count)`, in the detector's sparse form."""

import numpy as np
import pandas as pd
from scipy.special import expit

from hedgelens.config.study_schema import HEATMAP_FLOOR
from hedgelens.probing.labels import Labels

# Rounding to this grid is far below a probe's own error, and halves the compressed size.
_STEPS_PER_LOGIT = 512


def build_sparse_heatmap(logits: np.ndarray) -> pd.DataFrame:
    """Return the `row`, `offset` and probability `p` of each cell of `logits` with p >= FLOOR."""
    probabilities = expit(np.round(np.asarray(logits) * _STEPS_PER_LOGIT) / _STEPS_PER_LOGIT)
    rows, columns = np.nonzero(probabilities >= HEATMAP_FLOOR)
    cells = {"row": rows.astype(np.int32), "offset": (columns + 1).astype(np.int16)}
    return pd.DataFrame({**cells, "p": probabilities[rows, columns]})


def build_dense_heatmap(cells: pd.DataFrame, row_count: int) -> np.ndarray:
    """Convert sparse `cells` to an array of shape `(row_count, largest offset in cells)`.

    Omitted cells are 0, which does not change the diagonals.
    """
    heatmap = np.zeros((row_count, cells["offset"].to_numpy().max(initial=1)), np.float32)
    heatmap[cells["row"], cells["offset"] - 1] = cells["p"]
    return heatmap


def build_rate_matched_heatmap(
    logits: np.ndarray, other: pd.DataFrame, labels: Labels
) -> pd.DataFrame:
    """Give each fold's top cells of `logits` that fold's probabilities in the heatmap `other`.

    The two sparse heatmaps then exceed any threshold equally often.
    """
    logits, other_folds = np.asarray(logits), labels.row_folds[other["row"]]
    fold_cells = []
    for fold in range(labels.fold_count):
        fold_rows = np.flatnonzero(labels.row_folds == fold)
        probabilities = np.sort(other["p"][other_folds == fold])[::-1]
        order = np.argsort(-logits[fold_rows], axis=None, kind="stable")[: len(probabilities)]
        rows, columns = np.divmod(order, logits.shape[1])
        cells = {"row": fold_rows[rows], "offset": columns + 1, "p": probabilities}
        fold_cells.append(pd.DataFrame(cells).astype(other.dtypes))
    return pd.concat(fold_cells, ignore_index=True).sort_values(["row", "offset"])
