"""The search for withdrawals, on rollout heatmaps with a known answer."""

import pandas as pd
import pytest

from hedgelens.experiments.grounding.rollout_heatmap.positions import SampledPositions
from hedgelens.experiments.grounding.withdrawals import (
    confirm_candidates,
    find_candidates,
    judge_search,
    summarise_search,
)
from hedgelens.reporting.findings import Verdict
from hedgelens.stats.bootstrap import MIN_EVENT_GROUPS
from tests.probing.synthetic import HEDGE_TOKEN_ID, build_response_table, label_words

EVENTS = pd.DataFrame({"response": [1], "position": [10]})


def build_cells(*trajectories):
    """Return a response's cells for each `(target, probabilities)`, ending just before `target`."""
    return pd.DataFrame(
        {"site": index, "response": index, "anchor": anchor, "target": target, "near": probability}
        for index, (target, probabilities) in enumerate(trajectories)
        for anchor, probability in enumerate(probabilities, target - 1 - len(probabilities))
    )


def test_candidate_is_cancelled_delayed_or_unconfirmed():
    responses = build_response_table([[*range(1, 26), HEDGE_TOKEN_ID, *range(26, 30)]] * 5)
    labels = label_words(responses)
    cells = build_cells(
        (4, [0.9, 0.01]),
        (20, [0.9, 0.01]),
        (4, [0.6, 0.05]),
        (27, [0.9, 0]),  # the event is written at position 26
        (4, [0.9, 0.2]),
    )
    candidates = find_candidates(cells, labels, within=2, above=0.5, below=0.1)
    fresh_cells = build_cells((4, [0.8, 0]), (20, [0.8, 0]), (4, [0.4, 0]))
    positions = SampledPositions(pd.DataFrame({"kind": ["control"] * 5}), {})
    outcomes = confirm_candidates(
        candidates, fresh_cells, positions, responses, labels, 0.5, 0.1, delayed_within=20
    )
    assert outcomes["outcome"].tolist() == ["cancelled", "delayed", "unconfirmed"]


def test_search_counts_only_anchors_whose_event_is_not_written():
    cells = build_cells(
        (9, [0.6, 0.9, 0.3, 0.05]), (9, [0.7, 0.8, 0.9, 0.9]), (9, [0.1, 0.2, 0.1, 0.0])
    )
    search = summarise_search(cells, EVENTS, within=2, above=0.5, below=0.1)
    assert (search.anchor_count, search.likely_count, search.eligible_count) == (9, 5, 2)
    assert (search.response_count, search.decline_token_count) == (1, 2)
    assert (search.peak_probability, search.final_probability) == (0.9, 0.05)


@pytest.mark.parametrize(
    ("probabilities", "response_count", "outcome", "withdrawal_verdict", "decline_verdict"),
    [
        ([0.9, 0.05], 1, "cancelled", Verdict.YES, Verdict.YES),
        ([0.9, 0.3, 0.05], MIN_EVENT_GROUPS, "delayed", Verdict.NO, Verdict.YES),
        ([0.9, 0.3], MIN_EVENT_GROUPS - 1, "unconfirmed", Verdict.TOO_FEW, Verdict.UNDECIDED),
        ([0.3, 0.05], MIN_EVENT_GROUPS, "unconfirmed", Verdict.TOO_FEW, Verdict.TOO_FEW),
    ],
)
def test_verdicts_need_enough_eligible_responses(
    probabilities, response_count, outcome, withdrawal_verdict, decline_verdict
):
    cells = build_cells(*[(20, probabilities)] * response_count)
    search = summarise_search(cells, EVENTS, within=2, above=0.5, below=0.1)
    findings = judge_search(search, pd.DataFrame({"outcome": [outcome]}), threshold=0.15)
    assert {finding.name: finding.verdict for finding in findings} == {
        "withdrawal_seen": withdrawal_verdict,
        "eligible_probability_collapses": decline_verdict,
    }
