import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import build_labels
from hedgelens.probing.prefix_events import mark_completed_events
from hedgelens.probing.text_features import BASELINES, build_text_features
from tests.probing.synthetic import build_response_table

PIECES = [b" I", b" think", b"er", b" May", b" 2", b"0", b"%", b".", b" caf\xc3", b"\xa9", b" so"]


def build_responses(piece_lists):
    table = build_response_table(
        [[PIECES.index(piece) for piece in pieces] for pieces in piece_lists]
    )
    return table.assign(pieces=[np.array(pieces, object) for pieces in piece_lists])


@pytest.mark.parametrize(
    "event_spec",
    [
        EventSpec(words=("i think", "think", "may", "café")),
        EventSpec(pattern=r"\d+%"),
        EventSpec(pattern=r"I(?=.*so)|\d$"),
    ],
    ids=["words", "pattern", "lookahead"],
)
@settings(max_examples=25, deadline=None)
@given(
    prefix=st.lists(st.sampled_from(PIECES), min_size=1, max_size=12),
    suffix=st.lists(st.sampled_from(PIECES), min_size=1, max_size=6),
)
def test_features_are_invariant_to_truncation(event_spec, prefix, suffix):
    # The last anchor has read all of `prefix`. Two copies keep every column above the count limit.
    table = build_responses([prefix + suffix, [*prefix, b"."]] * 2)
    labels = build_labels(table, event_spec, None, 2, 0)
    features = build_text_features(table, labels, BASELINES["text"], event_spec).toarray()
    full, truncated = (features[start : start + len(prefix) + 1] for start in labels.first_rows[:2])
    np.testing.assert_array_equal(full, truncated)


@pytest.mark.parametrize(
    ("event_spec", "expected_indices"),
    [
        (EventSpec(words=("i think",)), [1, 9]),
        (EventSpec(words=("café",)), [7]),
        (EventSpec(pattern=r"\d+%"), [4]),
        (EventSpec(pattern=r"\d+"), [2]),
        (EventSpec(pattern=r"think(?= 20%)"), [4]),
        (EventSpec(spans=(("0", 1, 8, ""), ("0", 9, 12, ""), ("0", 14, 21, ""))), [1, 4, 9]),
    ],
)
def test_event_is_marked_at_the_token_that_completes_it(event_spec, expected_indices):
    pieces = [b" I", b" think", b" 2", b"0", b"%", b".", b" caf\xc3", b"\xa9", b" I", b" think"]
    is_completed = mark_completed_events(build_responses([pieces]), np.array([10]), event_spec)
    assert np.flatnonzero(is_completed).tolist() == expected_indices


def test_span_past_the_truncation_point_is_not_marked():
    table = build_responses([[b" I", b" think"], [b" so"]])
    assert not mark_completed_events(
        table, np.array([1, 1]), EventSpec(spans=(("0", 1, 8, ""),))
    ).any()
