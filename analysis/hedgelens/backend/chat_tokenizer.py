"""Tokenizing conversations through the model's chat template."""

import functools
from collections import Counter

from hedgelens.backend.loaded_model import Model
from hedgelens.backend.tokenization import check_no_reserved_characters
from hedgelens.backend.vocabulary import Vocabulary
from hedgelens.errors import InputError
from hedgelens.models.chat_templates import ChatTemplate, Messages
from hedgelens.models.given_responses import (
    AssistantTurn,
    balance_reasoning_markers,
    render_assistant_turn,
    split_token_ids,
)
from hedgelens.models.reasoning import ReasoningParser


class ChatTokenizer:
    """A model's chat template and tokenizer. A base model continues the messages' text."""

    def __init__(self, model: Model) -> None:
        self.vocabulary: Vocabulary = model.memo.setdefault("vocabulary", Vocabulary(model))
        self._tokenizer = tokenizer = self.vocabulary.tokenizer
        source = model.get_metadata("tokenizer.chat_template")
        self._has_template = bool(source)
        self._template = ChatTemplate(source, tokenizer.special_tokens)
        self._control_spellings = {
            token_id: text for text, token_id in tokenizer.control_tokens.items()
        }
        self.get_reasoning_parser = functools.cache(
            lambda thinking: ReasoningParser(tokenizer.control_tokens, source, thinking)
        )
        self._encode_cached = functools.cache(self._encode)

    def encode_prompt(self, messages: Messages, thinking: bool = False) -> tuple[list[int], bytes]:
        """Return the prompt's token ids, and what the template writes after the last message.

        Only the template may write control tokens: in `messages`, their spellings stay text.
        """
        rendered = self._template.render(self._escape_messages(messages), thinking)
        token_ids = self._encode(rendered.text)
        content_ids = Counter(token_ids) - Counter(self._encode_cached(rendered.skeleton))
        for token_id in content_ids.keys() & self._control_spellings:
            spelling = self._control_spellings[token_id]
            if spelling != self._tokenizer.special_tokens.get("unk_token"):
                raise InputError(f"part of it would become the control token {spelling}.")
        return token_ids, rendered.generation_prompt.encode()

    def get_prompt_ids(self, messages: Messages, thinking: bool = False) -> list[int]:
        """Return the token ids of the prompt for `messages`."""
        return self.encode_prompt(messages, thinking)[0]

    def encode_conversation(
        self, messages: Messages, response: str, thinking: bool = False
    ) -> tuple[list[int], list[int], bytes]:
        """Tokenize `messages` and a given `response` as one text.

        Control tokens in `response` are parsed, since they stand for the model's own output.

        Returns:
            The prompt's token ids, the response's token ids, and what the template writes between
            the last message and the response. A token that spans both belongs to the response.
        """
        generation_prompt_ids = self.get_prompt_ids(messages, thinking)  # also validates `messages`
        check_no_reserved_characters(response)
        turn = self._render_turn(self._escape_messages(messages), response, thinking)
        prompt_ids, response_ids = split_token_ids(turn, self._encode, self.vocabulary.get_piece)
        if not prompt_ids:
            # The whole prompt merged into the first token, which no activation would precede.
            prompt_ids, response_ids = (
                generation_prompt_ids,
                self.vocabulary.tokenize_continuation(response),
            )
        return prompt_ids, response_ids, turn.header.encode()

    def _render_turn(self, messages: Messages, response: str, thinking: bool) -> AssistantTurn:
        parser = self.get_reasoning_parser(thinking)
        if self._has_template:
            turn = render_assistant_turn(self._template, messages, response, thinking)
            if turn is not None:
                return balance_reasoning_markers(turn, parser, replace_closed_block=False)
        # A base model, or a template that drops the turn or its reasoning: continue the prompt.
        prompt = self._template.render(messages, thinking)
        turn = AssistantTurn(
            prompt.text.removesuffix(prompt.generation_prompt),
            prompt.generation_prompt,
            response,
            "",
        )
        if not prompt.text.endswith(
            prompt.generation_prompt
        ):  # the header depends on a message's text
            turn = AssistantTurn(prompt.text, "", response, "")
        return balance_reasoning_markers(turn, parser, replace_closed_block=True)

    def _encode(self, text: str) -> list[int]:
        if self._has_template:
            return self._tokenizer.encode_templated(text)
        return self._tokenizer.prefix_ids + self._tokenizer.encode(text)

    def _escape_messages(self, messages: Messages) -> Messages:
        escape = self._tokenizer.escape_control_tokens
        return [{**message, "content": escape(message["content"])} for message in messages]
