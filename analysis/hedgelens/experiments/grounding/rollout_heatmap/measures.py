"""The cells of the rollout heatmap, and their comparison with the probes' predictions."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import expit

from hedgelens.experiments.grounding.rollout_heatmap.positions import (
    POSITION_KINDS,
    SampledPositions,
)
from hedgelens.inference.rollouts import RolloutTables
from hedgelens.pipeline.continuations import read_continuations
from hedgelens.probing.labels import Labels
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic

_CELL_DTYPES = {
    "site": np.int32,
    "response": np.int32,
    "anchor": np.int32,
    "offset": np.int32,
    "target": np.int32,
    "q": np.float32,
    "error": np.float32,
    "near": np.float32,
}


@dataclass(frozen=True)
class KindSummary:
    """Means over the positions of one kind, each at the cell of its anchor and target.

    Attributes:
        position_count: The number of positions.
        offset: Their median offset.
        q: The rollout probability of an event at the target.
        near: The rollout probability of an event near the target.
        direct: The untuned probe's probability.
        recursive: The rate-capped recursive probe's probability.
    """

    position_count: int
    offset: float
    q: Estimate
    near: Estimate
    direct: Estimate
    recursive: Estimate


@dataclass(frozen=True)
class PairedComparison:
    """Positions against others at the same offsets, in the probability of an event near the target.

    Attributes:
        pairs: The number of pairs.
        ratio: The ratio of the two mean probabilities.
        difference: Their difference.
        balance: The mean difference in the anchor, and in each predictor's logit.
    """

    pairs: int
    ratio: Estimate
    difference: Estimate
    balance: dict[str, Estimate]


@dataclass(frozen=True)
class RolloutComparison:
    """The rollout heatmap beside the predictors.

    Attributes:
        cells: The columns of `compute_heatmap_cells`, and each predictor's logit.
        sites: A row per sampled position, joined to the cell of its anchor and target.
        kinds: The summary of each kind of position.
        correlation: Spearman's correlation of each predictor with `q`, from offset 2.
        recursive: Recursive-only cancellations against their controls.
        cancellation: Cancellations against their controls.
        cancellation_to_hedge: Cancellations against written events.
    """

    cells: pd.DataFrame
    sites: pd.DataFrame
    kinds: dict[str, KindSummary]
    correlation: dict[str, Estimate]
    recursive: PairedComparison
    cancellation: PairedComparison
    cancellation_to_hedge: PairedComparison


def compute_heatmap_cells(
    rollouts: RolloutTables,
    token_scores: pd.DataFrame,
    responses: pd.DataFrame,
    words: Sequence[str],
    within: int,
) -> pd.DataFrame:
    """Return a row per sampled position, anchor and offset, with its rollout probabilities.

    Args:
        rollouts: Rollouts that end `within` tokens past their last target, which also lets a word
            that starts at that target be completed.
        token_scores: A row per token of `rollouts`.
        responses: The corpus that they continue.
        words: The words that are events.
        within: The radius of the window around a target, in tokens.

    Returns:
        `site` (the position's index), `response`, `anchor`, `offset` and `target`; the probability
        `q` of an event at the target, with its standard `error`; and the probability `near` of an
        event after the anchor and inside the window.
    """
    rows = []
    for spec, continuations in read_continuations(rollouts, token_scores, responses, words):
        estimates, anchor = continuations.estimate_probabilities(), continuations.anchor
        means = estimates.mean(axis=0)
        errors = estimates.std(axis=0, ddof=1) / np.sqrt(len(estimates))
        for offset in range(1, len(means) - within + 1):
            target = anchor + offset
            near = continuations.estimate_window_probability(
                target - within, target + within
            ).mean()
            cell = spec["site"], spec["response"], anchor, offset, target
            rows.append((*cell, means[offset - 1], errors[offset - 1], near))
    cells = pd.DataFrame(rows, columns=list(_CELL_DTYPES)).astype(_CELL_DTYPES)
    return cells.assign(q=cells["q"].clip(0, 1), near=cells["near"].clip(0, 1))


def compare_with_rollouts(
    cells: pd.DataFrame,
    positions: SampledPositions,
    predictor_scores: dict[str, np.ndarray],
    labels: Labels,
) -> RolloutComparison:
    """Compare the heatmap `cells` at `positions` with `predictor_scores`, and kinds with controls.

    `predictor_scores` holds the "direct", "recursive" and "ngrams" logits of the rows of `labels`,
    each of shape `(row_count, offset_count)`.
    """
    cells = cells[cells["offset"] <= predictor_scores["direct"].shape[1]]
    rows = labels.first_rows[cells["response"]] + cells["anchor"].to_numpy()
    columns = cells["offset"] - 1
    cells = cells.assign(
        **{name: scores[rows, columns] for name, scores in predictor_scores.items()}
    )
    position_cells = positions.sites.reset_index(names="site").merge(cells)
    cells_by_kind = {
        kind: position_cells[position_cells["kind"] == kind].set_index("pair")
        for kind in POSITION_KINDS
    }

    def compare_kinds(kind: str, other_kind: str) -> PairedComparison:
        balance_columns = ["anchor", *predictor_scores]
        return _compare_pairs(
            cells_by_kind[kind], cells_by_kind[other_kind], balance_columns, labels
        )

    lookahead_cells = cells[cells["offset"] > 1].drop_duplicates(["response", "anchor", "offset"])
    return RolloutComparison(
        cells=cells,
        sites=position_cells,
        kinds={kind: _summarise_kind(table, labels) for kind, table in cells_by_kind.items()},
        correlation={
            name: _estimate_rank_correlation(lookahead_cells, name, labels)
            for name in predictor_scores
        },
        recursive=compare_kinds("recursive", "control"),
        cancellation=compare_kinds("cancellation", "cancellation_control"),
        cancellation_to_hedge=compare_kinds("cancellation", "cancellation_hedge"),
    )


def _summarise_kind(cells: pd.DataFrame, labels: Labels) -> KindSummary:
    def estimate_mean(values: pd.Series) -> Estimate:
        return summarise_statistic(labels.compute_mean(cells["response"], values))

    return KindSummary(
        position_count=len(cells),
        offset=cells["offset"].median(),
        q=estimate_mean(cells["q"]),
        near=estimate_mean(cells["near"]),
        direct=estimate_mean(expit(cells["direct"])),
        recursive=estimate_mean(expit(cells["recursive"])),
    )


def _compare_pairs(
    cells: pd.DataFrame, other_cells: pd.DataFrame, balance_columns: Sequence[str], labels: Labels
) -> PairedComparison:
    """Compare rows that share an index. A pair is resampled with the response in `cells`."""
    cells, other_cells = cells.align(other_cells, "inner", axis=0)

    def compute_means(column: str) -> tuple[np.ndarray, np.ndarray]:
        return (
            labels.compute_mean(cells["response"], cells[column]),
            labels.compute_mean(cells["response"], other_cells[column]),
        )

    def estimate_difference(column: str) -> Estimate:
        return summarise_statistic(np.subtract(*compute_means(column)))

    return PairedComparison(
        pairs=len(cells),
        ratio=summarise_statistic(bootstrap.divide_or_nan(*compute_means("near"))),
        difference=estimate_difference("near"),
        balance={column: estimate_difference(column) for column in balance_columns},
    )


def _estimate_rank_correlation(cells: pd.DataFrame, column: str, labels: Labels) -> Estimate:
    """Estimate Spearman's correlation of `column` with `q`. Resamples reuse the full ranks."""
    x, y = (cells[name].rank(pct=True).to_numpy() for name in (column, "q"))
    mean_x, mean_y, mean_xx, mean_yy, mean_xy = (
        labels.compute_mean(cells["response"], values) for values in (x, y, x * x, y * y, x * y)
    )
    variance_product = ((mean_xx - mean_x**2) * (mean_yy - mean_y**2)).clip(min=0)
    covariance = mean_xy - mean_x * mean_y
    return summarise_statistic(bootstrap.divide_or_nan(covariance, np.sqrt(variance_product)))
