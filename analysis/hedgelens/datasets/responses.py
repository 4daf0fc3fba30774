"""Pairing the responses that a user gives with their prompts."""

from collections.abc import Iterable, Mapping, Set
from typing import Any

import pandas as pd

from hedgelens.datasets.cells import format_identifier, has_lone_surrogate
from hedgelens.datasets.frames import has_id_index
from hedgelens.datasets.prompt_columns import MAX_PROMPT_CHARACTERS
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError


def pair_responses(prompts: pd.DataFrame, responses: Any) -> list[str]:
    """Return the response to each row of `prompts`, unmodified.

    `responses` is a column name, texts in the order of `prompts`, or a dict or Series by id.
    """
    ids = prompts["id"].tolist()
    if isinstance(responses, str):
        texts = _get_column(prompts, responses)
    elif isinstance(responses, Mapping):
        texts = _pair_by_id(responses.items(), ids)
    elif isinstance(responses, pd.Series):
        texts = _pair_series(responses, ids)
    elif isinstance(responses, Iterable) and not isinstance(responses, bytes | Set | pd.DataFrame):
        texts = list(responses)
    else:
        raise InputError(
            "responses: give a column's name, a list of texts, or a dict or Series of them by id, "
            f"and not a {type(responses).__name__}."
        )
    if len(texts) != len(ids):
        raise InputError(f"There are {len(texts)} responses for {len(ids)} prompts.")
    for id, text in zip(ids, texts, strict=True):
        _check_response(id, text)
    return texts


def _get_column(prompts: pd.DataFrame, name: str) -> list[Any]:
    if normalize_column_name(name) not in prompts:
        raise InputError(
            f"The prompts have no column {name!r} of responses. They have "
            f"{', '.join(prompts)}; read_prompts keeps another if it is named as `responses`."
        )
    return prompts[normalize_column_name(name)].tolist()


def _pair_by_id(items: Iterable[tuple[Any, Any]], ids: list[str]) -> list[Any]:
    texts_by_id = {}
    for key, text in items:
        id = format_identifier(key)
        if id in texts_by_id:
            raise InputError(f"responses: the id {id} is a duplicate.")
        texts_by_id[id] = text
    return [texts_by_id.get(id) for id in ids]


def _pair_series(responses: pd.Series, ids: list[str]) -> list[Any]:
    """Pair by id if the index holds ids, and by position if it holds row numbers.

    An unnamed integer index can be either, and is refused if the two pairings differ.
    """
    labels = [format_identifier(label) for label in responses.index]
    if labels == ids or {*labels}.isdisjoint(ids):
        return responses.tolist()
    if has_id_index(responses):
        return _pair_by_id(responses.items(), ids)
    if responses.index.equals(pd.RangeIndex(len(responses))) or not {*labels}.issuperset(ids):
        return responses.tolist()
    if len(labels) == len(ids):
        raise InputError(
            "responses: the Series' index has the prompts' ids in another order, and may be row "
            "numbers. Pass `responses.to_dict()` to pair by id, or `responses.tolist()` to pair "
            "by position."
        )
    return _pair_by_id(responses.items(), ids)


def _check_response(id: str, text: Any) -> None:
    if not isinstance(text, str):
        raise InputError(f"The response to prompt {id} is missing, or is not text: {text!r:.100}.")
    if has_lone_surrogate(text):
        raise InputError(f"The response to prompt {id} holds half of a Unicode character.")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(
            f"The response to prompt {id} has {len(text):,} characters, over the limit of "
            f"{MAX_PROMPT_CHARACTERS:,} characters."
        )
