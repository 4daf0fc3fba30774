"""Tokenizers: a converted model's own tokenizer.json, or llama.cpp's for any other GGUF."""

import itertools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property

from hedgelens.backend.bindings import llama_cpp
from hedgelens.backend.loaded_model import Model
from hedgelens.errors import InputError
from hedgelens.models.control_tokens import (
    CONTROL_TOKEN_PREFIX,
    ESCAPE_CHARACTER,
    TOKENIZER_KEY,
    build_alternation,
    is_control_token,
)
from hedgelens.models.encoders import load_encoder


def check_no_reserved_characters(text: str) -> None:
    """Raise `InputError` if `text` contains a noncharacter that tokenization uses internally."""
    if reserved := re.search("[\ufdd0-\ufdd2]", text):
        raise InputError(f"it holds U+{ord(reserved[0]):X}, which is not a character.")


class Tokenizer(ABC):
    """Converts text to token ids."""

    control_tokens: dict[str, int]  # control token ids by spelling
    special_tokens: dict[str, str]  # template variables, such as `bos_token`
    prefix_ids: list[int]  # what precedes a text that has no chat template

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Return the token ids of `text`, parsing each control token that is not escaped."""

    @abstractmethod
    def encode_templated(self, text: str) -> list[int]:
        """Return the token ids of a chat template's output, with BOS if the runtime adds one."""

    def escape_control_tokens(self, text: str) -> str:
        """Return `text` escaped so that `encode` treats control token spellings as plain text."""
        check_no_reserved_characters(text)
        return self._control_start_pattern.sub(rf"\1{ESCAPE_CHARACTER}", text)

    @cached_property
    def _control_start_pattern(self) -> re.Pattern[str]:
        return re.compile(f"(?={build_alternation(self.control_tokens)})(.)", re.DOTALL)


class HuggingFaceTokenizer(Tokenizer):
    """The tokenizer.json that a converted model carries in its metadata."""

    def __init__(self, model: Model) -> None:
        self._encode = load_encoder(model.get_metadata(TOKENIZER_KEY))
        self.control_tokens = model.converted_token_metadata["controls"]
        self.special_tokens = model.converted_token_metadata["named"]
        self.prefix_ids = model.converted_token_metadata["opening"]
        self._control_pattern = re.compile(build_alternation(self.control_tokens))

    def encode(self, text: str) -> list[int]:
        marked_text = self._control_pattern.sub(rf"{CONTROL_TOKEN_PREFIX}\g<0>", text)
        return self._encode(marked_text.replace(ESCAPE_CHARACTER, ""), add_special_tokens=False).ids

    def encode_templated(self, text: str) -> list[int]:
        """Add nothing, as transformers' `apply_chat_template` adds nothing."""
        return self.encode(text)


class GgufTokenizer(Tokenizer):
    """llama.cpp's tokenizer. `get_piece` maps a token id to its bytes."""

    def __init__(self, model: Model, get_piece: Callable[[int], bytes]) -> None:
        self._handle, self._get_piece = model.vocabulary, get_piece
        self.control_tokens, self.special_tokens = {}, {}
        self._user_defined_markers: list[str] = []
        self._read_control_tokens(model)
        bos_id = llama_cpp.llama_vocab_bos(self._handle)
        special_ids = {
            "bos_token": bos_id,
            "eos_token": llama_cpp.llama_vocab_eos(self._handle),
            "pad_token": llama_cpp.llama_vocab_pad(self._handle),
        }
        for name, token_id in special_ids.items():
            self.special_tokens[name] = self._decode([token_id]) if token_id >= 0 else ""
        # llama.cpp sets this flag for Gemma-4 whatever the file says.
        adds_bos = llama_cpp.llama_vocab_get_add_bos(self._handle)
        self.prefix_ids = [bos_id] if adds_bos and bos_id >= 0 else []

    def encode(self, text: str) -> list[int]:
        token_ids = self._tokenize(text, parse_special=True)
        if ESCAPE_CHARACTER not in text:
            return token_ids
        control_ids = set(self.control_tokens.values())
        unescaped_ids: list[int] = []
        for is_control, group in itertools.groupby(token_ids, control_ids.__contains__):
            segment = list(group)
            unescaped_ids += segment if is_control else self._remove_escapes(segment)
        return unescaped_ids

    def encode_templated(self, text: str) -> list[int]:
        """Add BOS if the vocabulary requests it and the template has not written it."""
        if text.lstrip().startswith(self.special_tokens["bos_token"]):
            return self.encode(text)
        return self.prefix_ids + self.encode(text)

    def _read_control_tokens(self, model: Model) -> None:
        template = model.get_metadata("tokenizer.chat_template")
        special_mask = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        for token_id in range(model.vocabulary_size):
            attributes = llama_cpp.llama_vocab_get_attr(self._handle, token_id)
            if not attributes & (special_mask | llama_cpp.LLAMA_TOKEN_ATTR_USER_DEFINED):
                continue
            text = self._decode([token_id])
            if text and attributes & special_mask:
                self.control_tokens[text] = token_id
            elif text and is_control_token(text, template):
                self.control_tokens[text] = token_id
                self._user_defined_markers.append(text)
            if attributes & llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN:
                self.special_tokens["unk_token"] = text

    def _remove_escapes(self, token_ids: list[int]) -> list[int]:
        """Tokenize a segment without control tokens again, without its escape characters."""
        text = self._decode(token_ids)
        if ESCAPE_CHARACTER not in text:
            return token_ids
        adds_prefix_space = self._get_piece(self._tokenize("a")[0]).startswith(b" ")
        if adds_prefix_space:
            text = text.removeprefix(" ")
        # llama.cpp parses user-defined tokens even in plain text, so each is split at its escape.
        marker_tails = build_alternation(marker[1:] for marker in self._user_defined_markers)
        plain_ids = []
        for part in re.split(f"{ESCAPE_CHARACTER}(?={marker_tails})", text):
            plain_ids += self._tokenize(part.replace(ESCAPE_CHARACTER, ""))
        return plain_ids

    def _decode(self, token_ids: list[int]) -> str:
        return b"".join(map(self._get_piece, token_ids)).decode(errors="replace")

    def _tokenize(self, text: str, parse_special: bool = False) -> list[int]:
        data = text.encode()
        buffer = (llama_cpp.llama_token * (3 * len(data) + 8))()  # a space may become three bytes
        token_count = llama_cpp.llama_tokenize(
            self._handle, data, len(data), buffer, len(buffer), False, parse_special
        )
        return list(buffer[:token_count])
