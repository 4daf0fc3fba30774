"""A model's vocabulary: conversion between text, token ids and pieces (a token's bytes)."""

from ctypes import create_string_buffer
from functools import cached_property

from hedgelens.backend.bindings import llama_cpp
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.tokenization import GgufTokenizer, HuggingFaceTokenizer, Tokenizer


class Vocabulary:
    """The vocabulary of a loaded model, with `size` tokens."""

    def __init__(self, model: Model) -> None:
        self.size = model.vocabulary_size
        self._model = model
        self._pieces: dict[int, bytes] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._model.converted_token_metadata:
            return HuggingFaceTokenizer(self._model)
        return GgufTokenizer(self._model, self.get_piece)

    def tokenize(self, text: str, *, parse_special: bool) -> list[int]:
        """Return the token ids of `text`. Control tokens are parsed only with `parse_special`."""
        if not parse_special:
            text = self.tokenizer.escape_control_tokens(text)
        return self.tokenizer.encode(text)

    def tokenize_continuation(self, text: str) -> list[int]:
        """Return the token ids of `text` without the prefix space that some tokenizers add."""
        newline_ids = self.tokenize("\n", parse_special=False)
        token_ids = self.tokenize("\n" + text, parse_special=False)
        if token_ids[: len(newline_ids)] == newline_ids:
            return token_ids[len(newline_ids) :]
        return self.tokenize(text, parse_special=False)

    def get_piece(self, token_id: int) -> bytes:
        """Return the bytes of a token, which may be part of a character."""
        if token_id not in self._pieces:
            handle = self._model.vocabulary
            byte_count = -llama_cpp.llama_token_to_piece(handle, token_id, b"", 0, 0, True)
            buffer = create_string_buffer(byte_count)
            llama_cpp.llama_token_to_piece(handle, token_id, buffer, byte_count, 0, True)
            self._pieces[token_id] = buffer.raw
        return self._pieces[token_id]

    def has_token(self, token_id: int, piece: bytes) -> bool:
        """Return whether `token_id` exists in this vocabulary and has the bytes `piece`."""
        return token_id < self.size and self.get_piece(token_id) == piece

    def get_text(self, token_id: int) -> str:
        """Return the text of a token, with U+FFFD for an incomplete character."""
        return self.get_piece(token_id).decode(errors="replace")
