"""Other devices near the targets of cancellations."""

from types import SimpleNamespace

import pandas as pd

from hedgelens.experiments.extensions.alternative_devices import count_devices
from tests.probing.synthetic import label_words, tokenize_texts


def test_devices_are_counted_within_context_radius_of_target():
    responses = tokenize_texts(["a a if a a a why? a", "a a a a a a a a", "a a"])
    diagonals = pd.DataFrame({"response": [0, 2], "target": [4, 9], "past_end": [False, True]})
    counts = count_devices(
        SimpleNamespace(diagonals=diagonals.assign(category="cancellation")),
        responses,
        label_words(responses, ["x"]),
        {"conditional": ["if"]},
        context_radius=2,
        control_distance=20,
    )
    assert counts.sites["control"].tolist() == [False, True]
    assert counts.sites["means"].tolist() == ["conditional", ""]
    assert counts.shares["conditional"].change.value == 1
    assert counts.shares["question"].change.value == 0
