"""Find the padding that batched generation adds around each response."""

import re

import pandas as pd

from hedgelens.datasets.activations.token_pieces import SPECIAL_TOKEN
from hedgelens.errors import InputError

_PAD_TOKEN = re.compile(r"(?i)[<\[](.*[\W_])?pad(ding)?([\W_].*)?[>\]]")
_END_TOKEN = re.compile(
    r"(?i)</s>|<\W?(eos|eot|eot_id|eom_id|im_end|end|return|turn"
    r"|end[_▁]?of[_▁]?(text|turn|sentence)(_token)?)\W?>"
)


def find_padding(pieces: pd.Series, ids: pd.Series, source: str) -> pd.Series:
    """Return a boolean mask of the padding and end tokens at either edge of each response.

    A table is padded if an edge has a padding token or several end tokens. Otherwise the mask is
    all false, so a single end token stays. An edge that repeats an unknown special token, or an
    empty piece, may or may not be padding, and raises `InputError`.

    Args:
        pieces: One `str` or `bytes` per token, indexed by row number from 0.
        ids: The response id of each token.
        source: The name of the table in error messages.
    """
    strings = pieces.map(lambda p: p.decode(errors="replace") if isinstance(p, bytes) else p)
    distinct = strings.unique()
    is_pad = strings.isin([s for s in distinct if _PAD_TOKEN.fullmatch(s)])
    is_end = strings.isin([s for s in distinct if _END_TOKEN.fullmatch(s)])
    is_leading, is_trailing = _find_edge_runs(is_pad | is_end, ids)
    is_edge = is_leading | is_trailing

    is_suspect = strings.isin([s for s in distinct if not s or SPECIAL_TOKEN.fullmatch(s)])
    is_repeated = (strings == strings.shift()) & (ids == ids.shift())
    _, is_suspect_trailing = _find_edge_runs(is_suspect, ids)
    is_ambiguous = is_suspect_trailing & is_repeated & ~is_edge
    if is_ambiguous.any():
        row = is_ambiguous.idxmax()
        raise InputError(
            f"{source}, token {row + 1}: response {ids[row]} ends in repeats of {strings[row]!r}, "
            "which may be padding. Add an attention_mask column, with 0 for padding and 1 for "
            "every other token."
        )

    longest_run = max(run.groupby(ids).sum().max() for run in (is_leading, is_trailing))
    if longest_run > 1 or (is_edge & is_pad).any():
        return is_edge
    return pd.Series(False, pieces.index)


def find_ended_ids(pieces: pd.Series, ids: pd.Series, is_padding: pd.Series) -> frozenset[str]:
    """Return the ids of the responses whose trailing padding contains an end token."""
    _, is_trailing = _find_edge_runs(is_padding, ids)
    return frozenset(
        response_id
        for response_id, piece in zip(ids[is_trailing], pieces[is_trailing], strict=True)
        if _END_TOKEN.fullmatch(piece if isinstance(piece, str) else piece.decode(errors="replace"))
    )


def _find_edge_runs(mask: pd.Series, ids: pd.Series) -> tuple[pd.Series, pd.Series]:
    """Return the parts of `mask` that are contiguous with the start and the end of a response."""
    leading = mask.groupby(ids).cummin()
    trailing = mask[::-1].groupby(ids[::-1]).cummin()[::-1]
    return leading, trailing
