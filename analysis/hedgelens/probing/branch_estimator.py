"""The model's own probability of an event ahead, from a stored response and branches off it.

A continuation at temperature 1 from anchor t either follows the stored tokens, or first departs
from them at an anchor u >= t. The probability of reaching u is known, so only departures are
sampled. With p(u) the probability of the stored token, anchor u has `branch_count * (1 - p(u))`
branches, rounded at random, whose first token is drawn from the other tokens. Each has the weight
`1 / branch_count`, and serves every earlier anchor too. The anchor after the last token has p = 0.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from hedgelens.probing.events import EventSpec, find_event_positions

_WORD_CONTEXT_TOKENS = 40  # tokens before a word that can affect whether it is an event


class TargetScores(NamedTuple):
    """The total probability of a word list's target tokens, and whether the token is one."""

    probability: np.ndarray
    is_target: np.ndarray


@dataclass(frozen=True)
class BranchedResponse:
    """One stored response, and its branches.

    Attributes:
        pieces: The stored tokens.
        stored_probabilities: The probability of each, shape `(token_count,)`.
        branch_count: The number of branches of an anchor whose stored token has probability 0.
        branch_length: The number of tokens of a branch that does not end.
        branch_anchors: The anchor of each branch, from 0 to `token_count`.
        branch_pieces: The tokens of each branch.
        stored_scores: By word list, arrays of shape `(token_count,)`.
        branch_scores: By word list, arrays of shape `(len(branch_anchors), branch_length)`. They
            include the step at which a branch ends, and are zero after it.
    """

    pieces: Sequence[bytes]
    stored_probabilities: np.ndarray
    branch_count: int
    branch_length: int
    branch_anchors: np.ndarray
    branch_pieces: Sequence[Sequence[bytes]]
    stored_scores: dict[tuple[str, ...], TargetScores]
    branch_scores: dict[tuple[str, ...], TargetScores]


class ProbabilityEstimates(NamedTuple):
    """Unbiased estimates, which may lie outside [0, 1], and their standard errors."""

    probability: np.ndarray
    standard_error: np.ndarray


