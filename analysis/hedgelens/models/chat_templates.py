"""Rendering a model's chat template as transformers does, and validating the output."""

import datetime
import functools
import itertools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import jinja2

from hedgelens.datasets.sandbox import BoundedTemplate, TemplateLimitError
from hedgelens.errors import InputError
from hedgelens.models.control_tokens import build_alternation

Messages = Sequence[Mapping[str, str]]

_DATE = datetime.date(2026, 1, 1)  # so that a prompt's tokens do not depend on the day
_BASE_MODEL_TEMPLATE = "{{ messages | map(attribute='content') | join('\n\n') }}"
PLACEHOLDER_DELIMITER = "\ufdd2"
_PLACEHOLDER = PLACEHOLDER_DELIMITER + "{}" + PLACEHOLDER_DELIMITER
_FLAG_LITERAL = re.compile(r"""["'](/[a-z_]+)["']""")  # such as "/no_think", in a template


class RenderedChat(NamedTuple):
    """The output of a chat template for one conversation."""

    text: str
    skeleton: str  # the same output with a placeholder for each message's content
    generation_prompt: str  # the text after the last message


class ChatTemplate:
    """A chat template. With an empty `source`, as for a base model, it joins the messages' text."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        self._template = _compile_template(source or _BASE_MODEL_TEMPLATE)
        self._special_tokens = special_tokens
        self._flag_pattern = re.compile(build_alternation(_FLAG_LITERAL.findall(source)))
        self._standalone_flag_pattern = re.compile(
            rf"(?<![^\s.,;!?])({self._flag_pattern.pattern})(?=[.,;!?]*(?:\s|\Z))"
        )

    def render(
        self, messages: Messages, thinking: bool, add_generation_prompt: bool = True
    ) -> RenderedChat:
        """Render `messages`, with `thinking` as the template's `enable_thinking`.

        If plain content fails, it is passed as a list of parts, which some templates require.
        A template that fails, or drops or alters a message, raises `InputError`.
        """
        options = {"enable_thinking": thinking, "add_generation_prompt": add_generation_prompt}
        try:
            return self._render_and_validate(messages, options, use_parts=False)
        except InputError as plain_error:
            try:
                return self._render_and_validate(messages, options, use_parts=True)
            except InputError as parts_error:
                raise (parts_error if "system" in str(parts_error) else plain_error) from None

    def _render_and_validate(
        self, messages: Messages, options: Mapping[str, bool], use_parts: bool
    ) -> RenderedChat:
        text = self._render_text(messages, options, use_parts)
        skeleton = self._render_text(self._insert_placeholders(messages), options, use_parts)
        if use_parts and "'type': 'text'" in skeleton:
            raise InputError("the model's chat template does not take content in parts.")
        compact_text = _remove_whitespace(text)  # templates trim and reflow
        for index, message in enumerate(messages):
            is_dropped = _PLACEHOLDER.format(index) not in skeleton
            if is_dropped or not self._contains_content(compact_text, message["content"]):
                action = "drops" if is_dropped else "alters"
                problem = f"the model's chat template {action} the {message['role']} message."
                if message["role"] == "system":
                    problem += " Put its text in the prompt."
                raise InputError(problem)
        suffix = skeleton.rpartition(_PLACEHOLDER.format(len(messages) - 1))[2]
        return RenderedChat(text, skeleton, suffix)

    def _insert_placeholders(self, messages: Messages) -> Messages:
        placeholder_messages = []
        for index, message in enumerate(messages):
            # The template consumes its flags, and they change what it writes around the messages.
            flags = "".join(self._flag_pattern.findall(message["content"]))
            placeholder_messages.append({**message, "content": flags + _PLACEHOLDER.format(index)})
        return placeholder_messages

    def _contains_content(self, compact_text: str, content: str) -> bool:
        """Return whether `compact_text` has all of `content`, except for flags that stand alone.

        A flag's spelling inside other text, such as `/think` in `</think>`, must be preserved.
        """
        if _remove_whitespace(content) in compact_text:
            return True
        first_text, *flags_and_texts = self._standalone_flag_pattern.split(content)
        pattern = re.escape(_remove_whitespace(first_text))
        for flag, text in itertools.batched(flags_and_texts, 2, strict=True):
            pattern += f"(?:{flag})?+{re.escape(_remove_whitespace(text))}"
        return re.search(pattern, compact_text) is not None

    def _render_text(self, messages: Messages, options: Mapping[str, bool], use_parts: bool) -> str:
        messages_with_parts = [
            {**message, "content": [{"type": "text", "text": message["content"]}]}
            for message in messages
        ]
        variables = {
            **self._special_tokens,
            "messages": messages_with_parts if use_parts else messages,
            "tools": None,
            "documents": None,
            **options,
        }
        try:
            return self._template.render(variables)
        except TemplateLimitError as error:
            raise InputError(f"the model's chat template was stopped: {error}.") from None
        except Exception as error:  # a template is a program, and can raise anything
            raise InputError(f"the model's chat template refused it: {error}") from None


def _remove_whitespace(text: str) -> str:
    return "".join(text.split())


@functools.lru_cache(maxsize=8)
def _compile_template(source: str) -> BoundedTemplate:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
        return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML

    # transformers' `generation` tags only mark the assistant's text for training.
    source = re.sub(r"({%-?\s*(?:end)?)generation(\s*-?%})", r"\1with\2", source)
    try:
        return BoundedTemplate(
            source,
            filters={"tojson": to_json},
            functions={"raise_exception": raise_exception, "strftime_now": _DATE.strftime},
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols"],
        )
    except TemplateLimitError as error:
        raise InputError(f"The model's chat template cannot be compiled: {error}.") from None
    except jinja2.TemplateError as error:
        raise InputError(f"The model's chat template is not valid Jinja: {error}") from None
