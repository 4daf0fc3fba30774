import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hedgelens import find_hedges
from hedgelens.probing.labels import count_tokens_before_repeat
from hedgelens.probing.word_lists import find_word_tokens
from tests.probing.synthetic import build_response_table, label_words


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It could rain in May.", ["could"]),
        ("Likely, (could **might** _perhaps_", ["Likely", "could", "might", "perhaps"]),
        ("mighty mayor dismay couldn't in May 2030", []),
        ("unlikely MAYBE", ["unlikely", "MAYBE"]),
        ("May be so. It may. Prices May Rise. IT MAY RAIN", ["May", "may", "May", "MAY"]),
        ("May is wet. Theresa May said so on 5 May, or May 5th, mid-May, in may 2030", []),
        ("By May the vote may 3.5 times", ["may"]),
        ("Those who logged in may vote, and whoever is late may or may not", ["may"] * 3),
        ("Users Signed In May Vote. ANYONE OPTED IN MAY LEAVE", ["May", "MAY"]),
        ("it rained in may. in may the sun shone, IN MAY IT SNOWED. In May Congress met", []),
        ("⚠️might 我觉得might吧 might\u0301", ["might", "might"]),
        ("April and May were dry; last May it rained", []),
    ],
)
def test_matches_whole_words_in_any_case_except_month(text, expected):
    assert [text[start:stop] for start, stop in find_hedges(text)] == expected


def test_longest_phrase_matches_across_whitespace_and_apostrophes():
    words = ["hard", "hard to say", "i'm not sure", "möglich"]
    text = "Hard  to\nsay; I’m not sure. MÖGLICH unmöglich"
    assert find_hedges(text, words) == [(0, 12), (14, 26), (28, 35)]


@pytest.mark.parametrize(
    ("words", "text", "count"),
    [
        (["大概", "かもしれない"], "他大概来了。雨かもしれないね、大概。", 3),
        (["อาจ"], "ฝนอาจตก", 1),
        (["कल"], "कला कलम विकल कल", 1),
        (["İmkân", "olası"], "İMKÂN imkân OLASI imkânsız", 3),
        (["peut-être"], "Peut-e\u0302tre", 1),
        ("might", "I might", 1),
    ],
)
def test_matches_words_in_other_scripts(words, text, count):
    assert len(find_hedges(text, words)) == count


@given(
    st.lists(st.sampled_from(["might", "Likely,", "(could", "mighty", "é😀", "in May 2030"])),
    st.sets(st.integers(0, 120)),
)
def test_event_is_on_first_token_for_any_byte_split(words, split_offsets):
    data = " ".join(words).encode()
    boundaries = sorted({0, len(data), *(offset for offset in split_offsets if offset < len(data))})
    pieces = [data[start:stop] for start, stop in itertools.pairwise(boundaries)]
    position_by_byte = [position for position, piece in enumerate(pieces, start=1) for _ in piece]
    expected, byte_offset = set(), 0
    for word in words:
        if word in ("might", "Likely,", "(could"):
            expected.add(position_by_byte[byte_offset + word.startswith("(")])
        byte_offset += len(word.encode()) + 1
    events = find_word_tokens(pieces, ["might", "likely", "could", "may"])
    assert [position for position, _ in events] == sorted(expected)


@given(st.lists(st.lists(st.integers(0, 3), max_size=9), min_size=1, max_size=4))
def test_label_at_offset_k_refers_to_position_t_plus_k(token_lists):
    labels = label_words(build_response_table(token_lists))
    expected = [
        [float(tokens[t + k - 1] == 0) if t + k <= len(tokens) else np.nan for k in range(1, 6)]
        for tokens in token_lists
        for t in range(len(tokens))
    ]
    np.testing.assert_array_equal(
        labels.build_label_matrix(range(1, 6)), np.reshape(expected, (-1, 5))
    )


def test_response_is_truncated_at_first_repeat():
    assert count_tokens_before_repeat([1, 2, 3, 9, 1, 2, 3], 3) == 4
    assert count_tokens_before_repeat([1, 2, 3, 9, 1, 2], 3) == 6
    labels = label_words(
        build_response_table([[1, 0, 2, 1, 0, 2], [5, 0]], ended=True), cut_at_repeat=3
    )
    assert labels.stored_rows.tolist() == [0, 1, 2, 6, 7]
    assert labels.hedges["position"].tolist() == [2, 2]
    assert labels.responses["ended"].tolist() == [False, True]


def test_reasoning_tokens_are_neither_labelled_nor_anchors():
    response_table = build_response_table([[0, 4, 5, 0]]).assign(response_start=2)
    labels = label_words(response_table)
    assert labels.build_label_matrix([1])[:, 0].tolist() == [0, 1]


def test_folds_are_grouped_and_balanced():
    response_table = build_response_table([[1, 2]] * 30, [str(index % 10) for index in range(30)])
    labels = label_words(response_table)
    folds = labels.row_folds
    assert all(len(set(folds[labels.row_groups == group])) == 1 for group in range(10))
    assert np.bincount(folds).tolist() == [12] * 5


@pytest.mark.parametrize(
    ("words", "count"), [(["may"], 1), (["april", "may"], 1), (["may", "might"], 0)]
)
def test_month_is_excluded_only_from_list_of_hedges(words, count):
    assert len(find_hedges("It rained in May.", words)) == count
