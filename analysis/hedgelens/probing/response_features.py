"""Labels and features with one row per response, for a probe of whole responses."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
import pandas as pd
from scipy import sparse

from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import Labels, build_labels
from hedgelens.probing.tokens import LACKS_FIRST_ANCHOR

Pooling = Literal["mean", "last"]

# The standard deviation of a length, beside bags of unit norm. It weakens the penalty on lengths,
# so that they are not outweighed by the noise of many rare words.
_LENGTH_SCALE = 3
_LENGTH_QUANTILES = np.linspace(0, 1, 21)[:-1]


def locate_activation_rows(responses: pd.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return where each response's rows start and stop among the rows of all response tokens.

    An anchor with no activation is excluded. A response with no row has `start >= stop`.
    """
    lengths = (responses["tokens"].map(len) - responses["response_start"]).to_numpy(int)
    stops = lengths.cumsum()
    starts = stops - lengths
    if LACKS_FIRST_ANCHOR in responses:
        starts += responses[LACKS_FIRST_ANCHOR].to_numpy(int)
    return starts, stops


def pool_activations(
    activations: np.ndarray, starts: np.ndarray, stops: np.ndarray, pooling: Pooling
) -> np.ndarray:
    """Reduce each nonempty range of rows to one row, giving float32 `(len(starts), width)`."""
    if pooling == "last":
        return np.array(activations[stops - 1], np.float32)
    means = [
        activations[start:stop].mean(axis=0, dtype=np.float64)
        for start, stop in zip(starts, stops, strict=True)
    ]
    return np.array(means, np.float32)


def build_response_labels(
    responses: pd.DataFrame, is_positive: np.ndarray, fold_count: int, seed: int
) -> Labels:
    """Return labels with one anchor per response, which has an event where `is_positive`."""
    labels = build_labels(responses, EventSpec(), None, fold_count, seed)
    table = labels.responses.drop(columns=LACKS_FIRST_ANCHOR, errors="ignore")
    events = pd.DataFrame({"response": np.flatnonzero(is_positive), "position": 1, "word": ""})
    return replace(
        labels, responses=table.assign(first_row=np.arange(len(table)), length=1), hedges=events
    )


def build_response_text_features(responses: pd.DataFrame) -> sparse.csr_array:
    """Return the text baseline's features, shape `(len(responses), feature_count)`.

    Pooled activations encode position, so these include every length that determines it.
    """
    tokens, reasoning = [], []
    for pieces, start in zip(responses["pieces"], responses["response_start"], strict=True):
        folded_pieces = [piece.strip().lower() for piece in pieces]
        tokens.append(folded_pieces[start:])
        reasoning.append(folded_pieces[:start])
    prompt_words = [re.findall(r"\w+|\S", prompt.lower()) for prompt in responses["prompt"]]
    bags: list[Sequence[Sequence[object]]] = [
        prompt_words,
        reasoning,
        tokens,
        [list(itertools.pairwise(response)) for response in tokens],
        [response[:1] for response in tokens],
        [response[-2:-1] for response in tokens],
        [response[-1:] for response in tokens],
        [[ended] for ended in responses["ended"]],
    ]
    # An imported run has no prompt tokens, so its prompts' words approximate them.
    prompt_lengths, reasoning_lengths, response_lengths = (
        np.array([len(sequence) for sequence in sequences])
        for sequences in (responses.get("prompt_tokens", prompt_words), reasoning, tokens)
    )
    total_lengths = prompt_lengths + reasoning_lengths + response_lengths
    lengths = (prompt_lengths, reasoning_lengths, response_lengths, total_lengths)
    blocks = [*map(_encode_bags, bags), *map(_encode_lengths, lengths)]
    return sparse.hstack(blocks, format="csr", dtype=np.float32)


def _encode_bags(bags: Sequence[Sequence[object]]) -> sparse.csr_array:
    """Return a unit-norm row of log counts for each bag, over the items that several bags have."""
    items = pd.Series(list(bags)).explode().dropna()
    columns, vocabulary = pd.factorize(items)
    shape = (len(bags), len(vocabulary))
    counts = sparse.csr_array((np.ones(len(items)), (items.index, columns)), shape)
    weights = counts[:, (counts > 0).sum(axis=0) > 1].log1p()
    norms = np.sqrt(weights.power(2).sum(axis=1))
    return sparse.diags_array(1 / np.where(norms > 0, norms, 1)) @ weights


def _encode_lengths(lengths: np.ndarray) -> sparse.csr_array:
    """Encode `lengths` by logarithm, and by steps at quantiles for a non-monotonic relation."""
    logarithms = np.log1p(lengths)
    steps = lengths[:, None] > np.unique(np.quantile(lengths, _LENGTH_QUANTILES))
    if not steps.any():
        return sparse.csr_array((len(lengths), 0))
    scaled = _LENGTH_SCALE * (logarithms - logarithms.mean()) / logarithms.std()
    return sparse.csr_array(np.column_stack([scaled, steps]))
