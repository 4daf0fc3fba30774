"""A model's responses to a table of prompts."""

import copy
import json
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from hedgelens import progress
from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.backend.requests import Output, Request
from hedgelens.cache.entries import RESPONSES_NAMESPACE, Cache
from hedgelens.cache.hashing import derive_seed, hash_json
from hedgelens.cache.stages import Input
from hedgelens.config.settings import Decoding
from hedgelens.errors import HedgelensError, InputError
from hedgelens.inference.activations import SequenceSource
from hedgelens.inference.code_keys import Part, get_part_keys
from hedgelens.inference.generation_records import GeneratedShard, GenerationRecord
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.probing.text_alignment import is_tokenization_of
from hedgelens.probing.tokens import attach_given_responses
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.backend.limits import check_layers, check_request
lazy from hedgelens.backend.response_builder import ResponseBuilder
lazy from hedgelens.inference.capture_session import CaptureSession

ACTIVATION_HASHES_COLUMN = (
    "digests"  # a column: for a bit-exact response, a hash of each captured layer
)
PROMPT_COLUMNS = ["id", "prompt", "group"]
# In a shard's manifest, and in a given response's key. Version 1, which is not recorded, tokenized
# a given response alone and added no BOS token to a GGUF's chat template.
_TOKENIZATION = {"tokenization": 2}


class _StoredSequence(NamedTuple):
    prompt_ids: list[int]
    output_ids: list[int]
    response_start: int  # the number of reasoning tokens in `output_ids`


