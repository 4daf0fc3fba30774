"""Building the decoder request for one response, and the stored record from its output."""

from collections.abc import Sequence
from typing import Any

from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.requests import AnyEdit, Output, Request
from hedgelens.config.settings import Decoding
from hedgelens.errors import InputError
from hedgelens.models.chat_templates import Messages


class ResponseBuilder:
    """Builds the `request` for one response to `messages`, and converts its output to a record.

    Reasoning tokens have a separate limit, so `max_tokens` counts only response tokens. If
    `response` is given, all of it is teacher-forced and nothing is generated.
    """

    def __init__(
        self,
        chat: ChatTokenizer,
        name: str,
        messages: Messages,
        decoding: Decoding,
        seed: int,
        response: str | None = None,
        edits: Sequence[AnyEdit] = (),
    ) -> None:
        self._decoding, self._vocabulary, self._given_response = decoding, chat.vocabulary, response
        self._parser = parser = chat.get_reasoning_parser(decoding.thinking)
        try:
            if response is not None:
                prompt_ids, response_ids, self._turn_header = chat.encode_conversation(
                    messages, response, decoding.thinking
                )
                self.request = Request(name, prompt_ids, response_ids, edits=edits)
                return
            prompt_ids, self._turn_header = chat.encode_prompt(messages, decoding.thinking)
        except InputError as error:
            raise InputError(f"Prompt {name}: {error}") from None
        max_tokens, stop = decoding.max_tokens, None
        if parser.expects_reasoning and not parser.has_closed_block(self._turn_header):
            max_tokens += decoding.max_thought_tokens
            stop = self._has_reached_limit
        temperature = decoding.temperature
        self.request = Request(
            name, prompt_ids, (), max_tokens, temperature, seed, edits, should_stop=stop
        )

    def build_record(self, output: Output) -> dict[str, Any]:
        """Return the stored record of the decoder's `output` for `request`."""
        texts = map(self._vocabulary.get_text, output.tokens)
        first_text = next(filter(str.strip, texts), "")
        if first_text in self._parser.unknown_markers:
            raise InputError(
                f"The response to prompt {self.request.name} opens with {first_text}, a reasoning "
                "marker whose closing marker is unknown."
            )
        start = self._find_response_start(output.tokens)
        given_response = self._given_response
        if (
            start is None
            and given_response
            and not self._parser.find_leading_opener(given_response)
        ):
            start = 0  # the text only mentions an opening marker
        return {
            "prompt_tokens": list(self.request.prompt),
            "tokens": output.tokens,
            "pieces": [self._vocabulary.get_piece(token_id) for token_id in output.tokens],
            "response_start": len(output.tokens) if start is None else start,
            "unclosed_thought": start is None,
            "ended": output.ended or given_response is not None,
        }

    def _find_response_start(self, token_ids: Sequence[int]) -> int | None:
        pieces = [self._vocabulary.get_piece(token_id) for token_id in token_ids]
        return self._parser.find_response_start(self._turn_header, pieces)

    def _has_reached_limit(self, token_ids: list[int]) -> bool:
        start = self._find_response_start(token_ids)
        if start is None:
            return len(token_ids) >= self._decoding.max_thought_tokens
        if self._parser.is_opener_prefix(b"".join(map(self._vocabulary.get_piece, token_ids))):
            return False
        return len(token_ids) - start >= self._decoding.max_tokens
