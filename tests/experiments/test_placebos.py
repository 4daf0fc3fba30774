"""The placebo comparison, on activations that predict one word only."""

import numpy as np
from pytest import approx

from hedgelens.experiments.controls.placebos import compare_with_placebos, rank_among_placebos
from hedgelens.probing.nulls import sample_placebo_sets
from hedgelens.probing.text_features import build_text_features
from tests.probing.synthetic import (
    HEDGE_EVENT_SPEC,
    build_random_corpus,
    compute_expected_auc,
    label_words,
    sample_informative_scores,
)


def test_placebos_are_other_words_of_similar_frequency():
    responses, labels = build_random_corpus()
    word_sets = sample_placebo_sets(responses, labels, ["might"], 4)
    assert len(word_sets) == 4
    for words in word_sets:
        assert "might" not in words
        assert len(label_words(responses, words).hedges) == approx(len(labels.hedges), rel=0.5)


def test_predictable_word_ranks_first():
    responses, labels = build_random_corpus(120)
    comparison = compare_with_placebos(
        activations=sample_informative_scores(labels, 2, 3),
        text_features=build_text_features(responses, labels, ["position"], HEDGE_EVENT_SPEC),
        responses=responses,
        labels=labels,
        excluded_words=["might"],
        set_count=4,
        probe_C=[1.0],
        text_C=[0.1],
        offsets=[2],
    )
    assert comparison.gain.rank.value == 1
    assert comparison.gain.excess.is_above(0)
    assert comparison.auc.excess.value == approx(compute_expected_auc(2) - 0.5, abs=0.04)


def test_tied_placebo_ranks_above_events():
    assert rank_among_placebos(np.tile([0.7, 0.7, 0.6], (21, 1))).rank.value == 2


def test_undefined_placebo_leaves_rank_undefined():
    assert np.isnan(rank_among_placebos(np.tile([0.7, np.nan, 0.6], (21, 1))).rank.value)