class Corpus(GenerationRecord[pd.DataFrame], SequenceSource):
    """Cached responses to `prompts`. If `responses` is given, those texts are teacher-forced."""

    namespace = RESPONSES_NAMESPACE
    shard_size = 128

    def __init__(
        self,
        name: str,
        model_handle: ModelHandle,
        cache: Cache,
        prompts: pd.DataFrame,
        decoding: Decoding,
        seed: int,
        responses: Sequence[str] | None = None,
    ) -> None:
        super().__init__(name, model_handle, cache)
        self.prompts, self.decoding, self.given_responses = prompts, decoding, responses
        self.is_greedy = responses is None and not decoding.temperature
        single_turns = ([{"role": "user", "content": text}] for text in prompts["prompt"])
        conversations = prompts.get("messages", single_turns)
        self.messages = [decoding.prepend_context(messages) for messages in conversations]
        # A greedy response does not depend on the seed, so neither does its key.
        self._seeds = [
            derive_seed(seed, prompt_id) if decoding.temperature else 0
            for prompt_id in prompts["id"]
        ]
        self._get_targets: Callable[[], Sequence[CaptureTarget]] = tuple
        self._has_checked_prompts = False

    def with_capture_targets(self, get_targets: Callable[[], Sequence[CaptureTarget]]) -> Self:
        """Return a copy that captures `get_targets()` whenever the model runs."""
        corpus = copy.copy(self)
        corpus._get_targets = get_targets
        return corpus

    @cached_property
    def keys(self) -> list[str]:
        """The key of each response. This is part of the cache format: a change orphans records."""
        decoding = self.decoding
        fields = {"model": self.model_handle.identity, "thinking": decoding.thinking}
        if self.given_responses is not None:
            return [
                hash_json({**fields, **_TOKENIZATION, "messages": messages, "response": text})
                for messages, text in zip(self.messages, self.given_responses, strict=True)
            ]
        fields |= decoding.model_dump(include={"max_tokens", "temperature", "max_thought_tokens"})
        return [
            hash_json({**fields, "messages": messages, "seed": seed})
            for messages, seed in zip(self.messages, self._seeds, strict=True)
        ]

    def get_identity(self) -> dict[str, Any]:
        columns = self.prompts[PROMPT_COLUMNS].to_numpy().T.tolist()
        if (
            self.given_responses is not None
        ):  # texts with the same tokens may differ in their offsets
            columns.append(list(self.given_responses))
        return {
            "content": hash_json([self.content_hashes, *columns]),
            "behaviour": get_part_keys([Part.DECODER, *self.list_parts()]),
        }

    def list_parts(self) -> list[str]:
        request_part = Part.GENERATION if self.given_responses is None else Part.GIVEN_RESPONSES
        return [request_part, Part.REASONING] if self._has_reasoning else [request_part]

    def load(self) -> pd.DataFrame:
        """Return a row per prompt: its id, text and group, and its response's stored record."""
        prompts = self.prompts.filter([*PROMPT_COLUMNS, "messages"])
        table = pd.concat(
            [prompts, self._table.drop(columns=ACTIVATION_HASHES_COLUMN, errors="ignore")], axis=1
        )
        if self.given_responses is not None:
            return attach_given_responses(table, self.given_responses)
        if self.cache.may_compute and not self._has_checked_prompts:
            self._check_version_1_prompts()
            self._has_checked_prompts = True
        return table

    def get_prefix_ids(self, response_index: int, anchor: int) -> list[int]:
        """Return the token ids that the model has read at `anchor`, the prompt's included."""
        prompt_ids, output_ids, response_start = self._sequences[response_index]
        return [*prompt_ids, *output_ids[: response_start + anchor]]

    @property
    def sequence_hashes(self) -> list[str]:
        return self.content_hashes

    def get_row_counts(self, include_reasoning: bool) -> np.ndarray:
        row_counts = self._table["tokens"].map(len)
        if not include_reasoning:
            row_counts -= self._table["response_start"]
        return row_counts.to_numpy()

    def get_source_inputs(self) -> list[Input]:
        return [self]

    def get_default_targets(self) -> Sequence[CaptureTarget]:
        return self._get_targets()

    def get_activation_hashes(self, indices: Sequence[int]) -> list[dict[int, str]]:
        results = []
        for cell in self._table.reindex(columns=[ACTIVATION_HASHES_COLUMN])[
            ACTIVATION_HASHES_COLUMN
        ].iloc[list(indices)]:
            hashes = json.loads(cell) if isinstance(cell, str) else {}
            results.append({int(layer): value for layer, value in hashes.items()})
        return results

    def build_replay_request(self, chat: ChatTokenizer, index: int) -> Request:
        self.check_prompt_tokens(chat, index)
        prompt_ids, output_ids, _ = self._sequences[index]
        return Request(self.prompts["id"][index], prompt_ids, output_ids)

    def check_prompt_tokens(self, chat: ChatTokenizer, index: int) -> None:
        """Raise `HedgelensError` if response `index` was stored with other prompt tokens."""
        request = self._create_builder(chat, index).request
        expected_ids, stored_ids = list(request.prompt), self._sequences[index].prompt_ids
        if stored_ids == expected_ids:
            return
        directories = {self._shards_by_key[self.keys[index]].path}
        problem = "was stored with other tokens than the chat template and tokenizer now give"
        if chat.vocabulary.tokenizer.prefix_ids + stored_ids == expected_ids:
            directories.update(self._find_version_1_shards().values())
            problem = (
                "was generated by an earlier version without the BOS token that "
                f"{self.model_handle.name} expects"
            )
        raise HedgelensError(
            f"The response to prompt {request.name} {problem}, so it is not used. Nothing was "
            "deleted. To generate it again, use another cache, or move this out of the cache: "
            f"{', '.join(sorted(map(str, directories)))}"
        )

    def run_model(self, shards: list[list[int]], cache: Cache) -> Iterator[GeneratedShard]:
        targets = self.get_default_targets()
        with self.model_handle.load() as model:
            check_layers(model, (target for target in targets if isinstance(target, int)))
            chat = ChatTokenizer(model)
            builders = {
                index: self._create_builder(chat, index) for shard in shards for index in shard
            }
            token_count = 0
            for index, builder in builders.items():
                check_request(model, builder.request)
                self._check_given_text_is_preserved(chat, index, builder.request)
                token_count += len(builder.request.forced_tokens) or self.decoding.max_tokens
            action = "Generating" if self.given_responses is None else "Reading"
            with progress.track_token_progress(f"{action} {self.name}", token_count) as on_tokens:
                session = CaptureSession(cache, self.model_handle, model, chat, targets, on_tokens)
                for shard in shards:
                    yield self._generate_shard(session, shard, [builders[index] for index in shard])

    def _generate_shard(
        self, session: CaptureSession, shard: list[int], builders: list[ResponseBuilder]
    ) -> GeneratedShard:
        def hash_sequence(output: Output) -> str:
            prompt_ids = builders[output.index].request.prompt
            return hash_json([self.model_handle.identity, list(prompt_ids), output.tokens])

        start_time = time.perf_counter()
        requests = [builder.request for builder in builders]
        is_generated = self.given_responses is None
        outputs, manifest = session.capture_shard(
            requests, hash_sequence, needs_logits=is_generated
        )
        table = pd.DataFrame(
            builder.build_record(output) for builder, output in zip(builders, outputs, strict=True)
        )
        table["key"] = [self.keys[index] for index in shard]
        table[ACTIVATION_HASHES_COLUMN] = [
            json.dumps(output.activation_hashes if output.is_exact else {}) for output in outputs
        ]
        if unclosed_count := table["unclosed_thought"].sum():
            progress.log_message(f"{unclosed_count} responses never closed their reasoning block.")
        manifest |= _TOKENIZATION | {"seconds": round(time.perf_counter() - start_time, 2)}
        return GeneratedShard(table, list(map(hash_sequence, outputs)), manifest)

    def _check_given_text_is_preserved(
        self, chat: ChatTokenizer, index: int, request: Request
    ) -> None:
        if self.given_responses is None:
            return
        pieces = [chat.vocabulary.get_piece(token_id) for token_id in request.forced_tokens]
        if not is_tokenization_of(self.given_responses[index], pieces, response_start=0):
            raise InputError(
                f"The response to prompt {request.name} has characters that the tokenizer of "
                f"{self.model_handle.name} cannot represent."
            )

    def _find_version_1_shards(self) -> dict[int, Path]:
        """Return the shard directory of each response of tokenization version 1, by index."""
        shards = (self._shards_by_key[key] for key in self.keys)
        return {
            index: shard.path
            for index, shard in enumerate(shards)
            if "tokenization" not in shard.manifest
        }

    def _check_version_1_prompts(self) -> None:
        """Check the responses that may lack a BOS token, unless a replay has checked them."""
        is_converted_model = "weights" in self.model_handle.identity
        if is_converted_model or not (directories := self._find_version_1_shards()):
            return
        uncaptured_hashes = self.find_uncaptured_hashes()
        indices = [
            index for index in directories if self.content_hashes[index] in uncaptured_hashes
        ]
        if not indices:
            return
        if not self.model_handle.is_on_disk():
            progress.log_once(
                f"An earlier version generated {len(indices)} responses of {self.name}, possibly "
                f"without a BOS token. They will be checked once {self.model_handle.name} is "
                "on disk."
            )
            return
        with self.model_handle.load() as model:
            chat = ChatTokenizer(model)
            for index in indices:
                self.check_prompt_tokens(chat, index)

    def _create_builder(self, chat: ChatTokenizer, index: int) -> ResponseBuilder:
        prompt_id, messages = self.prompts["id"][index], self.messages[index]
        response = None if self.given_responses is None else self.given_responses[index]
        return ResponseBuilder(
            chat, prompt_id, messages, self.decoding, self._seeds[index], response
        )

    @cached_property
    def _has_reasoning(self) -> bool:
        return bool(self._table["response_start"].any())

    @cached_property
    def _sequences(self) -> list[_StoredSequence]:
        return [
            _StoredSequence(row.prompt_tokens.tolist(), row.tokens.tolist(), row.response_start)
            for row in self._table.itertuples()
        ]
