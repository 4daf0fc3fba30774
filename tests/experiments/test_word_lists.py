"""The comparison of word lists, on activations that predict one list only."""

from pytest import approx

from hedgelens.experiments.controls.word_lists import summarise_word_lists
from hedgelens.probing.text_features import build_text_features
from tests.probing.synthetic import (
    HEDGE_EVENT_SPEC,
    build_random_corpus,
    compute_expected_auc,
    sample_informative_scores,
)


def test_only_predictable_list_gains_bits():
    responses, labels = build_random_corpus(120)
    summaries = summarise_word_lists(
        activations=sample_informative_scores(labels, 2, 3),
        text_features=build_text_features(responses, labels, ["position"], HEDGE_EVENT_SPEC),
        responses=responses,
        labels=labels,
        word_lists={"unrelated": ["wb"], "predictable": ["might"]},
        probe_C=[1.0] * 2,
        text_C=[0.1] * 2,
        offsets=[2, 3],
    )
    assert summaries["predictable"].events == len(labels.hedges)
    assert summaries["predictable"].added[3].is_above(1)
    assert summaries["predictable"].auc[2].value == approx(compute_expected_auc(2), abs=0.03)
    assert summaries["unrelated"].added[3].low <= 0
