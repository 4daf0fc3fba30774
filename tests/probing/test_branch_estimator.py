"""The estimator against exhaustive enumeration, on a Markov chain that can end."""

import functools

import numpy as np
import pytest

from hedgelens.probing.branch_estimator import (
    BranchedResponse,
    BranchEstimator,
    TargetScores,
    draw_branch_counts,
)
from hedgelens.probing.events import EventSpec, find_event_positions

PIECES, END = [b" a", b" b", b"c"], 3
TRANSITIONS = np.array([[0.15, 0.6, 0.1, 0.15], [0.3, 0.2, 0.45, 0.05], [0.8, 0.1, 0.05, 0.05]])
START, STORED = 2, (0, 1, 2, 0, 1)
OFFSET_COUNT, TRIAL_COUNT = 3, 300
WINDOWS = [(1, 1), (2, 2), (3, 3), (1, 3), (2, 3)]


def get_next_probabilities(path):
    return TRANSITIONS[path[-1] if path else START]


def enumerate_paths(path, length):
    if len(path) == length:
        yield path, 1.0
        return
    probabilities = get_next_probabilities(path)
    yield path, probabilities[END]
    for token in range(END):
        for longer_path, probability in enumerate_paths((*path, token), length):
            yield longer_path, probabilities[token] * probability


def compute_exact(anchor, window, event_spec, lookahead):
    positions, total = range(anchor + window[0], anchor + window[1] + 1), 0.0
    for path, probability in enumerate_paths(STORED[:anchor], positions[-1] + lookahead):
        pieces = [PIECES[token] for token in path]
        if any(j in find_event_positions(pieces[: j + lookahead], event_spec) for j in positions):
            total += probability
    return total


def sample_response(rng, branch_count, length, words):
    """Token 0 is the only target token of `words`."""
    rows = [get_next_probabilities(STORED[:anchor]) for anchor in range(len(STORED))]
    stored_probabilities = np.array([row[token] for row, token in zip(rows, STORED, strict=True)])
    counts = draw_branch_counts(stored_probabilities, branch_count, rng)
    anchors, branch_pieces = np.arange(len(counts)).repeat(counts), []
    scores = np.zeros((2, len(anchors), length))
    for index, anchor in enumerate(anchors):
        path = STORED[:anchor]
        for step in range(length):
            weights = get_next_probabilities(path).copy()
            scores[0, index, step] = weights[0]
            if step == 0 and anchor < len(STORED):
                weights[STORED[anchor]] = 0
            token = int(weights.cumsum().searchsorted(rng.random() * weights.sum(), "right"))
            if token == END:
                break
            scores[1, index, step], path = token == 0, (*path, token)
        branch_pieces.append([PIECES[token] for token in path[anchor:]])
    stored_scores = TargetScores(np.array(rows)[:, 0], np.array(STORED) == 0)
    return BranchedResponse(
        [PIECES[token] for token in STORED],
        stored_probabilities,
        branch_count,
        length,
        anchors,
        branch_pieces,
        {words: stored_scores} if words else {},
        {words: TargetScores(*scores)} if words else {},
    )


@pytest.mark.parametrize(
    ("event_spec", "lookahead", "branch_count"),
    [
        (EventSpec(("a",)), 0, 8),
        (EventSpec(("a",)), 0, 1),
        (EventSpec(("a", "bc")), 2, 8),
        (EventSpec(pattern="b(?=c a)|a a"), 2, 8),
    ],
)
def test_estimates_are_unbiased_and_errors_calibrated(event_spec, lookahead, branch_count):
    rng, trials = np.random.default_rng(0), []
    for _ in range(TRIAL_COUNT):
        response = sample_response(rng, branch_count, OFFSET_COUNT + lookahead, event_spec.words)
        estimator = BranchEstimator(response, event_spec, lookahead)
        trials.append([estimator.estimate_window(*window) for window in WINDOWS])
    estimates, errors = np.array(trials).transpose(2, 0, 1, 3)
    compute = functools.partial(compute_exact, event_spec=event_spec, lookahead=lookahead)
    exact = np.array([[compute(t, window) for t in range(len(STORED))] for window in WINDOWS])
    assert exact.max() > 0.3
    tolerance = 4 * estimates.std(axis=0) / np.sqrt(TRIAL_COUNT) + 1e-12
    assert (np.abs(estimates.mean(axis=0) - exact) <= tolerance).all()
    ratio = np.sqrt(np.square(errors).mean() / np.square(estimates - exact).mean())
    if branch_count == 1:  # a lone branch gives an upper bound
        assert 1 < ratio < 2
    else:
        assert ratio == pytest.approx(1, abs=0.07)


def test_first_offset_is_the_target_probability_without_error():
    response = sample_response(np.random.default_rng(1), 8, OFFSET_COUNT, ("a",))
    heatmap = BranchEstimator(response, EventSpec(("a",)), 0).estimate_heatmap()
    assert heatmap.probability.shape == (len(STORED), OFFSET_COUNT)
    assert heatmap.probability[:, 0] == pytest.approx(response.stored_scores["a",].probability)
    assert heatmap.standard_error[:, 0] == pytest.approx(0, abs=1e-9)


def test_window_past_the_branches_is_refused():
    response = sample_response(np.random.default_rng(1), 8, OFFSET_COUNT, ())
    with pytest.raises(ValueError, match="1 to 3; expected a range within 1 to 2"):
        BranchEstimator(response, EventSpec(("bc",)), 1).estimate_window(1, 3)
