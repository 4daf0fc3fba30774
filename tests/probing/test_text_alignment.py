import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from hedgelens.probing.text_alignment import align_characters

WORDS = st.sampled_from(["a", "7", "e\u0301", "é", "\u095c", "ﬁ", "\u1112\u1161", " ", "\r\n"])


@given(
    st.lists(WORDS),
    st.lists(WORDS),
    st.sampled_from(["NFC", "NFD", "NFKC"]),
    st.sampled_from(["", " ", "<think>a7</think>\n"]),
)
def test_offset_survives_normalization_trimming_and_prefix(before, after, form, prefix):
    given_text = "".join([*before, "7", *after])
    token_text = prefix + unicodedata.normalize(form, given_text.strip())
    expected = len(prefix + unicodedata.normalize(form, "".join(before).lstrip()))
    assert align_characters(given_text, token_text)[len("".join(before))] == expected


def test_removed_whitespace_maps_to_next_character_and_accent_to_its_base():
    assert align_characters("\n\ne\u0301 b\n", " é b") == [1, 1, 1, 1, 2, 3, 4]


def test_different_text_does_not_align():
    assert align_characters("a cat", "a dog") is None
