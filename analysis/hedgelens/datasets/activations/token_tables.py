"""Validate a user's table of tokens, and derive the table of prompts that goes with it."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.datasets.activations.alignment import (
    HAS_ACTIVATION,
    NO_ROW,
    Alignment,
    find_predicting_rows,
)
from hedgelens.datasets.activations.padding import find_ended_ids, find_padding
from hedgelens.datasets.activations.token_pieces import PieceEncoding, decode_pieces
from hedgelens.datasets.groups import resolve_groups
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError

TRUE_STRINGS, _FALSE_STRINGS = ("true", "1", "1.0"), ("false", "0", "0.0")
_COLUMNS = (
    "id",
    "piece",
    "group",
    "position",
    "token",
    "in_response",
    "attention_mask",
    HAS_ACTIVATION,
)


@dataclass(frozen=True)
class TokenTable:
    """The tokens of an input table, without its padding."""

    # id, position, piece (bytes), in_response; token, group and has_activation if present
    tokens: pd.DataFrame
    input_rows: np.ndarray  # the row of each token in the input table
    input_lengths: pd.Series  # the number of input rows by response id, padding included
    ended_ids: frozenset[str]  # the responses whose end token was removed with the padding
    alignment: Alignment

    def build_prompts(self) -> pd.DataFrame:
        """Return `id`, an empty `prompt` and `group` by response. Duplicates share a group."""
        ids = pd.Series(self.input_lengths.index)
        pieces = self.tokens.groupby("id", sort=False)["piece"]
        texts = ids.map(pieces.agg(lambda response: b"".join(response).hex())).fillna("")
        groups = resolve_groups(self.get_groups(ids), ids, texts)
        return pd.DataFrame({"id": ids, "prompt": "", "group": groups})

    def get_groups(self, ids: pd.Series) -> pd.Series:
        """Return the `group` of the tokens of each of `ids`, or "" where there is none."""
        if "group" not in self.tokens:
            return pd.Series("", ids.index)
        return ids.map(self.tokens.groupby("id")["group"].first()).fillna("")

    def has_response(self, prompts: pd.DataFrame) -> pd.Series:
        """Return whether each prompt has input rows, or a `response` that is stated as empty."""
        has_rows = prompts["id"].isin(self.input_lengths.index)
        if "response" not in prompts:
            return has_rows
        return has_rows | (prompts["response"] == "")

    def mark_ended(self, prompts: pd.DataFrame) -> pd.DataFrame:
        """Return `prompts` with a boolean `ended`, from their own column or from an end token."""
        stated = prompts.get("ended", pd.Series(False, prompts.index))
        ended = stated.map(str).str.strip().str.lower().isin(TRUE_STRINGS)
        return prompts.assign(ended=ended | prompts["id"].isin(self.ended_ids))

    def sort_prompts(self, prompts: pd.DataFrame) -> pd.DataFrame:
        """Return `prompts` in the order of the tokens. One without tokens keeps its index."""
        order = np.arange(len(prompts))
        indices = pd.Index(prompts["id"]).get_indexer(self.tokens["id"].unique())
        order[np.sort(indices)] = indices
        return prompts.iloc[order].reset_index(drop=True)


def parse_token_table(
    data: Any,
    source: str,
    alignment: Alignment = "predicts",
    piece_encoding: PieceEncoding = "auto",
    detect_padding: bool = True,
) -> TokenTable:
    """Validate `data`, remove its padding and decode its pieces.

    Args:
        data: Anything that `pd.DataFrame` accepts, with the columns `id` and `piece`.
        source: The name of the table in error messages.
        alignment: How the rows of the activation arrays relate to the rows of `data`.
        piece_encoding: The notation of the pieces that are `str`.
        detect_padding: Whether to find padding by its pieces if there is no `attention_mask`.
    """
    table = _convert_to_frame(data, source)
    ids = table["id"].map(str).str.strip().astype(str)
    _reject_rows(table["id"].isna() | (ids == ""), source, "the id is missing")
    _reject_rows(
        (ids != ids.shift()) & ids.duplicated(),
        source,
        "its id also occurs earlier. The tokens of a response must be contiguous",
    )
    pieces = table["piece"].astype(object)
    _reject_rows(
        ~pieces.map(lambda piece: isinstance(piece, str | bytes)),
        source,
        "the piece is neither str nor bytes. With pandas.read_csv, pass dtype=str and "
        "keep_default_na=False",
    )
    if "attention_mask" in table:
        is_padding = ~_parse_flags(table["attention_mask"], source)
    elif detect_padding:
        is_padding = find_padding(pieces, ids, source)
    else:
        is_padding = pd.Series(False, table.index)
    if is_padding.all():
        raise InputError(f"{source} has only padding; expected at least one token.")
    unpadded = table.assign(id=ids, piece=pieces)[~is_padding]
    tokens = _parse_columns(unpadded, piece_encoding, source).reset_index(drop=True)
    input_rows = np.flatnonzero(~is_padding)
    has_row = find_predicting_rows(tokens["id"], input_rows, alignment) != NO_ROW
    if (tokens["in_response"] & ~has_row).any():
        tokens[HAS_ACTIVATION] = tokens.get(HAS_ACTIVATION, True) & has_row
    return TokenTable(
        tokens=tokens,
        input_rows=input_rows,
        input_lengths=ids.groupby(ids, sort=False).size(),
        ended_ids=find_ended_ids(pieces, ids, is_padding),
        alignment=alignment,
    )


def merge_duplicate_groups(prompts: pd.DataFrame, groups: pd.Series) -> pd.Series:
    """Return `groups`, with the groups of identical prompts or conversations merged."""
    texts = prompts["messages"].map(str) if "messages" in prompts else prompts.get("prompt")
    return resolve_groups(groups, prompts["id"], texts)


def _convert_to_frame(data: Any, source: str) -> pd.DataFrame:
    try:
        table = pd.DataFrame(data).rename(columns=_normalize_column_name).reset_index(drop=True)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source} is not a table: {error}.") from None
    for name in _COLUMNS:
        count = list(table).count(name)
        if count > 1 or (count == 0 and name in ("id", "piece")):
            raise InputError(f"{source} needs one column named {name}, and has {count}.")
    if not len(table):
        raise InputError(f"{source} has no rows.")
    return table


def _normalize_column_name(name: object) -> str:
    """Return the known column that `name` spells, such as in_response for "In Response"."""
    columns_by_letters = {column.replace("_", ""): column for column in _COLUMNS}
    return columns_by_letters.get(
        re.sub(r"[\s_.-]", "", normalize_column_name(name)), normalize_column_name(name)
    )


def _parse_columns(table: pd.DataFrame, encoding: PieceEncoding, source: str) -> pd.DataFrame:
    ids = table["id"]
    is_continuation = ids == ids.shift()
    in_response = pd.Series(True, table.index)
    if "in_response" in table:
        in_response = _parse_flags(table["in_response"], source)
    _reject_rows(
        is_continuation & ~in_response & in_response.shift(fill_value=False),
        source,
        "in_response is false after a response token; such tokens must come first",
    )
    if "position" in table:
        positions = pd.to_numeric(table["position"], errors="coerce")
        is_invalid = ~np.isfinite(positions)
        value = table["position"][is_invalid.idxmax()]
        _reject_rows(is_invalid, source, f"position is {value!r}; expected an integer")
        problem = "its position is not the previous token's plus 1"
        _reject_rows(is_continuation & (positions.diff() != 1), source, problem)

    tokens = pd.DataFrame({"id": ids, "position": ids.groupby(ids, sort=False).cumcount() + 1})
    if "token" in table:
        token_ids = pd.to_numeric(table["token"], errors="coerce")
        if ((token_ids % 1 == 0) & (token_ids.abs() < 2**63)).all():
            tokens["token"] = token_ids.astype(np.int64)
    pieces = decode_pieces(table["piece"], ids, encoding, source)
    tokens["piece"] = pd.Series(pieces, table.index, dtype=object)
    tokens["in_response"] = in_response
    if HAS_ACTIVATION in table:
        tokens[HAS_ACTIVATION] = _parse_flags(table[HAS_ACTIVATION], source)
        problem = f"{HAS_ACTIVATION} is false, which only a response's first token may be"
        _reject_rows(is_continuation & ~tokens[HAS_ACTIVATION], source, problem)
    if "group" in table:
        groups = table["group"].map(lambda name: "" if pd.isna(name) else str(name).strip())
        problem = "its group differs from that of the previous token of the response"
        _reject_rows(is_continuation & (groups != groups.shift()), source, problem)
        tokens["group"] = groups
    return tokens


def _parse_flags(column: pd.Series, source: str) -> pd.Series:
    flags = column.map(str).str.strip().str.lower()
    is_invalid = ~flags.isin(TRUE_STRINGS + _FALSE_STRINGS)
    value = column[is_invalid.idxmax()]
    _reject_rows(is_invalid, source, f"{column.name} is {value!r}; expected true, false, 1 or 0")
    return flags.isin(TRUE_STRINGS)


def _reject_rows(is_invalid: pd.Series, source: str, problem: str) -> None:
    if is_invalid.any():
        raise InputError(f"{source}, token {is_invalid.idxmax() + 1}: {problem}.")
