"""Chat messages in the formats that data sets use."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np

from hedgelens.datasets.cells import convert_number_to_text

Messages = list[dict[str, str]]
_ROLES = ("system", "user", "assistant")
_ROLE_ALIASES = {"developer": "system", "human": "user"} | dict.fromkeys(
    ("gpt", "chatgpt", "bard", "bing", "model", "ai"), "assistant"
)
# Turns with these roles are removed from the end of a conversation.
_TRAILING_ROLES = (
    "assistant",
    "system",
    "tool",
    "function",
    "function_call",
    "observation",
    "ipython",
)


def parse_conversation(value: Any) -> tuple[Messages, str | None]:
    """Return the messages up to the last user turn, and the response to that turn or None.

    `value` is a list of turns, or its JSON text. An invalid one raises `ValueError`.
    """
    if isinstance(value, str):  # from a spreadsheet cell
        try:
            value = json.loads(value)
        except ValueError, RecursionError:
            raise ValueError("the messages are not valid JSON") from None
    if not isinstance(value, list | tuple | np.ndarray):
        raise ValueError("the messages are not a list")
    turns = [_parse_turn(turn) for turn in value]
    has_user_turn = any(role == "user" for role, _ in turns)
    response = None
    while has_user_turn and turns[-1][0] in _TRAILING_ROLES:
        role, content = turns.pop()
        response = content if role == "assistant" and isinstance(content, str) else None
    for role, content in turns:
        if role not in _ROLES or not isinstance(content, str):
            raise ValueError(
                f"a message needs a role ({', '.join(_ROLES)}) and text as its content; got the "
                f"role {role!r} and content of type {type(content).__name__}"
            )
    if not has_user_turn:
        raise ValueError("the messages have no user turn to respond to")
    return [{"role": role, "content": content} for role, content in turns], response


def _parse_turn(turn: Any) -> tuple[str, Any]:
    """Return the role and the content, which ShareGPT names `from` and `value`."""
    fields = {}
    if isinstance(turn, Mapping):
        fields = {str(key).lower(): value for key, value in turn.items()}
    role = str(fields.get("role", fields.get("from"))).lower()
    content = convert_number_to_text(fields.get("content", fields.get("value")))
    if isinstance(content, list) and all(isinstance(part, Mapping) for part in content):
        texts = [part.get("text") for part in content]
        content = "".join(texts) if all(isinstance(text, str) for text in texts) else None
    return _ROLE_ALIASES.get(role, role), content
