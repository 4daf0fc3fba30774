"""Locating a given response in the text and the tokens of its whole conversation."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from hedgelens.errors import InputError
from hedgelens.models.chat_templates import PLACEHOLDER_DELIMITER, ChatTemplate, Messages
from hedgelens.models.reasoning import ReasoningParser

_RESPONSE_PLACEHOLDER = f"{PLACEHOLDER_DELIMITER}response{PLACEHOLDER_DELIMITER}"


class AssistantTurn(NamedTuple):
    """The text of a conversation, in four consecutive parts."""

    history: str  # up to the end of the last message before the response
    header: str  # what the template writes between that message and the response
    response: str  # as the template writes it, so its whitespace may differ from the given text
    footer: str  # what the template writes after the response


def render_assistant_turn(
    template: ChatTemplate, messages: Messages, response: str, thinking: bool
) -> AssistantTurn | None:
    """Render `messages` followed by an assistant message with the content `response`.

    Returns None if the template rejects that message, drops it, or changes more than its
    whitespace, as a template that removes reasoning blocks does.
    """
    try:
        rendered, reference = (
            template.render(
                [*messages, {"role": "assistant", "content": content}],
                thinking,
                add_generation_prompt=False,
            )
            for content in (response, _RESPONSE_PLACEHOLDER)
        )
    except InputError:
        return None
    prefix, _, footer = reference.text.rpartition(_RESPONSE_PLACEHOLDER)
    header = reference.skeleton.split(PLACEHOLDER_DELIMITER)[
        -3
    ]  # between the last two placeholders
    history_length = len(prefix) - len(header)
    text = rendered.text.removesuffix(footer)
    characters = _remove_whitespace(response)
    if text.startswith(prefix) and _remove_whitespace(text[len(prefix) :]) == characters:
        start = len(prefix)
    elif characters and _remove_whitespace(text).endswith(characters):
        # The header depends on the response: an empty reasoning block is written only if needed.
        character_indices = [index for index, char in enumerate(text) if not char.isspace()]
        start = character_indices[-len(characters)]
    else:
        return None
    history_length = min(history_length, start)
    return AssistantTurn(text[:history_length], text[history_length:start], text[start:], footer)


def balance_reasoning_markers(
    turn: AssistantTurn, parser: ReasoningParser, *, replace_closed_block: bool
) -> AssistantTurn:
    """Return `turn` with a header whose reasoning markers agree with the response's.

    A block that the header opens is removed if the response opens its own, and closed if the
    response does not close it. With `replace_closed_block`, a complete block is removed too.
    """
    is_open = parser.find_missing_closer(turn.header) is not None
    opener = parser.find_leading_opener(turn.response)
    if opener and opener in turn.header and (is_open or replace_closed_block):
        return turn._replace(header=turn.header.rpartition(opener)[0])
    if is_open and (closer := parser.find_missing_closer(turn.header, turn.response)):
        return turn._replace(header=turn.header + closer)
    return turn


def split_token_ids(
    turn: AssistantTurn, encode: Callable[[str], list[int]], get_piece: Callable[[int], bytes]
) -> tuple[list[int], list[int]]:
    """Tokenize the whole conversation, and return the prompt's and the response's token ids.

    Every token that overlaps the response belongs to it. The footer's tokens are omitted.
    """
    prompt_text = turn.history + turn.header
    prompt_ids = encode(prompt_text)
    if not turn.response:
        return prompt_ids, []
    token_ids = encode(prompt_text + turn.response + turn.footer)
    start, _ = _locate_prefix_end(token_ids, prompt_ids, get_piece)
    stop, splits_token = _locate_prefix_end(
        token_ids, encode(prompt_text + turn.response), get_piece
    )
    if splits_token:
        stop += 1
    return token_ids[:start], token_ids[start:stop]


def _locate_prefix_end(
    token_ids: Sequence[int], prefix_ids: Sequence[int], get_piece: Callable[[int], bytes]
) -> tuple[int, bool]:
    """Return how many of `token_ids` lie within a prefix, and whether the next one starts in it.

    `prefix_ids` is the prefix tokenized alone, so its last tokens may differ from `token_ids`.
    """
    count = 0
    for token_id, prefix_id in zip(token_ids, prefix_ids, strict=False):
        if token_id != prefix_id:
            break
        count += 1
    remainder = b"".join(map(get_piece, prefix_ids[count:]))
    while remainder and count < len(token_ids):
        piece = get_piece(token_ids[count])
        if not remainder.startswith(piece):
            return count, piece.startswith(remainder)
        remainder = remainder.removeprefix(piece)
        count += 1
    return count, False


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())
