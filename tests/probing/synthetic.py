"""Synthetic responses, labels and scores with known properties."""

import numpy as np
import pandas as pd
from scipy.stats import norm

from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import build_labels

HEDGE_TOKEN_ID = 0  # the token id of " might"
HEDGE_EVENT_SPEC = EventSpec(("might",))
_DIGITS_TO_LETTERS = str.maketrans("0123456789", "abcdefghij")


def _get_piece(token_id):
    if token_id == HEDGE_TOKEN_ID:
        return b" might"
    return f" w{token_id}".translate(_DIGITS_TO_LETTERS).encode()


def build_response_table(token_lists, groups=None, ended=False):
    """Build a response table. Token 0 is a hedge, and token n is `w` followed by n in letters."""
    ids = [str(index) for index in range(len(token_lists))]
    return pd.DataFrame(
        {
            "id": ids,
            "prompt": "Why?",
            "group": groups or ids,
            "tokens": [np.array(tokens, int) for tokens in token_lists],
            "pieces": [np.array([*map(_get_piece, tokens)], object) for tokens in token_lists],
            "response_start": 0,
            "ended": ended,
        }
    )


def label_words(response_table, words=("might",), cut_at_repeat=None, folds=5):
    """Label `words` in the response table `response_table`, with seed 0."""
    return build_labels(response_table, EventSpec(tuple(words)), cut_at_repeat, folds, 0)


def build_random_corpus(response_count=40, length=60, rate=0.04, seed=0):
    """Return random responses in groups of two, with hedges at `rate`, and their labels."""
    rng = np.random.default_rng(seed)
    tokens = rng.integers(1, 20, (response_count, length))
    tokens[rng.random(tokens.shape) <= rate] = HEDGE_TOKEN_ID
    response_table = build_response_table(
        tokens.tolist(), [str(index // 2) for index in range(response_count)]
    )
    return response_table, label_words(response_table)


def sample_noise(labels, width=12, seed=0):
    """Return standard normal values, shape `(row_count, width)`."""
    return np.random.default_rng(seed).standard_normal(
        (len(labels.row_responses), width), np.float32
    )


def sample_informative_scores(labels, strength, offsets=10, seed=0):
    """Return scores, shape `(row_count, offsets)`, whose AUC is `compute_expected_auc`'s."""
    Y = labels.build_label_matrix(range(1, offsets + 1))
    return sample_noise(labels, offsets, seed) + strength * np.nan_to_num(Y)


def compute_expected_auc(strength):
    """Return the AUC of two unit normal distributions whose means differ by `strength`."""
    return norm.cdf(strength / np.sqrt(2))


def tokenize_texts(texts):
    """Return a response table with one token for each whitespace-separated word of `texts`."""
    pieces = [np.array([f" {word}".encode() for word in text.split()], object) for text in texts]
    table = pd.DataFrame({"id": range(len(texts)), "response_start": 0, "ended": True})
    return table.assign(prompt="Why?", group=table["id"], pieces=pieces, tokens=pieces)


def label_texts(texts):
    """Return the labels of `texts`, in which the word "x" is the event."""
    return label_words(tokenize_texts(texts), ["x"])


def sample_activations_with_signal(labels, offsets, strength=4.0):
    """Return noise whose column k - 1 rises k tokens before each event, for each k of `offsets`."""
    activations = sample_noise(labels)
    for offset in offsets:
        is_event = np.nan_to_num(labels.build_label_matrix([offset])[:, 0])
        activations[:, offset - 1] += strength * is_event
    return activations
