"""Sampled positions, and their matched controls."""

import numpy as np
import pandas as pd
from hypothesis import given
from hypothesis import strategies as st

from hedgelens.probing.matching import match_controls, sample_positions
from tests.probing.synthetic import label_texts


@given(st.sets(st.tuples(st.integers(0, 5), st.integers(1, 9)), min_size=2), st.integers(1, 12))
def test_removing_one_candidate_changes_at_most_one_sampled_position(positions, count):
    labels = label_texts(["a"] * 6)
    candidates = pd.DataFrame([*positions], columns=["response", "target"])
    before = set(sample_positions(candidates, count, labels).itertuples(index=False))
    after = set(sample_positions(candidates[:0:-1], count, labels).itertuples(index=False))
    assert len(before) == min(count, len(candidates))
    assert len(before - after) <= 1


def test_control_is_nearest_eligible_anchor():
    labels, rng = label_texts(["a " * 20] * 6), np.random.default_rng(0)
    scores, classes = rng.normal(size=(120, 4)), rng.choice(["p", "q"], 120)
    is_eligible = rng.random(120) < 0.5
    position, position_row = pd.DataFrame({"response": [2], "anchor": [7], "target": [10]}), 47
    controls = match_controls(position, labels, classes, lambda _: is_eligible, [scores])
    [control] = controls.itertuples()

    def compute_distance(row):
        features = labels.row_anchors, scores[:, 2]
        return sum(
            ((values[row] - values[position_row]) / values.std()) ** 2 for values in features
        )

    candidate_rows = [
        row
        for row in range(120)
        if is_eligible[row] and classes[row] == classes[position_row] and row // 20 != 2
    ]
    nearest_row = min(candidate_rows, key=compute_distance)
    assert (control.response, control.anchor) == divmod(nearest_row, 20)
    assert control.target == control.anchor + 3
