"""Teacher-forced sequences: another model's responses, and a corpus's own prompts."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.backend.requests import Request
from hedgelens.cache.deferred import Setting, resolve_distinct_settings
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.stages import Input
from hedgelens.errors import InputError
from hedgelens.inference.activations import SequenceSource
from hedgelens.inference.code_keys import Part
from hedgelens.inference.corpus import Corpus
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer


class TeacherForcing(SequenceSource):
    """The model and prompts of `prompt_corpus`, forced with the responses of `response_corpus`.

    Rows are paired by index, and `prompt_corpus` generates nothing. One replay captures all of
    `default_targets`.
    """

    def __init__(
        self,
        prompt_corpus: Corpus,
        response_corpus: Corpus,
        default_targets: Sequence[Setting[CaptureTarget]] = (),
    ) -> None:
        self.name = f"{response_corpus.name}-read-by-{prompt_corpus.name}"
        self.model_handle, self.cache = prompt_corpus.model_handle, prompt_corpus.cache
        self.shard_size = prompt_corpus.shard_size
        self._prompt_corpus, self._response_corpus = prompt_corpus, response_corpus
        self._default_targets = default_targets

    @cached_property
    def sequence_hashes(self) -> list[str]:
        settings = self.model_handle.identity, self._prompt_corpus.decoding.thinking
        pairs = zip(
            self._prompt_corpus.messages, self._response_corpus.content_hashes, strict=False
        )
        return [
            hash_json([*settings, messages, response_hash]) for messages, response_hash in pairs
        ]

    def get_row_counts(self, include_reasoning: bool) -> np.ndarray:
        return self._response_corpus.get_row_counts(include_reasoning)[: len(self.sequence_hashes)]

    def get_source_inputs(self) -> list[Input]:
        return [self._response_corpus]

    def list_parts(self) -> list[str]:
        return [*self._response_corpus.list_parts(), Part.TEACHER_FORCING]

    def get_default_targets(self) -> Sequence[CaptureTarget]:
        return resolve_distinct_settings(self._default_targets)

    def build_replay_request(self, chat: ChatTokenizer, index: int) -> Request:
        response = self._response_corpus.load().iloc[index]
        token_ids = response["tokens"].tolist()
        if not all(map(chat.vocabulary.has_token, token_ids, response["pieces"], strict=True)):
            raise InputError(
                f"{self.model_handle.name} cannot read the tokens of "
                f"{self._response_corpus.model_handle.name}: the two need one tokenizer."
            )
        corpus = self._prompt_corpus
        prompt_ids = chat.get_prompt_ids(corpus.messages[index], corpus.decoding.thinking)
        return Request(response["id"], prompt_ids, token_ids)


class PromptSequences(SequenceSource):
    """The prompts of `corpus`. Row i is the activation that has just read prompt token i."""

    def __init__(self, corpus: Corpus, default_targets: Sequence[CaptureTarget]) -> None:
        self.name = f"{corpus.name}-prompts"
        self.model_handle, self.cache, self.shard_size = (
            corpus.model_handle,
            corpus.cache,
            corpus.shard_size,
        )
        self._corpus, self._default_targets = corpus, default_targets
        self._responses = corpus.load()

    @cached_property
    def sequence_hashes(self) -> list[str]:
        prompts = self._responses["prompt_tokens"]
        return [
            self._corpus.hash_with_edits(index, [self.model_handle.identity, token_ids.tolist()])
            for index, token_ids in enumerate(prompts)
        ]

    def get_row_counts(self, include_reasoning: bool) -> np.ndarray:
        return self._responses["prompt_tokens"].map(len).to_numpy()

    def get_source_inputs(self) -> list[Input]:
        return [self._corpus]

    def list_parts(self) -> list[str]:
        return [*self._corpus.list_parts(), Part.PROMPTS]

    def get_default_targets(self) -> Sequence[CaptureTarget]:
        return self._default_targets

    def build_replay_request(self, chat: ChatTokenizer, index: int) -> Request:
        first_id, *other_ids = self._responses["prompt_tokens"][index].tolist()
        # The last forced token is never read, so any id will do.
        forced_ids = [*other_ids, first_id]
        edits = self._corpus.shift_edits(index, 1, len(forced_ids))
        return Request(self._responses["id"][index], [first_id], forced_ids, edits=edits)
