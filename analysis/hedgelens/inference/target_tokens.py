"""The tokens whose probabilities sum to the target probability (`mass`) of a word list."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from hedgelens.probing.word_lists import ends_inside_word, find_word_matches
lazy from hedgelens.backend.vocabulary import Vocabulary

_CANDIDATE_IDS: WeakKeyDictionary[object, dict[tuple[str, ...], list[int]]] = WeakKeyDictionary()


class TargetTokens:
    """The tokens of `vocabulary` that the labels count as one of `words` by themselves.

    `unscorable_words` lists the entries whose probability is not that of such a token: phrases,
    words of several tokens, and numbers, whose tokens also start longer numbers.
    """

    def __init__(self, vocabulary: Vocabulary, words: Sequence[str]) -> None:
        self._vocabulary, self._words = vocabulary, tuple(words)
        candidate_ids = _find_candidate_ids(vocabulary, self._words)
        words_by_id = self._match_tokens(candidate_ids, preceding_text="it ")
        self._ids_at_word_start = tuple(words_by_id)
        self._ids_inside_word = tuple(self._match_tokens(candidate_ids, preceding_text="it"))
        single_token_words = {
            word for token_id, word in words_by_id.items() if self._is_usual_spelling(token_id)
        }
        self.unscorable_words = [
            word
            for word in filter(str.strip, self._words)
            if word.strip()[-1].isdecimal() or not self._matches_any(word, single_token_words)
        ]

    def select(self, preceding_ids: Sequence[int]) -> tuple[int, ...]:
        """Return the target token ids for the position that follows `preceding_ids`.

        A token without a leading space is included only where it would start a word.
        """
        preceding_bytes = b"".join(map(self._vocabulary.get_piece, preceding_ids))
        if ends_inside_word(preceding_bytes.decode(errors="replace")):
            return self._ids_inside_word
        return self._ids_at_word_start

    def _match_tokens(self, token_ids: Sequence[int], preceding_text: str) -> dict[int, str]:
        """Return the matched entry of each token that holds a match after `preceding_text`."""
        words_by_id = {}
        for token_id in token_ids:
            text = preceding_text + self._vocabulary.get_text(token_id)
            # The verb that follows tells the hedge "may" from the month.
            for (start, _), word in find_word_matches(f"{text} be", self._words):
                if len(preceding_text) <= start < len(text):
                    words_by_id[token_id] = word
        return words_by_id

    def _is_usual_spelling(self, token_id: int) -> bool:
        """Return whether the token's word is still one token when it follows a space."""
        token_ids = self._vocabulary.tokenize_continuation(
            " " + self._vocabulary.get_text(token_id).strip()
        )
        return (
            sum(bool(self._vocabulary.get_piece(other_id).strip()) for other_id in token_ids) == 1
        )

    @staticmethod
    def _matches_any(word: str, spellings: set[str]) -> bool:
        """Return whether `word` matches one of `spellings`, which may differ from it in case."""
        return word in spellings or any(any(find_word_matches(text, [word])) for text in spellings)


def _find_candidate_ids(vocabulary: Vocabulary, words: tuple[str, ...]) -> list[int]:
    """Return the tokens whose text holds one of `words`. The scan is done once per vocabulary."""
    ids_by_words = _CANDIDATE_IDS.setdefault(vocabulary, {})
    if words not in ids_by_words:
        control_ids = set(vocabulary.tokenizer.control_tokens.values())
        ids_by_words[words] = [
            token_id
            for token_id in range(vocabulary.size)
            if token_id not in control_ids
            and any(find_word_matches(vocabulary.get_text(token_id), words))
        ]
    return ids_by_words[words]


def describe_unscorable_words(words: Sequence[str], model_name: str) -> str:
    """Return the reason why the target probability of `words` is undefined, as a clause."""
    names = ", ".join(map(repr, words))
    return (
        f"the next-token probability of {names} is undefined for {model_name}, since each is a "
        "phrase, a number or a word of several tokens"
    )