def draw_branch_counts(
    stored_probabilities: np.ndarray, branch_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the number of branches of each anchor, shape `(token_count + 1,)`."""
    expected_counts = branch_count * (1 - np.append(stored_probabilities, 0.0))
    return np.floor(expected_counts + rng.random(len(expected_counts))).astype(int)


def mark_events(
    pieces: Sequence[bytes], positions: range, event_spec: EventSpec, lookahead: int
) -> list[bool]:
    """Return whether an event starts at each of `positions`, given `lookahead` further tokens."""
    marks = []
    for position in positions:
        if not 1 <= position <= len(pieces):
            marks.append(False)
            continue
        start = 0 if event_spec.pattern else max(position - 1 - _WORD_CONTEXT_TOKENS, 0)
        found_positions = find_event_positions(pieces[start : position + lookahead], event_spec)
        marks.append(position - start in found_positions)
    return marks


class BranchEstimator:
    """Estimates, at every anchor of `response`, the probability of the events of `event_spec`.

    An event is at its first token, and is matched on the text up to `lookahead` tokens after that.
    Offsets may be at most `response.branch_length - lookahead`.

    If `response` has scores for `event_spec.words`, a target token counts by its probability and
    not by whether it was sampled. That is a control variate: it lowers the variance and adds no
    bias. Every other event counts when it is sampled.
    """

    def __init__(self, response: BranchedResponse, event_spec: EventSpec, lookahead: int) -> None:
        self.response, self._lookahead = response, lookahead
        self.max_offset = response.branch_length - lookahead
        token_count, anchors = len(response.pieces), response.branch_anchors
        # Axis 0 of both arrays: is an event, is a target token, the target probability. Stored
        # values are indexed by position. A branch's start `lookahead` tokens before its own first.
        self._stored_values = np.zeros((3, token_count + response.branch_length + 1))
        self._branch_values = np.zeros((3, len(anchors), lookahead + response.branch_length))
        stored_columns = slice(1, token_count + 1)
        self._stored_values[0, stored_columns] = mark_events(
            response.pieces, range(1, token_count + 1), event_spec, lookahead
        )
        for index, anchor in enumerate(anchors.tolist()):
            pieces = [*response.pieces[:anchor], *response.branch_pieces[index]]
            positions = range(anchor + 1 - lookahead, anchor + self.max_offset + 1)
            marks = mark_events(pieces, positions, event_spec, lookahead)
            self._branch_values[0, index, : len(marks)] = marks
        if event_spec.words in response.stored_scores:
            stored = response.stored_scores[event_spec.words]
            branch = response.branch_scores[event_spec.words]
            self._stored_values[1:, stored_columns] = stored.is_target, stored.probability
            self._branch_values[1:, :, lookahead:] = branch.is_target, branch.probability
            positions_before = (anchors[:, None] + np.arange(1 - lookahead, 1)).clip(min=0)
            self._branch_values[1:, :, :lookahead] = self._stored_values[1:, positions_before]

    def estimate_heatmap(self) -> ProbabilityEstimates:
        """Estimate an event at exactly each offset, with shape `(token_count, max_offset)`."""
        columns = [self.estimate_window(offset, offset) for offset in range(1, self.max_offset + 1)]
        return ProbabilityEstimates(*np.stack(columns, axis=-1))

    def estimate_window(self, first_offset: int, last_offset: int) -> ProbabilityEstimates:
        """Estimate any event in an inclusive range of offsets, with shape `(token_count,)`."""
        if not 1 <= first_offset <= last_offset <= self.max_offset:
            raise ValueError(
                f"The offsets are {first_offset} to {last_offset}; expected a range within 1 to "
                f"{self.max_offset}."
            )
        response = self.response
        token_count, branch_count = len(response.pieces), response.branch_count
        offsets, anchors = np.arange(first_offset, last_offset + 1), np.arange(token_count)
        stored_values = self._stored_values[:, anchors[:, None] + offsets]
        stored_probabilities = np.pad(response.stored_probabilities, (0, response.branch_length))
        reach_probability = np.ones(token_count)  # of following the stored tokens for `depth` steps
        estimate, variance = np.zeros((2, token_count))
        for depth in range(last_offset + self._lookahead):
            # The part of the outcome that the shared tokens determine needs no sampling.
            is_determined = np.stack([offsets <= depth, offsets <= depth, offsets <= depth + 1])
            baseline = _evaluate_paths(stored_values * is_determined[:, None])
            origins, branch_values = self._gather_branches(depth, offsets)
            residuals = _evaluate_paths(branch_values) - baseline[origins]
            probability = stored_probabilities[anchors + depth].astype(float)
            total, total_variance = _sum_residuals(
                origins, residuals, branch_count * (1 - probability)
            )
            estimate += reach_probability * ((1 - probability) * baseline + total / branch_count)
            variance += np.square(reach_probability / branch_count) * total_variance
            reach_probability *= probability
        estimate += reach_probability * _evaluate_paths(stored_values)
        return ProbabilityEstimates(estimate, np.sqrt(variance))

    def _gather_branches(self, depth: int, offsets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the anchor `depth` tokens before each branch, and its values at `offsets`."""
        all_origins = self.response.branch_anchors - depth
        rows = np.flatnonzero((all_origins >= 0) & (all_origins < len(self.response.pieces)))
        origins, columns = all_origins[rows], offsets - depth - 1 + self._lookahead
        branch_values = self._branch_values[:, rows[:, None], columns.clip(min=0)]
        stored_values = self._stored_values[:, origins[:, None] + offsets]
        return origins, np.where(columns >= 0, branch_values, stored_values)


def _evaluate_paths(values: np.ndarray) -> np.ndarray:
    """Return whether each path has an event, plus the control variates up to its first target."""
    is_event, is_target, target_probability = values
    has_no_earlier_target = is_target.cumsum(axis=1) == is_target
    expected_target = (has_no_earlier_target * target_probability).sum(axis=1)
    return is_event.max(axis=1) - is_target.max(axis=1) + expected_target


def _sum_residuals(
    origins: np.ndarray, residuals: np.ndarray, expected_counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the sum of `residuals` for each origin, and an estimate of that sum's variance.

    The variance is `count * sigma**2` from the branches, plus `f * (1 - f) * mean**2` from rounding
    a count with the fractional part f. One branch gives no estimate of sigma, so its square is
    used, which overestimates the variance.
    """
    origin_count = len(expected_counts)
    counts = np.bincount(origins, minlength=origin_count)
    sums = np.bincount(origins, residuals, origin_count)
    squares = np.bincount(origins, np.square(residuals), origin_count)
    squared_mean = (np.square(sums) - squares) / np.maximum(counts * (counts - 1), 1)
    fraction = expected_counts % 1
    return sums, (squares - (counts - fraction * (1 - fraction)) * squared_mean).clip(min=0)
