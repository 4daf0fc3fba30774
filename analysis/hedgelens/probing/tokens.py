"""Views of a response table: as texts, as token lists, and as a table with a row per token."""

import itertools
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from hedgelens.datasets.activations.alignment import HAS_ACTIVATION
from hedgelens.probing.text_alignment import is_tokenization_of

# An optional column: a response's text as it was given, which span offsets index.
GIVEN_RESPONSE = "given_response"
# An optional column: whether imported activations have no row for a response's anchor 0.
LACKS_FIRST_ANCHOR = "lacks_first_anchor"


def get_response_values(response_table: pd.DataFrame, column: str) -> list[list]:
    """Return each response's `column`, `tokens` or `pieces`, without its reasoning block."""
    rows = zip(response_table[column], response_table["response_start"], strict=True)
    return [values[start:].tolist() for values, start in rows]


def get_response_texts(response_table: pd.DataFrame) -> list[str]:
    """Return the text that span offsets index: the given one, or that of the response's tokens."""
    texts = [
        b"".join(pieces).decode(errors="replace")
        for pieces in get_response_values(response_table, "pieces")
    ]
    for index, given_text in enumerate(response_table.get(GIVEN_RESPONSE, ())):
        if isinstance(given_text, str):
            texts[index] = given_text
    return texts


def attach_given_responses(response_table: pd.DataFrame, texts: Iterable[object]) -> pd.DataFrame:
    """Return `response_table` with each of `texts` that its tokens spell, up to normalization.

    Any other value, such as a data set's reference answer, is ignored.
    """
    given_texts: list[str | None] = []
    rows = zip(
        texts,
        get_response_texts(response_table),
        response_table["pieces"],
        response_table["response_start"],
        strict=True,
    )
    for text, token_text, pieces, start in rows:
        differs = isinstance(text, str) and text and text != token_text
        if differs and is_tokenization_of(str(text), pieces.tolist(), start):
            given_texts.append(str(text))
        else:
            given_texts.append(None)
    return response_table.assign(
        **{GIVEN_RESPONSE: pd.Series(given_texts, response_table.index, object)}
    )


def decode_losslessly(pieces: Sequence[bytes]) -> str:
    """Return the text of `pieces`, with a surrogate for each byte of an incomplete character."""
    return b"".join(pieces).decode(errors="surrogateescape")


def locate_tokens(
    pieces: Sequence[bytes], matches: Iterable[tuple[int, str]]
) -> list[tuple[int, str]]:
    """Convert (character offset, word) `matches` to sorted (token position, word) pairs.

    Offsets index `decode_losslessly(pieces)`. Positions start at 1, and each keeps its first word.
    """
    text = decode_losslessly(pieces)
    piece_ends = np.cumsum([len(piece) for piece in pieces])
    words_by_position: dict[int, str] = {}
    for start, word in matches:
        byte_offset = len(text[:start].encode(errors="surrogateescape"))
        position = int(piece_ends.searchsorted(byte_offset, side="right")) + 1
        words_by_position.setdefault(position, word)
    return sorted(words_by_position.items())


def get_token_context(pieces: list[bytes], position: int, radius: int) -> list[str]:
    """Return the texts before, at and after `position`, with up to `radius` tokens on each side."""
    boundaries = [max(position - 1 - radius, 0), position - 1, position, position + radius]
    return [
        b"".join(pieces[start:stop]).decode(errors="replace")
        for start, stop in itertools.pairwise(boundaries)
    ]


def build_token_table(response_table: pd.DataFrame) -> pd.DataFrame:
    """Return a row per token, with `id`, `position`, `token`, `piece` and `in_response`."""
    lengths = response_table["tokens"].map(len).to_numpy()
    positions = np.concatenate([np.arange(1, length + 1) for length in lengths])
    tokens = pd.DataFrame(
        {
            "id": response_table["id"].repeat(lengths).array,
            "position": positions,
            "token": np.concatenate(response_table["tokens"].tolist()).astype(np.int64),
            "piece": [piece for pieces in response_table["pieces"] for piece in pieces],
            "in_response": positions > response_table["response_start"].to_numpy().repeat(lengths),
        }
    )
    if LACKS_FIRST_ANCHOR in response_table:
        lacks_first_anchor = response_table[LACKS_FIRST_ANCHOR].to_numpy().repeat(lengths)
        tokens[HAS_ACTIVATION] = ~lacks_first_anchor | (positions > 1)
    return tokens


def add_token_columns(table: pd.DataFrame, response_table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with the `id` of each row's `response`, and the token at each position.

    `anchor` gives `anchor_token`, `target` gives `target_token`, and `position` gives `token`
    unless the table has a `piece` column.
    """
    pieces = get_response_values(response_table, "pieces")
    result = table.copy()
    result.insert(0, "id", response_table["id"].to_numpy()[table["response"].to_numpy(int)])
    token_columns = {"anchor": "anchor_token", "target": "target_token"}
    if "piece" not in table:
        token_columns["position"] = "token"
    for position_column, token_column in token_columns.items():
        if position_column in table:
            texts = [
                b"".join(pieces[index][max(position - 1, 0) : position]).decode(errors="replace")
                for index, position in zip(table["response"], table[position_column], strict=True)
            ]
            result[token_column] = pd.array(texts, dtype=str)
    return result
