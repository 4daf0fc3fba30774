"""The position and text baselines, on corpora in which the predictive feature is known."""

import numpy as np
import pytest

from hedgelens.errors import InputError
from hedgelens.experiments.replication import probes, text_baselines
from hedgelens.probing.text_features import BASELINES, build_text_features
from hedgelens.stats.estimates import Curve
from tests.probing.synthetic import (
    HEDGE_EVENT_SPEC,
    HEDGE_TOKEN_ID,
    build_response_table,
    label_words,
)


def compute_auc(responses, feature_kinds, offset_count):
    labels = label_words(responses)
    features = build_text_features(responses, labels, feature_kinds, HEDGE_EVENT_SPEC)
    return text_baselines.compute_baseline_auc(features, labels, offset_count)


@pytest.mark.parametrize(
    ("predictor", "expected_baselines"),
    [("position", {"position", "text"}), ("last tokens", {"ngrams", "text"}), ("none", set())],
)
def test_baseline_predicts_only_from_its_own_features(predictor, expected_baselines):
    generator = np.random.default_rng(0)
    tokens = generator.integers(1, 3, (60, 30))
    for row in tokens:
        event_index = 8 if predictor == "position" else generator.integers(4, 30)
        row[event_index] = HEDGE_TOKEN_ID
        if predictor == "last tokens":
            row[event_index - 3] = 3
    responses = build_response_table(tokens.tolist())
    accurate_baselines = {
        name
        for name, kinds in BASELINES.items()
        if compute_auc(responses, kinds, 4).at(3).is_above(0.97)
    }
    assert accurate_baselines == expected_baselines


@pytest.mark.parametrize("predictor", ["prompt", "earlier word"])
def test_only_bag_of_words_uses_distant_predictor(predictor):
    generator = np.random.default_rng(0)
    tokens, has_event = generator.integers(1, 5, (400, 20)), np.arange(400) % 2 == 0
    tokens[has_event, 12] = HEDGE_TOKEN_ID
    if predictor == "earlier word":
        tokens[np.flatnonzero(has_event), generator.integers(0, 5, 200)] += 9
    responses = build_response_table(tokens.tolist())
    responses["prompt"] = np.where(has_event & (predictor == "prompt"), "Doubt it?", "Is it?")
    local_auc = compute_auc(responses, ["position", "ngrams"], 3).at(2).value
    assert local_auc < 0.99 < compute_auc(responses, BASELINES["text"], 3).at(2).value


def test_text_features_ignore_later_tokens():
    tokens = np.random.default_rng(0).integers(0, 4, (6, 40))
    edited_tokens = np.where(np.arange(40) < 25, tokens, tokens[::-1])
    # Each response appears twice, so that no column is dropped as rare.
    responses = build_response_table(np.vstack([tokens, edited_tokens] * 2).tolist())
    labels = label_words(responses)
    features = build_text_features(responses, labels, BASELINES["text"], HEDGE_EVENT_SPEC)
    rows = features.toarray().reshape(24, 40, -1)
    np.testing.assert_array_equal(rows[:6, :26], rows[6:12, :26])
    assert (rows[:6, 26] != rows[6:12, 26]).any()


def test_findings_compare_each_baseline_at_their_own_offsets(monkeypatch):
    def build_curve(values):
        return Curve.from_statistic(np.tile(values, (21, 1)))

    baseline_aucs = {"position": build_curve([0.9] * 10), "text": build_curve([0.7] * 10)}
    monkeypatch.setattr(probes, "load_auc", lambda _: build_curve([0.5, 0.5, 0.8] + [0.6] * 7))
    monkeypatch.setattr(text_baselines, "load_baseline_auc", lambda _, name: baseline_aucs[name])
    verdicts = {finding.name: finding.verdict for finding in text_baselines.evaluate_findings(None)}
    assert verdicts == {"beats_position": "no", "beats_text": "yes", "trails_text_further": "yes"}


def test_baseline_member_reads_records_and_refuses_unknown_name(finished_project):
    results = finished_project.load_results()
    assert results.baseline().curve.equals(results["text-auc"].curve)
    assert results.baseline("position").curve.equals(results["position-auc"].curve)
    with pytest.raises(InputError, match=r"'words'; expected one of.*'position', 'text'"):
        results.baseline("words")
