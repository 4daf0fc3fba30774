"""Probes on the generating model, against probes on another model that is teacher-forced."""

import pytest
from pytest import approx

from hedgelens.errors import InputError
from hedgelens.experiments.extensions.cross_model import (
    compare_with_cross_model_probes,
    judge_comparison,
)
from hedgelens.pipeline.model_inputs import force_responses
from hedgelens.reporting.findings import Verdict
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    sample_informative_scores,
)


def compare_strengths(generator_strengths, cross_model_strengths, response_count=200):
    """Each pair of strengths is for the corpus of the study's model, and then for the other's."""
    _, labels = build_random_corpus(response_count)

    def sample_scores(strengths):
        return {
            key: sample_informative_scores(labels, strength, seed=int(2 * strength))
            for key, strength in zip(("main", "other"), strengths, strict=True)
        }

    return compare_with_cross_model_probes(
        sample_scores(generator_strengths),
        sample_scores(cross_model_strengths),
        {"main": labels, "other": labels},
    )


def get_verdicts(comparison):
    return {finding.name: finding.verdict for finding in judge_comparison(comparison)}


def test_advantage_of_generating_model_is_recovered():
    comparison = compare_strengths((1.5, 1), (1, 0.5))
    expected_advantage = (compute_expected_auc(1.5) - compute_expected_auc(0.5)) / 2
    assert comparison.advantage["near"].value == approx(expected_advantage, abs=0.01)
    expected_verdicts = {"is_private": Verdict.YES, "reader_beats_other_author": Verdict.NO}
    assert get_verdicts(comparison) == expected_verdicts


def test_model_that_predicts_any_text_better_has_no_advantage():
    comparison = compare_strengths((1.5, 0.5), (0.5, 1.5))
    assert comparison.by_text["main"]["near"].change.is_above(0)
    assert comparison.advantage["near"].value == 0
    expected_verdicts = {"is_private": Verdict.UNDECIDED, "reader_beats_other_author": Verdict.YES}
    assert get_verdicts(comparison) == expected_verdicts


def test_few_responses_give_no_verdict():
    comparison = compare_strengths((1.5, 1), (1, 0.5), response_count=4)
    assert list(get_verdicts(comparison).values()) == [Verdict.TOO_FEW, Verdict.TOO_FEW]


def test_model_with_another_tokenizer_is_rejected(project, monkeypatch):
    context = project.load_pipeline().context
    twin, terms = map(context.datasets.load_condition_corpus, ("twin", "terms"))
    monkeypatch.setattr("hedgelens.backend.vocabulary.Vocabulary.has_token", lambda *_: False)
    with pytest.raises(InputError, match=r"twin.gguf cannot read the tokens of model.gguf"):
        force_responses(context, twin, terms).get_activations(0).load()
