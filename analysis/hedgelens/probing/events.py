"""Finding events: matches of a word list or a pattern, or given character spans."""

import unicodedata
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import pandas as pd
import regex

from hedgelens.errors import InputError
from hedgelens.probing.text_alignment import align_characters
from hedgelens.probing.tokens import GIVEN_RESPONSE, decode_losslessly, locate_tokens
from hedgelens.probing.word_lists import find_word_tokens

_PATTERN_TIMEOUT_SECONDS = 2  # for each response
_MAX_LISTED_WORDS = 20


@dataclass(frozen=True)
class EventSpec:
    """What counts as an event. Exactly one field is set.

    A span is a response's id, the start and end offsets of characters in that response, and the
    text that is expected there, or "".
    """

    words: tuple[str, ...] = ()
    pattern: str | None = None
    spans: tuple[tuple[str, int, int, str], ...] = ()


def find_events(response_table: pd.DataFrame, event_spec: EventSpec) -> pd.DataFrame:
    """Return a row per event: its `response` index, its first token's `position`, and its `word`.

    Spans and patterns refer to a given response exactly as it was given, and to a generated one
    without its reasoning block. An event that starts inside a reasoning block is omitted.
    """
    spans_by_id: dict[str, list[tuple[int, int, str]]] = {}
    for response_id, start, end, expected_text in event_spec.spans:
        spans_by_id.setdefault(response_id, []).append((start, end, expected_text))

    rows = []
    columns = response_table.reindex(columns=["id", "pieces", "response_start", GIVEN_RESPONSE])
    for index, row in enumerate(columns.itertuples(index=False)):
        response_id, all_pieces, response_start, given_text = row
        pieces = all_pieces[response_start:].tolist()
        spans = spans_by_id.get(response_id, [])
        if event_spec.words:
            events = find_word_tokens(pieces, event_spec.words)
        elif isinstance(given_text, str):
            matches = list(_find_matches(given_text, response_id, event_spec.pattern, spans))
            events = _locate_in_given_text(matches, given_text, all_pieces.tolist(), response_start)
        else:
            text = decode_losslessly(pieces)
            events = locate_tokens(
                pieces, _find_matches(text, response_id, event_spec.pattern, spans)
            )
        rows += [(index, position, word) for position, word in events]
    dtypes = {"response": int, "position": int, "word": str}
    return pd.DataFrame(rows, columns=list(dtypes)).astype(dtypes)


def find_event_positions(pieces: Sequence[bytes], event_spec: EventSpec) -> list[int]:
    """Return the position, from 1, of each match of the words or the pattern in `pieces`."""
    if event_spec.pattern:
        matches = _find_matches(decode_losslessly(pieces), "a rollout", event_spec.pattern, ())
        events = locate_tokens(pieces, matches)
    else:
        events = find_word_tokens(pieces, event_spec.words)
    return [position for position, _ in events]


def describe_unmatched(event_spec: EventSpec, matched_words: Set[str]) -> str | None:
    """Return a message naming the pattern or the words that are absent from `matched_words`."""
    if event_spec.pattern and not matched_words:
        return f"The pattern {event_spec.pattern} matches nothing."
    unmatched_words = sorted({*event_spec.words} - matched_words)
    if not unmatched_words:
        return None
    names = ", ".join(map(repr, unmatched_words[:_MAX_LISTED_WORDS]))
    message = (
        f"{len(unmatched_words)} of a word list's {len(event_spec.words)} entries match nothing: "
        f"{names}"
    )
    if len(unmatched_words) > _MAX_LISTED_WORDS:
        message += ", …"
    if any(regex.search(r"[\\*+?|\[\]^$]", word) for word in unmatched_words):
        message += " A word list is plain text: give a regular expression as `pattern`."
    return message


def _find_matches(
    text: str, response_id: str, pattern: str | None, spans: Sequence[tuple[int, int, str]]
) -> Iterator[tuple[int, str]]:
    """Yield the start offset and normalized text of each match of `pattern`, or else each span."""
    if pattern:
        spans = [(*span, "") for span in _find_pattern_spans(pattern, response_id, text)]
    for start, end, expected_text in spans:
        if end > len(text):
            raise InputError(
                f"The span {start} to {end} passes the end of the response to {response_id}, "
                f"which has {len(text)} characters."
            )
        word = text[start:end].encode(errors="replace").decode()
        if expected_text and _normalize_text(expected_text) != _normalize_text(word):
            raise InputError(
                f"The span {start} to {end} of the response to {response_id} has the `text` "
                f"{expected_text!r:.100}, but the response has {word!r:.100} there. Offsets count "
                "the Unicode code points of the response as it was given."
            )
        yield start, " ".join(word.lower().split())


def _normalize_text(text: str) -> str:
    """Return `text` without what a table reader can change: its white space and normal form."""
    return "".join(unicodedata.normalize("NFC", text).split())


def _find_pattern_spans(pattern: str, response_id: str, text: str) -> list[tuple[int, int]]:
    try:
        matches = regex.finditer(pattern, text, timeout=_PATTERN_TIMEOUT_SECONDS)
        return [match.span() for match in matches if match[0]]
    except TimeoutError:
        raise InputError(
            f"The pattern took over {_PATTERN_TIMEOUT_SECONDS} seconds on the response to "
            f"{response_id}."
        ) from None


def _locate_in_given_text(
    matches: list[tuple[int, str]], given_text: str, pieces: list[bytes], response_start: int
) -> list[tuple[int, str]]:
    """Return the response position of each of `matches`, whose offsets index `given_text`."""
    if not matches:
        return []
    indices = align_characters(given_text, decode_losslessly(pieces))
    assert indices is not None  # checked when the given text was attached
    events = locate_tokens(pieces, [(indices[start], word) for start, word in matches])
    return [
        (position - response_start, word)
        for position, word in events
        if response_start < position <= len(pieces)
    ]
