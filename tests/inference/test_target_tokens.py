"""`mass` counts what the labels count, or the word is refused by name."""

import numpy as np
import pytest

import hedgelens
from hedgelens import HedgelensError
from hedgelens.backend.vocabulary import Vocabulary
from hedgelens.inference.target_tokens import TargetTokens
from hedgelens.probing.word_lists import HEDGES
from tests import hub


@pytest.fixture
def run(tiny_gguf_path, tmp_path):
    return hedgelens.capture(tiny_gguf_path, ["Why?"], [], 2, cache=tmp_path)


@pytest.mark.parametrize(
    ("prefix", "starts_word"),
    [("", True), ("x\n", True), ("x (", True), ("x ", True), ("x", False), ("é", False)],
)
def test_token_without_space_counts_only_where_it_starts_word(run, prefix, starts_word):
    def score(token_id):
        return run.fork("1", 0, forced=[*prefix.encode(), token_id], words=["a"]).iloc[-1]

    token_ids = [256, *b"aA"] if starts_word else [256]  # 256 is " a"
    expected = sum(np.exp(score(token_id)["log_probability"]) for token_id in token_ids)
    assert score(0)["mass"] == pytest.approx(expected, rel=1e-2)


@pytest.mark.parametrize("word", ["a b", "7", "1990", "bc"])
def test_fork_refuses_unscorable_word_by_name(run, word):
    with pytest.raises(HedgelensError, match=f"probability of '{word}' is undefined"):
        run.fork("1", 0, 1, words=["a", word])


def test_fork_with_unscorable_default_words_gives_nan(run):
    rollout = run.fork("1", 0, 2)
    assert rollout["mass"].isna().all() and rollout["log_probability"].notna().all()


def test_real_vocabulary_scores_every_hedge(load_model):
    vocabulary = Vocabulary(load_model(hub.SMOLLM2_135M))
    words = [*HEDGES, "paris", "hard to", "zorvin", "5"]
    target_tokens = TargetTokens(vocabulary, words)
    assert target_tokens.unscorable_words == ["hard to", "zorvin", "5"]
    at_line_start, inside_word = (
        set(map(vocabulary.get_text, target_tokens.select(vocabulary.tokenize_continuation(text))))
        for text in ("So.\n", " dis")
    )
    assert {"Perhaps", "may", " may", " Paris"} <= at_line_start and " May" not in at_line_start
    assert inside_word == {text for text in at_line_start if text.startswith(" ")}


def test_study_with_phrase_omits_probability_parts_with_reason(project):
    project.edit("paper/words/letters.txt", "m", "m\nhard to")
    project.load_pipeline().run()
    assert not project.find_stale_reasons()
    pipeline = project.load_pipeline(may_compute=False)
    assert "'hard to'" in pipeline.context.omitted_parts["grounding"]
    records = pipeline.records
    assert "corpus-mass" not in records and "sweep-rollouts" in records
    assert "logits" not in set(records["forecasters"].load()["forecaster"])
