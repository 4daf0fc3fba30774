"""Events as far as a prefix of the response shows them.

An event is labelled at its first token, but whether it is an event can depend on later tokens:
the rest of a phrase, or a pattern's lookahead. A feature may use only the prefix.
"""

import codecs
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import regex

from hedgelens.errors import InputError
from hedgelens.probing.events import EventSpec, find_events
from hedgelens.probing.tokens import get_response_values
from hedgelens.probing.word_lists import find_word_matches

_MAX_PATTERN_MATCH_CHARACTERS = 512
_WORD_CONTEXT_CHARACTERS = 16
_PATTERN_TIMEOUT_SECONDS = 2


def mark_completed_events(
    response_table: pd.DataFrame, lengths: np.ndarray, event_spec: EventSpec
) -> np.ndarray:
    """Return, for each token, whether an event first appears in the prefix that ends with it.

    `lengths` is the number of tokens to use from each response. The result is a boolean array of
    shape `(lengths.sum(),)`. A span appears with its last character.
    """
    is_completed, first_rows = np.zeros(lengths.sum(), bool), lengths.cumsum() - lengths
    if event_spec.spans:
        last_characters = tuple(
            (response_id, max(end - 1, start), end, "")
            for response_id, start, end, _ in event_spec.spans
        )
        events = find_events(response_table[: len(lengths)], EventSpec(spans=last_characters))
        events = events[events["position"] <= lengths[events["response"]]]
        is_completed[first_rows[events["response"]] + events["position"] - 1] = True
        return is_completed
    response_pieces = get_response_values(response_table, "pieces")
    for pieces, first_row, length in zip(response_pieces, first_rows, lengths, strict=False):
        decoder = codecs.getincrementaldecoder("utf-8")(errors="surrogateescape")
        token_texts = [decoder.decode(piece) for piece in pieces[:length]]
        token_ends = list(itertools.accumulate(map(len, token_texts)))
        for index in _scan_prefixes("".join(token_texts), token_ends, event_spec):
            is_completed[first_row + index] = True
    return is_completed


def _scan_prefixes(text: str, token_ends: Sequence[int], event_spec: EventSpec) -> Iterator[int]:
    """Yield the index of each token whose prefix has a match after the previous match's end."""
    max_match_length = max(map(len, event_spec.words), default=_MAX_PATTERN_MATCH_CHARACTERS)
    pattern = regex.compile(event_spec.pattern) if event_spec.pattern else None
    match_end = 0
    for index, (token_start, token_end) in enumerate(itertools.pairwise([0, *token_ends])):
        search_start = max(token_start - max_match_length, 0)
        if pattern:
            spans = _find_pattern_spans(pattern, text, search_start, token_end)
        else:
            spans = _find_word_spans(event_spec.words, text, search_start, token_end)
        if any(start >= match_end for start, _ in spans):
            yield index
        if spans:
            match_end = max(match_end, spans[-1][1])


def _find_pattern_spans(
    pattern: regex.Pattern, text: str, start: int, stop: int
) -> list[tuple[int, int]]:
    """Return the non-empty matches of `pattern` in `text[:stop]` from character `start` on."""
    try:
        pattern_matches = pattern.finditer(text, start, stop, timeout=_PATTERN_TIMEOUT_SECONDS)
        return [match.span() for match in pattern_matches if match[0]]
    except TimeoutError:
        raise InputError(
            f"`pattern` {pattern.pattern!r} exceeded the timeout of {_PATTERN_TIMEOUT_SECONDS} "
            "seconds on a prefix of a response."
        ) from None


def _find_word_spans(
    words: Sequence[str], text: str, start: int, stop: int
) -> list[tuple[int, int]]:
    """Return the matches of `words` in `text[:stop]` from character `start` on."""
    context_start = max(start - _WORD_CONTEXT_CHARACTERS, 0)
    return [
        (context_start + match_start, context_start + match_end)
        for (match_start, match_end), _ in find_word_matches(text[context_start:stop], words)
        if context_start + match_start >= start
    ]
