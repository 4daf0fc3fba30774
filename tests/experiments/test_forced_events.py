"""The surprisal of forced events, on rollouts with known log-probabilities."""

import numpy as np
import pandas as pd
from pytest import approx

from hedgelens.experiments.grounding.forced_events import (
    ForcedPositions,
    choose_likeliest_spellings,
    measure_surprisal,
)
from hedgelens.inference.rollouts import RolloutTables
from tests.probing.synthetic import build_random_corpus

BITS_BY_KIND = {"hit": 1, "cancellation": 9, "control": 12}
KINDS = np.repeat([*BITS_BY_KIND], 8)


def build_token_tables():
    """Return tokens and scores for each of `KINDS`: a word of two tokens, then two greedy ones."""
    tokens = pd.DataFrame(
        {"fork": np.arange(24).repeat(4), "forced": [True, True, False, False] * 24}
    )
    word_bits = np.array([BITS_BY_KIND[kind] for kind in KINDS])
    token_bits = np.outer(word_bits, [0.25, 0.75, 0.1, 0.3]).ravel()
    return tokens, pd.DataFrame({"log_probability": -token_bits * np.log(2)})


def test_surprisal_matches_the_log_probabilities():
    _, labels = build_random_corpus()
    tokens, token_scores = build_token_tables()
    specs = pd.DataFrame({"site": range(24), "text": " might"})
    rows = pd.DataFrame({"kind": KINDS, "response": range(24), "pair": np.arange(24) % 8})
    positions = ForcedPositions(rows.assign(control=KINDS == "control"), specs)
    surprisal = measure_surprisal(positions, RolloutTables(specs, tokens), token_scores, labels)
    word = surprisal.word
    assert {kind: mean.value for kind, mean in word.by_kind.items()} == approx(BITS_BY_KIND)
    assert (word.over_hits.value, word.over_controls.value) == approx((8, -3))
    assert surprisal.continuation.over_hits.value == approx(1.6)


def test_likeliest_spelling_is_chosen_for_each_position():
    tokens, token_scores = build_token_tables()
    specs = pd.DataFrame({"site": np.arange(24) % 8, "text": KINDS})
    spellings = choose_likeliest_spellings(RolloutTables(specs, tokens), token_scores)
    assert spellings["site"].tolist() == [*range(8)]
    assert set(spellings["text"]) == {"hit"}
