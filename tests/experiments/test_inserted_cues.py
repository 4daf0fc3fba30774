"""Inserted cues: where they are inserted, and the lags on synthetic rollouts."""

import numpy as np
import pandas as pd
from pytest import approx

from hedgelens.experiments.interventions.inserted_cues import measure_lags, sample_sentence_ends
from hedgelens.inference.rollouts import RolloutTables
from hedgelens.probing.fold_probes import FoldProbes
from tests.probing.synthetic import build_response_table, label_words

RESPONSE_COUNT, LAG_COUNT = 40, 6


def test_position_follows_the_first_full_sentence():
    responses = build_response_table([list(range(1, 26))] * 5)
    pieces = responses["pieces"][0]
    pieces[2] = b"."  # too early
    pieces[9:11] = b" 2", b"."  # after a number
    pieces[12:14] = b".", b"com"  # inside a word
    pieces[16] = pieces[20] = b"."
    positions = sample_sentence_ends(responses, label_words(responses), 5)
    assert positions.to_dict("records") == [{"response": 0, "anchor": 17, "target": 18}]


def test_lags_are_counted_from_the_last_token_of_each_phrase():
    responses = build_response_table([[*range(1, 26), 0]] * RESPONSE_COUNT, ended=True)
    specs, token_rows = [], []
    for index in range(8):
        for kind, phrase_length in (("cue", 3), ("neutral", 2)):
            for step in range(phrase_length + LAG_COUNT):
                lag = step - phrase_length
                token_rows.append(
                    {
                        "fork": len(specs),
                        "position": 11 + step,
                        "forced": lag < 0,
                        "activation": float(kind == "cue" and lag >= 2),
                        "mass": 0.3 if kind == "cue" and lag == 3 else 0.0,
                    }
                )
            specs.append(
                {"response": index, "anchor": 10, "samples": 1, "site": index, "arm": kind}
            )
    tokens = pd.DataFrame(token_rows).assign(sample=0, token=0, piece=b" x", watched=False)

    lags = measure_lags(
        rollouts=RolloutTables(pd.DataFrame(specs), tokens.drop(columns=["mass", "watched"])),
        scores=tokens[["mass", "watched"]],
        activations=tokens[["activation"]].to_numpy(),
        probes=FoldProbes(np.ones((1, 3, 2)), np.zeros(RESPONSE_COUNT, int), 1),
        responses=responses,
        words=["might"],
        lag_count=LAG_COUNT,
        labels=label_words(responses),
    )

    assert (lags.probe_lag, lags.event_lag.value, lags.excess.value) == approx((2, 4, 0.3))
