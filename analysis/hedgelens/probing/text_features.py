"""Sparse features of the text that precedes each anchor, for the text baselines."""

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from scipy import sparse

from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import Labels
from hedgelens.probing.prefix_events import mark_completed_events
from hedgelens.probing.tokens import get_response_values

# The feature kinds of each baseline.
BASELINES = {
    "position": ("position",),
    "ngrams": ("ngrams",),
    "text": ("position", "ngrams", "bag", "prompt", "sentence", "earlier"),
}
_BAG_TOKEN_COUNT, _BAG_DECAY = 20, 0.85
_MAX_EVENT_COUNT = 4
_SENTENCE_END = re.compile(rb"[.!?:]\W*$|\n")


def build_text_features(
    responses: pd.DataFrame, labels: Labels, kinds: Sequence[str], event_spec: EventSpec
) -> sparse.csr_array:
    """Build the features named in `kinds`, shape `(row_count, feature_count)`.

    The row of anchor t depends on the prompt and on response positions 1 to t only.
    `event_spec` defines the events that the kind "earlier" counts.
    """
    response_pieces = zip(get_response_values(responses, "pieces"), labels.lengths, strict=False)
    all_pieces = [piece for pieces, length in response_pieces for piece in pieces[:length]]
    token_ids, vocabulary = pd.factorize(np.array(all_pieces, object))
    anchors = labels.row_anchors
    builders = {
        "position": lambda: [_encode_one_hot(_bin_counts(anchors))],
        "ngrams": lambda: _build_ngram_features(token_ids, anchors),
        "bag": lambda: [_build_bag_of_words(token_ids, vocabulary, anchors)],
        "prompt": lambda: [_build_prompt_features(responses["prompt"])[labels.row_responses]],
        "sentence": lambda: _build_sentence_features(token_ids, vocabulary, anchors),
        "earlier": lambda: _build_event_features(
            mark_completed_events(responses, labels.lengths, event_spec), anchors
        ),
    }
    return sparse.hstack([block for kind in kinds for block in builders[kind]()], format="csr")


def _lag_values(values: np.ndarray, anchors: np.ndarray, lag: int) -> np.ndarray:
    """Return the value of the token `lag` steps back (1 is the last one read), or -1 if none."""
    return np.where(anchors >= lag, np.roll(values, lag), -1)


def _count_tokens_since(is_marked: np.ndarray, anchors: np.ndarray) -> np.ndarray:
    """Count the tokens read since the response's last marked token, or -1 if there is none."""
    rows = np.arange(len(anchors))
    follows_mark = _lag_values(is_marked.astype(int), anchors, 1) == 1
    latest_rows = np.maximum.accumulate(np.where(follows_mark, rows, -1))
    return np.where(latest_rows > rows - anchors, rows - latest_rows, -1)


def _build_ngram_features(token_ids: np.ndarray, anchors: np.ndarray) -> list[sparse.csr_array]:
    """Encode every contiguous n-gram among the last three tokens."""
    lagged = [_lag_values(token_ids, anchors, lag) for lag in (1, 2, 3)]
    return [
        _encode_one_hot(*lagged[start:stop]) for start in range(3) for stop in range(start + 1, 4)
    ]


def _build_bag_of_words(
    token_ids: np.ndarray, vocabulary: np.ndarray, anchors: np.ndarray
) -> sparse.csr_array:
    """Encode the last `_BAG_TOKEN_COUNT` tokens, case-folded, with exponential decay."""
    normalised = np.array([piece.strip().lower() for piece in vocabulary], object)
    word_ids, words = pd.factorize(normalised)
    lags = range(1, _BAG_TOKEN_COUNT + 1)
    lagged = np.column_stack([_lag_values(word_ids[token_ids], anchors, lag) for lag in lags])
    rows, lag_indices = np.nonzero(lagged >= 0)
    values = (_BAG_DECAY**lag_indices / 2).astype(np.float32)
    return sparse.csr_array((values, (rows, lagged[rows, lag_indices])), (len(anchors), len(words)))


def _build_sentence_features(
    token_ids: np.ndarray, vocabulary: np.ndarray, anchors: np.ndarray
) -> list[sparse.csr_array]:
    """Encode the position in the sentence, and the sentence's first token."""
    ends_sentence = np.array([bool(_SENTENCE_END.search(piece)) for piece in vocabulary], bool)
    tokens_since_end = _count_tokens_since(ends_sentence[token_ids], anchors)
    positions = np.where(tokens_since_end < 0, anchors, tokens_since_end)
    first_tokens = np.where(positions > 0, token_ids[np.arange(len(anchors)) - positions], -1)
    return [_encode_one_hot(_bin_counts(positions)), _encode_one_hot(first_tokens)]


def _build_event_features(is_completed: np.ndarray, anchors: np.ndarray) -> list[sparse.csr_array]:
    """Encode the distance to the last completed event, and the number of completed events."""
    corpus_counts = is_completed.cumsum() - is_completed
    event_counts = corpus_counts - corpus_counts[np.arange(len(anchors)) - anchors]
    return [
        _encode_one_hot(_bin_counts(_count_tokens_since(is_completed, anchors))),
        _encode_one_hot(event_counts.clip(max=_MAX_EVENT_COUNT)),
    ]


def _build_prompt_features(prompts: pd.Series) -> sparse.csr_array:
    """Return a unit-length row for each prompt, over the words that occur in several prompts."""
    words = prompts.map(lambda text: sorted({*re.findall(r"\w+", text.lower())})).explode().dropna()
    words = words[words.duplicated(keep=False)]
    columns, vocabulary = pd.factorize(words)
    values = (words.groupby(level=0).transform("size") ** -0.5).to_numpy(np.float32)
    return sparse.csr_array((values, (words.index, columns)), (len(prompts), len(vocabulary)))


def _bin_counts(counts: np.ndarray) -> np.ndarray:
    """Round `counts` of 32 and more down to a multiple of 8."""
    return np.where(counts < 32, counts, counts // 8 * 8)


def _encode_one_hot(*values: np.ndarray) -> sparse.csr_array:
    """One-hot encode the combinations of `values`. A combination that occurs once has no column."""
    columns = pd.DataFrame(dict(enumerate(values))).groupby([*range(len(values))]).ngroup()
    counts, rows = np.bincount(columns.to_numpy(int)), np.arange(len(columns))
    ones = np.ones(len(rows), np.float32)
    return sparse.csr_array((ones, (rows, columns)), (len(rows), len(counts)))[:, counts > 1]
