"""The table of prompt pairs, and the share of a cue's effect that patched activations transfer."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import sample_positions
from hedgelens.probing.tokens import get_response_values
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, summarise_statistic

# The values of the column `kind`. A band is a range of layers, as fractions of the model's depth.
ALL_LAYERS, SELF_PATCH, FULL_PATCH = "all_layers", "from_itself", "from_all"
BANDS = {"lower": (0.0, 1 / 3), "middle": (1 / 3, 2 / 3), "upper": (2 / 3, 1.0)}

CHECK_STRIDE = 10  # every tenth pair gets both control patches, and is rerun in other weights

_MAX_PREFIX_TOKENS = 40
_PAIR_COLUMN_TYPES = {
    "pair": np.int64,
    "cue": np.int64,
    "lead_in": np.int64,
    "question": str,
    "text": str,
    "tokens": object,
    "own": bool,
    "arm": np.int64,
    "kind": str,
    "offset": np.int64,
}


@dataclass(frozen=True)
class ShareCurve:
    """The share of a cue's effect that patching transfers, by offset.

    Attributes:
        pairs: The number of prompt pairs.
        effect: The cue's mean effect on the log odds.
        curve: The columns `offset`, `value`, `low` and `high`.
        resamples: The bootstrap shares, shape `(1 + resample_count, offset_count)`.
    """

    pairs: int
    effect: Estimate
    curve: pd.DataFrame
    resamples: np.ndarray

    @property
    def has_clear_effect(self) -> bool:
        """Whether the interval of `effect` is above zero. Otherwise a share is meaningless."""
        return self.effect.is_above(0)

    def at(self, offset: int) -> Estimate:
        """Return the share at `offset`."""
        return self._summarise_offset(self.resamples, offset)

    def less(self, other: ShareCurve, offset: int) -> Estimate:
        """Return the share at `offset` minus that of `other`."""
        return self._summarise_offset(self.resamples - other.resamples, offset)

    def _summarise_offset(self, resamples: np.ndarray, offset: int) -> Estimate:
        offsets = self.curve["offset"].tolist()
        if offset not in offsets:
            return Estimate(why="no activations were patched at this offset")
        return summarise_statistic(resamples[:, offsets.index(offset)].astype(float))


@dataclass(frozen=True)
class PatchingEffect:
    """The result of activation patching for one word choice.

    Attributes:
        pairs: A row per pair and patch, from `compute_log_odds_changes`, with their mean `both`.
        omitted_pair_count: Pairs whose prompts differ in length, or whose prefix is too short.
        overall: The shares over all forced prefixes.
        written: The shares over the prefixes of the design file.
        own: The shares over the prefixes from the model's own responses.
        halves: The shares in each half of the prefixes.
        toward: The shares when the first cue's activations are patched into the second cue's run.
        away: The shares in the opposite direction.
        bands: The share at the nearest offset when only one band of layers is patched.
        self_patch_error: The largest change in log odds from a run's own activations; expected 0.
        full_patch_error: The largest effect that patching all activations leaves; expected 0.
    """

    pairs: pd.DataFrame
    omitted_pair_count: int
    overall: ShareCurve
    written: ShareCurve
    own: ShareCurve
    halves: tuple[ShareCurve, ...]
    toward: ShareCurve
    away: ShareCurve
    bands: dict[str, Estimate]
    self_patch_error: float
    full_patch_error: float


@dataclass(frozen=True)
class WeightsComparison:
    """The shares of a subset of the pairs in two weight types.

    Attributes:
        pair_count: The size of the subset.
        shares: The columns `offset`, `own` (the study's weight type) and `other`.
    """

    pair_count: int
    shares: pd.DataFrame


def build_pair_table(
    responses: pd.DataFrame,
    labels: Labels,
    cues: Sequence[tuple[str, str]],
    written_prefixes: Sequence[tuple[str, str]],
    own_prefix_count: int,
    cues_per_prefix: int,
    offsets: Sequence[int],
    include_bands: bool,
) -> pd.DataFrame:
    """Return a row per prompt pair and patch, with the columns of `_PAIR_COLUMN_TYPES`.

    Args:
        responses: The corpus from which the model's own prefixes are sampled.
        labels: Its events.
        cues: The pairs of cues, which are assigned to prompt pairs in rotation.
        written_prefixes: Pairs of a question and a forced prefix, from the design file.
        own_prefix_count: The most prefixes to sample from `responses`.
        cues_per_prefix: The number of prompt pairs for each prefix.
        offsets: The patched offsets, in ascending order.
        include_bands: Whether each of `BANDS` is also patched alone.
    """
    prefixes: list[tuple] = [(question, text, [], False) for question, text in written_prefixes]
    prefixes += _sample_own_prefixes(responses, labels, own_prefix_count, offsets[-1])
    pairs_per_prefix = min(cues_per_prefix, len(cues))
    rows = []
    for pair_index in range(len(prefixes) * pairs_per_prefix):
        patches = [(ALL_LAYERS, offset) for offset in offsets]
        if include_bands:
            patches += [(band, offsets[0]) for band in BANDS]
        if pair_index % CHECK_STRIDE == 0:
            patches += [(SELF_PATCH, offsets[0]), (FULL_PATCH, 1)]
        cue_index, prefix_index = pair_index % len(cues), pair_index // pairs_per_prefix
        pair_columns = (pair_index, cue_index, prefix_index, *prefixes[prefix_index])
        rows += [(*pair_columns, patch_index, *patch) for patch_index, patch in enumerate(patches)]
    return pd.DataFrame(rows, columns=list(_PAIR_COLUMN_TYPES)).astype(_PAIR_COLUMN_TYPES)


def restore_pair_indices(log_odds: pd.DataFrame, stride: int) -> pd.DataFrame:
    """Return the `log_odds` of every `stride`-th pair, with `pair` as in the pair table."""
    return log_odds.assign(pair=log_odds["pair"] * stride)


def compute_log_odds_changes(pairs: pd.DataFrame, log_odds: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `pairs` that were run, joined to their `log_odds` from `PatchedRuns`.

    `first` and `second` are the unpatched log odds under each cue, and `first_given` and
    `second_given` the patched ones. `effect` is the cue's, and `toward` and `away` are the changes
    from patching in each direction, which both equal `effect` if all of it is transferred.
    """
    by_recipient = log_odds.pivot(index=["pair", "arm"], columns="recipient", values="log_odds")
    by_recipient = by_recipient.reindex(columns=[0, 1]).set_axis(["first", "second"], axis=1)
    by_recipient = by_recipient.reset_index()
    unpatched = by_recipient[by_recipient["arm"] < 0].drop(columns="arm")
    table = pairs.merge(unpatched, on="pair")
    table = table.merge(by_recipient, on=["pair", "arm"], suffixes=("", "_given"))
    return table.assign(
        effect=table["first"] - table["second"],
        toward=table["second_given"] - table["second"],
        away=table["first"] - table["first_given"],
    )


def measure_patching_effect(
    pairs: pd.DataFrame, log_odds: pd.DataFrame, offsets: Sequence[int], seed: int
) -> PatchingEffect:
    """Return the shares at `offsets` for the table `pairs` and its `log_odds`.

    Averaging the two directions cancels any shift that foreign activations cause in both.
    """
    table = compute_log_odds_changes(pairs, log_odds)
    table["both"] = (table["toward"] + table["away"]) / 2
    resampler = _PairResampler(table, offsets, seed)
    all_rows = pd.Series(True, table.index)
    half_indices = table["lead_in"] // 2 % 2

    def compute_max_error(kind: str, expected: pd.Series | float) -> float:
        errors = table[["toward", "away"]].sub(expected, axis=0)[table["kind"] == kind]
        return float(errors.abs().max(axis=None))

    return PatchingEffect(
        pairs=table,
        omitted_pair_count=pairs["pair"].nunique() - table["pair"].nunique(),
        overall=resampler.estimate_shares(all_rows),
        written=resampler.estimate_shares(~table["own"]),
        own=resampler.estimate_shares(table["own"]),
        halves=tuple(resampler.estimate_shares(half_indices == half) for half in (0, 1)),
        toward=resampler.estimate_shares(all_rows, "toward"),
        away=resampler.estimate_shares(all_rows, "away"),
        bands={
            band: summarise_statistic(resampler.resample_share(table["kind"] == band))
            for band in BANDS
        },
        self_patch_error=compute_max_error(SELF_PATCH, 0.0),
        full_patch_error=compute_max_error(FULL_PATCH, table["effect"]),
    )


def compare_weights(
    pairs: pd.DataFrame, study_log_odds: pd.DataFrame, check_log_odds: pd.DataFrame
) -> WeightsComparison:
    """Return the shares in both weight types, over the pairs that `check_log_odds` has."""
    is_shared = pairs["pair"].isin(check_log_odds["pair"]) & (pairs["kind"] == ALL_LAYERS)
    shared_pairs = pairs[is_shared]

    def compute_shares(log_odds: pd.DataFrame) -> pd.Series:
        changes = compute_log_odds_changes(shared_pairs, log_odds)
        totals = changes.groupby("offset")[["toward", "away", "effect"]].sum()
        return (totals["toward"] + totals["away"]) / 2 / totals["effect"]

    shares = {"own": compute_shares(study_log_odds), "other": compute_shares(check_log_odds)}
    return WeightsComparison(shared_pairs["pair"].nunique(), pd.DataFrame(shares).reset_index())


class _PairResampler:
    """A crossed bootstrap: a pair's weight is the product of its cue's and its prefix's."""

    _UNIT_COLUMNS = ("cue", "lead_in")

    def __init__(self, table: pd.DataFrame, offsets: Sequence[int], seed: int) -> None:
        self._table, self._offsets = table, offsets
        self._weights = np.ones((1 + bootstrap.RESAMPLE_COUNT, len(table)))
        if table.empty:
            return
        for seed_offset, column in enumerate(self._UNIT_COLUMNS):
            unit_indices, units = pd.factorize(table[column])
            unit_weights = bootstrap.sample_bootstrap_weights(len(units), 2 * seed + seed_offset)
            self._weights *= unit_weights[:, unit_indices]

    def estimate_shares(self, mask: pd.Series, change_column: str = "both") -> ShareCurve:
        """Return the share at each offset, over the all-layer patches among the rows `mask`."""
        mask = mask & (self._table["kind"] == ALL_LAYERS)
        offset_masks = [mask & (self._table["offset"] == offset) for offset in self._offsets]
        shares = np.column_stack(
            [self.resample_share(offset_mask, change_column) for offset_mask in offset_masks]
        )
        curve = pd.DataFrame({"offset": self._offsets, **bootstrap.compute_interval(shares)})
        pair_mask = offset_masks[0]  # one row of each pair
        effect = summarise_statistic(self._resample_ratio(pair_mask, self._table["effect"], 1))
        return ShareCurve(int(pair_mask.sum()), effect, curve, shares.round(4).astype(np.float32))

    def resample_share(self, mask: pd.Series, change_column: str = "both") -> np.ndarray:
        """Return the total change over the total effect, shape `(1 + resample_count,)`."""
        return self._resample_ratio(mask, self._table[change_column], self._table["effect"])

    def _resample_ratio(
        self, mask: pd.Series, numerator: pd.Series, denominator: pd.Series | int
    ) -> np.ndarray:
        ratio = bootstrap.divide_or_nan(
            self._weights @ (numerator * mask).to_numpy(float),
            self._weights @ (denominator * mask).to_numpy(float),
        )
        unit_count = min(self._table[column][mask].nunique() for column in self._UNIT_COLUMNS)
        return bootstrap.mask_resamples_if_rare(ratio, unit_count)


def _sample_own_prefixes(
    responses: pd.DataFrame, labels: Labels, count: int, min_tokens: int
) -> list[tuple]:
    """Return the question, text, token ids and True for `count` responses up to their first event.

    The responses were generated with no cue, so their prefixes favour neither cue of a pair.
    """
    first_events = labels.hedges.drop_duplicates("response").rename(columns={"position": "target"})
    is_eligible = first_events["target"].between(min_tokens + 1, _MAX_PREFIX_TOKENS + 1)
    is_eligible &= responses["response_start"].to_numpy()[first_events["response"]] == 0
    token_ids = get_response_values(responses, "tokens")
    pieces = get_response_values(responses, "pieces")
    prefixes = []
    for event in sample_positions(first_events[is_eligible], count, labels).itertuples():
        index, length = event.response, event.target - 1
        text = b"".join(pieces[index][:length]).decode(errors="replace")
        prefixes.append((responses["prompt"][index], text, token_ids[index][:length], True))
    return prefixes
