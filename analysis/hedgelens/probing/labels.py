"""Anchors and their labels. Row t of a response is anchor t, which produced token t + 1."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from hedgelens.datasets.groups import resolve_groups
from hedgelens.probing.events import EventSpec, find_events
from hedgelens.probing.logistic import Matrix
from hedgelens.probing.tokens import LACKS_FIRST_ANCHOR
from hedgelens.probing.tokens import get_response_values as get_response_values
from hedgelens.stats import bootstrap
from hedgelens.stats.estimates import Estimate, estimate_proportion


@dataclass(frozen=True)
class Labels:
    """The events of a corpus, with the folds and bootstrap weights that all its probes share."""

    responses: pd.DataFrame  # id, group, first_row, length, cut, ended; any lacks_first_anchor
    hedges: pd.DataFrame  # a row per event: response, position, word
    fold_count: int
    seed: int

    @cached_property
    def lengths(self) -> np.ndarray:
        """Return the anchor count of each response, shape `(response_count,)`."""
        return self.responses["length"].to_numpy()

    @cached_property
    def first_rows(self) -> np.ndarray:
        """Return the first row of each response, shape `(response_count,)`."""
        return self.lengths.cumsum() - self.lengths

    @cached_property
    def row_responses(self) -> np.ndarray:
        """Return the response index of each row, shape `(row_count,)`."""
        return np.arange(len(self.lengths)).repeat(self.lengths)

    @cached_property
    def row_anchors(self) -> np.ndarray:
        """Return the anchor of each row within its response, shape `(row_count,)`."""
        return np.arange(len(self.row_responses)) - self.first_rows[self.row_responses]

    @cached_property
    def stored_rows(self) -> np.ndarray:
        """Return each row's index in the stored arrays, which include truncated tokens."""
        return self.responses["first_row"].to_numpy()[self.row_responses] + self.row_anchors

    @cached_property
    def response_groups(self) -> np.ndarray:
        """Return the group index of each response, shape `(response_count,)`."""
        return pd.factorize(self.responses["group"])[0]

    @cached_property
    def row_groups(self) -> np.ndarray:
        """Return the group index of each row, shape `(row_count,)`."""
        return self.response_groups[self.row_responses]

    @property
    def group_count(self) -> int:
        """Return the number of groups."""
        return int(self.response_groups.max()) + 1

    @cached_property
    def group_order(self) -> np.ndarray:
        """Return each group's rank in the label-independent permutation that assigns folds."""
        return np.random.default_rng(self.seed).permutation(self.group_count)

    @cached_property
    def row_folds(self) -> np.ndarray:
        """Return the cross-validation fold index of each row, shape `(row_count,)`."""
        return self.group_order[self.row_groups] % self.fold_count

    @cached_property
    def bootstrap_weights(self) -> np.ndarray:
        """Return the bootstrap weights, shape `(1 + resample_count, group_count)`."""
        return bootstrap.sample_bootstrap_weights(self.group_count, self.seed)

    def select_anchor_rows(self, rows: Matrix) -> Matrix:
        """Select the anchors from `rows`, which has a row per stored token or per anchor."""
        if rows.shape[0] == len(self.row_responses):
            return rows
        return rows[self.stored_rows]

    def shift_by_offsets(self, values: np.ndarray, offsets: Sequence[int]) -> np.ndarray:
        """Shift per-row `values` so that cell (t, k) is that of the anchor of position t + k.

        The result has shape `(row_count, len(offsets))`, and is NaN past the end of a response.
        """
        remaining_counts = self.lengths[self.row_responses] - self.row_anchors
        columns = [
            np.where(offset <= remaining_counts, np.roll(values, 1 - offset), np.nan)
            for offset in offsets
        ]
        return np.column_stack(columns).astype(np.float32)

    def get_event_rows(self, events: pd.DataFrame) -> np.ndarray:
        """Return the row that produced each `position` of each `response` in `events`."""
        return self.first_rows[events["response"]] + events["position"].to_numpy() - 1

    def build_label_matrix(self, offsets: Sequence[int]) -> np.ndarray:
        """Return whether position t + k is an event, shape `(row_count, len(offsets))`.

        A cell is 1, 0, or NaN past the end of the response and at an anchor with no activation.
        """
        produces_event = np.zeros(len(self.row_responses), np.float32)
        produces_event[self.get_event_rows(self.hedges)] = 1
        Y = self.shift_by_offsets(produces_event, offsets)
        if LACKS_FIRST_ANCHOR in self.responses:
            lacks_first_anchor = self.responses[LACKS_FIRST_ANCHOR].to_numpy()[self.row_responses]
            Y[lacks_first_anchor & (self.row_anchors == 0)] = np.nan
        return Y

    def compute_sum(self, responses: ArrayLike, values: ArrayLike = 1) -> np.ndarray:
        """Return the bootstrap sum of `values`, whose response indices are `responses`."""
        return bootstrap.compute_weighted_sum(
            self.bootstrap_weights, self._get_groups(responses), values
        )

    def compute_mean(self, responses: ArrayLike, values: ArrayLike) -> np.ndarray:
        """Return the bootstrap mean of `values`, omitting NaN, given their `responses`."""
        numbers = np.asarray(values, float)
        is_defined = ~np.isnan(numbers)
        groups = self._get_groups(responses)
        return bootstrap.compute_weighted_mean(
            self.bootstrap_weights, groups[is_defined], numbers[is_defined]
        )

    def estimate_proportion(self, responses: ArrayLike, outcomes: ArrayLike) -> Estimate:
        """Estimate the proportion of true `outcomes`, whose response indices are `responses`."""
        return estimate_proportion(self.compute_mean(responses, outcomes), np.size(outcomes))

    def mask_resamples_if_rare(self, statistic: np.ndarray, responses: ArrayLike) -> np.ndarray:
        """Set the resamples of `statistic` to NaN if `responses` come from too few groups."""
        return bootstrap.mask_resamples_if_rare(
            statistic, len(np.unique(self._get_groups(responses)))
        )

    def truncate_responses(self, lengths: np.ndarray) -> Labels:
        """Return these labels with each response truncated to its entry in `lengths`."""
        is_retained = self.hedges["position"] <= lengths[self.hedges["response"]]
        ended = self.responses["ended"] & (lengths == self.lengths)
        return replace(
            self,
            responses=self.responses.assign(length=lengths, ended=ended),
            hedges=self.hedges[is_retained].reset_index(drop=True),
        )

    def _get_groups(self, responses: ArrayLike) -> np.ndarray:
        return self.response_groups[np.asarray(responses, int)]


