"""Selecting and validating the id, prompt, group and messages columns of a table."""

from typing import Any

import pandas as pd

from hedgelens.datasets.cells import format_identifier, has_lone_surrogate, serialize_cell
from hedgelens.datasets.conversations import parse_conversation
from hedgelens.datasets.groups import resolve_groups
from hedgelens.datasets.tables.rows import METADATA_COLUMNS, ColumnNames
from hedgelens.errors import InputError

MAX_PROMPT_CHARACTERS = 200_000
RESPONSE_COLUMN = "response"
TEXT_COLUMNS = ("prompt", "question", "text", "messages")
CHAT_COLUMNS = ("conversations", "conversation", "turns")  # used only without TEXT_COLUMNS


def choose_text_names(table: pd.DataFrame) -> ColumnNames:
    """Return the names that the prompt column of `table` may have."""
    if table.columns.isin(CHAT_COLUMNS).any() and not table.columns.isin(TEXT_COLUMNS).any():
        return CHAT_COLUMNS
    return TEXT_COLUMNS


def select_prompt_columns(
    table: pd.DataFrame, source: str, text_names: ColumnNames
) -> pd.DataFrame:
    """Return the columns of `table` that have one of `text_names`, and `id` and `group`."""
    columns = table.loc[:, table.columns.isin([*text_names, *METADATA_COLUMNS])]
    reject_rows(
        columns.map(has_lone_surrogate).any(axis=1), source, "it holds half of a Unicode character"
    )
    return columns


def validate_prompts(table: pd.DataFrame, source: str, text_names: ColumnNames) -> pd.DataFrame:
    """Return the columns id, prompt and group, and messages and response for conversations.

    `table` is indexed by the row numbers that error messages give, and the result from 0.
    `source` names the table in those messages.
    """
    if not len(table):
        raise InputError(f"{source}: there are no prompts.")
    for name in ("id", "group", "messages"):
        if list(table.columns).count(name) > 1:
            raise InputError(f"{source}: two columns are named {name}.")

    texts = _extract_texts(table, source, text_names)
    is_missing = texts["prompt"].map(lambda text: not isinstance(text, str) or not text.strip())
    reject_rows(is_missing, source, "no prompt text")
    full_texts = texts["messages"].map(serialize_cell) if "messages" in texts else texts["prompt"]
    reject_rows(
        full_texts.map(len) > MAX_PROMPT_CHARACTERS,
        source,
        f"the prompt is too long: the limit is {MAX_PROMPT_CHARACTERS:,} characters",
    )
    ids = extract_ids(table, source)
    is_duplicate = ids.duplicated()
    reject_rows(is_duplicate, source, f"the id {ids[is_duplicate.idxmax()]} is a duplicate")
    group_names = table.get("group", pd.Series("", table.index)).map(format_identifier)
    groups = resolve_groups(group_names, ids, full_texts)
    prompts = pd.DataFrame({"id": ids, "prompt": texts["prompt"], "group": groups}, dtype=str)
    return prompts.join(texts.drop(columns="prompt")).reset_index(drop=True)


def extract_ids(table: pd.DataFrame, source: str) -> pd.Series:
    """Return the `id` column of `table` as text. Without one, the rows are numbered from 1."""
    default_ids = pd.Series(range(1, len(table) + 1), table.index)
    ids = table.get("id", default_ids).map(format_identifier)
    reject_rows(ids == "", source, "the id is empty")
    return ids


def reject_rows(is_invalid: pd.Series, source: str, problem: str) -> None:
    """Raise `InputError` with `problem` and the first row for which `is_invalid` is true."""
    if is_invalid.any():
        raise InputError(f"{source}, row {is_invalid.idxmax()}: {problem}.")


def find_chat_columns(table: pd.DataFrame, text_names: ColumnNames) -> list[str]:
    """Return those of `text_names` that name one column of `table`, with conversations in it."""
    return [
        name
        for name in text_names
        if list(table).count(name) == 1 and _has_conversations(table[name], name)
    ]


def parse_conversations(values: pd.Series, source: str) -> pd.DataFrame:
    """Return the columns messages and response, with the index of `values`."""
    rows = []
    for row, value in values.items():
        try:
            rows.append(parse_conversation(value))
        except ValueError as error:
            raise InputError(f"{source}, row {row}: {error}.") from None
    return pd.DataFrame(rows, values.index, ["messages", RESPONSE_COLUMN], dtype=object)


def _extract_texts(table: pd.DataFrame, source: str, text_names: ColumnNames) -> pd.DataFrame:
    """Return `prompt`, and `messages` and `response` if there are any.

    The prompt of a conversation is its last user turn.
    """
    present_names = [name for name in table.columns if name in text_names]
    chat_names = find_chat_columns(table, text_names)
    plain_names = [name for name in present_names if name not in (*chat_names, "messages")]
    if len(plain_names) == 1 and not chat_names:
        return table[plain_names].set_axis(["prompt"], axis=1)
    if len(chat_names) == 1 and len(plain_names) <= 1:
        texts = parse_conversations(table[chat_names[0]], source)
        last_turns = [messages[-1]["content"] for messages in texts["messages"]]
        texts.insert(0, "prompt", pd.Series(last_turns, texts.index, object))
        if not any(texts[RESPONSE_COLUMN]):
            texts = texts.drop(columns=RESPONSE_COLUMN)
        if not plain_names:
            return texts
        plain_texts = [str(text).strip() for text in table[plain_names[0]]]
        if plain_texts == [text.strip() for text in last_turns]:
            return texts
    raise InputError(
        f"{source}: exactly one column must be named {' or '.join(text_names)}, and the header has "
        f"{' and '.join(present_names) or 'none'}. Give the one to use as `column`."
    )


def _has_conversations(values: pd.Series, name: str) -> bool:
    def is_conversation(value: Any) -> bool:
        if isinstance(value, str):
            return name in ("messages", *CHAT_COLUMNS) and value.lstrip().startswith("[")
        return pd.api.types.is_list_like(value)

    return values.map(is_conversation).any()
