"""Mapping character offsets in a given response to offsets in the text of its tokens.

A chat template may add or strip whitespace, a tokenizer may normalize Unicode, and the first and
last tokens may include neighbouring text. Both texts still have the same base characters.
"""

import unicodedata
from collections.abc import Sequence

_IGNORED_CATEGORIES = ("Cc", "Cf")  # control and format characters, which normalizers may remove
_SENTENCEPIECE_SPACE = "▁"


def align_characters(given_text: str, token_text: str) -> Sequence[int] | None:
    """Return the index in `token_text` of each character of `given_text`.

    Whitespace that was removed maps to the next base character, or to `len(token_text)` if there is
    none. Returns None if `token_text` does not contain the base characters of `given_text`.
    """
    if (exact_start := token_text.rfind(given_text)) >= 0:
        return range(exact_start, exact_start + len(given_text))
    given_bases, given_indices = _extract_base_characters(given_text)
    token_bases, token_indices = _extract_base_characters(token_text)
    if (base_start := token_bases.rfind(given_bases)) < 0:
        return None
    anchors: dict[int, int] = {}
    for given_index, token_index in zip(given_indices, token_indices[base_start:], strict=False):
        anchors.setdefault(given_index, token_index)

    indices = [len(token_text)] * (len(given_text) + 1)
    for given_index in reversed(range(len(given_text))):
        next_index = indices[given_index + 1]
        if given_index in anchors:
            indices[given_index] = anchors[given_index]
        elif token_text.endswith(given_text[given_index], 0, next_index):
            indices[given_index] = next_index - 1
        else:
            indices[given_index] = next_index
    for given_index, character in enumerate(given_text[1:], start=1):
        was_preserved = token_text.startswith(character, indices[given_index])
        if unicodedata.combining(character) and not was_preserved:  # composed with its base
            indices[given_index] = indices[given_index - 1]
    return indices[:-1]


def is_tokenization_of(given_text: str, pieces: Sequence[bytes], response_start: int) -> bool:
    """Return whether `given_text` covers `pieces[response_start:]`, and `pieces` all of it."""
    token_text = b"".join(pieces).decode(errors="surrogateescape")
    inner_text = b"".join(pieces[response_start + 1 : -1]).decode(errors="ignore")
    given_bases, _ = _extract_base_characters(given_text)
    token_bases, _ = _extract_base_characters(token_text)
    inner_bases, _ = _extract_base_characters(inner_text)
    return given_bases in token_bases and inner_bases in given_bases


def _extract_base_characters(text: str) -> tuple[str, list[int]]:
    """Return `text` decomposed, case-folded and without whitespace or accents, with indices."""
    bases, indices = [], []
    for index, character in enumerate(text):
        for part in unicodedata.normalize("NFKD", character).casefold():
            if part.isspace() or part == _SENTENCEPIECE_SPACE or unicodedata.combining(part):
                continue
            if unicodedata.category(part) not in _IGNORED_CATEGORIES:
                bases.append(part)
                indices.append(index)
    return "".join(bases), indices