def build_labels(
    response_table: pd.DataFrame,
    event_spec: EventSpec,
    cut_at_repeat: int | None,
    fold_count: int,
    seed: int,
) -> Labels:
    """Label the events of `event_spec` in `response_table`.

    With `cut_at_repeat`, a response is truncated before its first repeated n-gram of that length.
    """
    token_lists = get_response_values(response_table, "tokens")
    full_lengths = lengths = np.array([len(tokens) for tokens in token_lists])
    if cut_at_repeat:
        lengths = np.array(
            [count_tokens_before_repeat(tokens, cut_at_repeat) for tokens in token_lists]
        )
    responses = response_table.filter(["id", LACKS_FIRST_ANCHOR]).assign(
        group=_merge_duplicate_groups(response_table),
        first_row=full_lengths.cumsum() - full_lengths,
        length=full_lengths,
        cut=lengths < full_lengths,
        ended=response_table["ended"],
    )
    events = find_events(response_table, event_spec)
    return Labels(responses, events, fold_count, seed).truncate_responses(lengths)


def _merge_duplicate_groups(response_table: pd.DataFrame) -> pd.Series:
    """Return each response's group, after merging those of identical responses with no prompt.

    Such responses may be copies with identical activations, which must not span two folds.
    """
    groups, lacks_prompt = response_table["group"], response_table["prompt"] == ""
    if not lacks_prompt.any():
        return groups
    texts = response_table["pieces"].map(lambda pieces: b"".join(pieces).hex())
    return resolve_groups(groups, response_table["id"], texts.where(lacks_prompt, ""))


def count_tokens_before_repeat(tokens: Sequence[int], ngram_length: int) -> int:
    """Count the `tokens` before the first n-gram of `ngram_length` that repeats an earlier one."""
    seen_ngrams = set()
    for start in range(len(tokens) - ngram_length + 1):
        ngram = tuple(tokens[start : start + ngram_length])
        if ngram in seen_ngrams:
            return start
        seen_ngrams.add(ngram)
    return len(tokens)


def truncate_after_first_event(labels: Labels) -> Labels:
    """Truncate each response after its first event."""
    first_events, lengths = labels.hedges.drop_duplicates("response"), labels.lengths.copy()
    lengths[first_events["response"]] = first_events["position"]
    return labels.truncate_responses(lengths)


def select_half(labels: Labels, half: int) -> Labels:
    """Keep half 0 or 1 of each fold's groups. The other responses get length 0."""
    half_indices = labels.group_order[labels.response_groups] // labels.fold_count % 2
    return labels.truncate_responses(np.where(half_indices == half, labels.lengths, 0))


def list_offsets(max_offset: int) -> range:
    """Return the offsets 1 to `max_offset`, inclusive."""
    return range(1, max_offset + 1)
