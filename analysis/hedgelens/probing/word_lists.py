"""Finding the entries of a word list in text."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

import regex
from pydantic import StrictStr

from hedgelens.arguments import Words, validate_arguments
from hedgelens.probing.tokens import decode_losslessly, locate_tokens

HEDGES = (
    "perhaps",
    "might",
    "could",
    "approximately",
    "may",
    "maybe",
    "possibly",
    "probably",
    "likely",
    "unlikely",
    "roughly",
    "potentially",
)

_DATE_AFTER = re.compile(r"(,| of)? (\d{4}|\d{1,2}(st|nd|rd|th)?)\b(?![.,]\d|%)", re.IGNORECASE)
_DATE_BEFORE = re.compile(
    r"(\b(in|by|of|on|until|till|since|during|from|through|to|and|or|before|after|around|between|"
    r"early|late|mid|next|last|every|\d{1,2}(st|nd|rd|th)?)[ -]|/)[*_]*$",
    re.IGNORECASE,
)
_LOWER_CASE_DATE_BEFORE = re.compile(r"\b(in|until|since|during|early|late|mid)[ -]$")
_SENTENCE_START = re.compile(r"(^|[.!?:]\s|\n)[\W_]*$")
_NEXT_WORD = re.compile(r"[*_]* [*_]*([^\W\d_]+)")
_FOLLOWS_NOUN = re.compile(r"is|was|will|would|has|had|and|or|to|through|of|in|sees|saw|marks")
_NON_VERB = re.compile(
    f"{_FOLLOWS_NOUN.pattern}|the|an?|this|that|these|those|i|we|you|he|she|it|they|there|when|"
    "but|at|for|with|after|before|next|last|were|are",
    re.IGNORECASE,
)
_OR_MODAL_AFTER = re.compile(r" or (may|might) ", re.IGNORECASE)
_TITLE_CASE_BEFORE = re.compile(r"\w [A-Z][a-z]+ $")

# Scripts that put no spaces between words, in which an entry matches wherever it occurs.
_UNSPACED_SCRIPT = (
    r"[\p{Han}\p{Hiragana}\p{Katakana}ー\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}]"
)
_COMBINING_MARK = r"[[\p{M}\u200c\u200d]--\p{Variation_Selector}]"
# Not \w, which would count Markdown's underscores as letters.
_WORD_CHARACTER = rf"[[\p{{L}}\p{{N}}{_COMBINING_MARK}]--{_UNSPACED_SCRIPT}]"
_LAST_WORD_CHARACTER = regex.compile(rf"{_WORD_CHARACTER}\Z", regex.V1)


@validate_arguments
def find_hedges(text: StrictStr, words: Words = HEDGES) -> list[tuple[int, int]]:
    """Return the (start, end) character offsets of whole `words` and phrases, in any letter case.

    The month May is not a match if `words` holds one of `HEDGES` other than "may".
    """
    return [span for span, _ in find_word_matches(text, words)]


def find_word_matches(text: str, words: Iterable[str]) -> Iterator[tuple[tuple[int, int], str]]:
    """Yield the (start, end) offsets of each match in `text`, and the entry that it matches."""
    pattern, entries, excludes_month = _compile_word_list(tuple(words))
    for match in pattern.finditer(text):
        start, end = match.span()
        text_before, text_after = text[max(start - 40, 0) : start], text[end : end + 80]
        if excludes_month and _is_month(match[0], text_before, text_after):
            continue
        yield (start, end), entries[match.lastindex - 1]


def find_word_tokens(pieces: Sequence[bytes], words: Iterable[str]) -> list[tuple[int, str]]:
    """Return the position (from 1) of the first token of each match, and the matched entry."""
    word_matches = find_word_matches(decode_losslessly(pieces), words)
    return locate_tokens(pieces, ((start, word) for (start, _), word in word_matches))


def ends_inside_word(text: str) -> bool:
    """Return whether a letter appended to `text` would continue its last word."""
    return _LAST_WORD_CHARACTER.search(text) is not None


@functools.lru_cache(maxsize=64)
def _compile_word_list(words: tuple[str, ...]) -> tuple[regex.Pattern, list[str], bool]:
    """Return a pattern with a group per entry, those entries, and whether to exclude the month."""
    entries = sorted(filter(str.strip, words), key=lambda word: -len("".join(word.split())))
    groups = "|".join(f"({_build_entry_pattern(entry.strip())})" for entry in entries) or "(?!)"
    # Checked first, so that the entries are not all tried at every letter of a word.
    word_start = f"(?:(?<!{_WORD_CHARACTER})|(?={_UNSPACED_SCRIPT}))"
    pattern = regex.compile(f"{word_start}(?:{groups})", regex.IGNORECASE | regex.V1)
    other_entries = {entry.strip().lower() for entry in entries} - {"may"}
    return pattern, entries, not other_entries.isdisjoint(HEDGES)


def _build_entry_pattern(entry: str) -> str:
    """Return a pattern for `entry` in any normal form, up to the end of a word."""
    forms = dict.fromkeys([entry, *(unicodedata.normalize(form, entry) for form in ("NFC", "NFD"))])
    pattern = "|".join(r"\s+".join(map(regex.escape, form.split())) for form in forms)
    pattern = re.sub("[iIİı]", "[iIİı]", re.sub("['’]", "['’]", pattern))
    continuation = _COMBINING_MARK if regex.match(_UNSPACED_SCRIPT, entry[-1]) else _WORD_CHARACTER
    return f"(?:{pattern})(?!{continuation})"


def _is_month(word: str, text_before: str, text_after: str) -> bool:
    """Return whether `word` is the month May, judging by the surrounding text."""
    if word.lower() != "may":
        return False
    if _DATE_AFTER.match(text_after):
        return True
    next_word_match = _NEXT_WORD.match(text_after)
    next_word = next_word_match[1] if next_word_match else ""
    is_in_title = next_word.istitle() and _TITLE_CASE_BEFORE.search(text_before)
    if word != "May" or is_in_title:
        # Letter case is uninformative here. "logged in may vote" is not a date: a verb follows.
        date_pattern = _LOWER_CASE_DATE_BEFORE if word == "may" else _DATE_BEFORE
        if not date_pattern.search(text_before):
            return False
        if not next_word:
            return True
        return bool(_NON_VERB.fullmatch(next_word)) and not _OR_MODAL_AFTER.match(text_after)
    if _DATE_BEFORE.search(text_before):
        return True
    # A capital marks the month or a name, except at the start of a sentence or in a title.
    if not next_word or _FOLLOWS_NOUN.fullmatch(next_word.lower()):
        return True
    return not (_SENTENCE_START.search(text_before) or next_word[0].isupper())
