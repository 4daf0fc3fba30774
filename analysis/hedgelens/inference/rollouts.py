"""Rollouts from stored responses. Their tokens are a raw record, and their activations derived."""

import itertools
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.backend.capture_targets import CaptureTarget, TokenScores
from hedgelens.backend.edits import describe_edits, shift_edits
from hedgelens.backend.requests import AnyEdit, Edit, Request
from hedgelens.cache.deferred import Setting, list_stored_inputs, resolve_distinct_settings
from hedgelens.cache.entries import ROLLOUTS_NAMESPACE, Cache
from hedgelens.cache.hashing import derive_seed, hash_json
from hedgelens.cache.shards import split_into_shards
from hedgelens.cache.stages import Input
from hedgelens.inference.activations import SequenceSource
from hedgelens.inference.code_keys import Part, get_part_keys
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.format_1 import read_format_1_rollouts
from hedgelens.inference.generation_records import GeneratedShard, GenerationRecord
from hedgelens.progress import track_token_progress
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.inference.capture_session import CaptureSession


@dataclass(frozen=True)
class RolloutSpec:
    """A request to continue a response from `anchor`: `forced` text or tokens, then sampled ones.

    An edit's anchor is relative to `anchor`. The response's own edits apply too, before `edits`.
    Rollouts that differ only in `forced` or `edits` use the same random numbers, so their
    difference has little sampling noise.
    """

    response_index: int  # an index into the corpus
    anchor: int
    max_tokens: int = 0  # the most to sample
    forced: str | tuple[int, ...] = ()
    temperature: float = 1.0
    sample_count: int = 1
    sample_set: int = 0  # another value gives independent samples
    stops_at_stored_token: bool = False  # stop a sample whose first token is the stored one
    edits: tuple[AnyEdit, ...] = ()
    excludes_stored_token: bool = False  # draw the first token from the others
    tags: Mapping[str, Any] = field(default_factory=dict)  # the caller's metadata; not in the key


@dataclass(frozen=True)
class RolloutTables:
    """Loaded rollouts.

    Attributes:
        specs: A row per spec: `response`, `anchor`, `samples`, and a column for each of its tags.
        tokens: A row per sample and token: `fork` (the index in `specs`), `sample`, `position`,
            `token`, `piece` and `forced`.
    """

    specs: pd.DataFrame
    tokens: pd.DataFrame


class Rollouts(GenerationRecord[RolloutTables], SequenceSource):
    """Cached rollouts from the responses of `corpus`.

    `build_specs` is called on first use, since it usually depends on a result. `default_targets`
    are captured during generation. `dependencies` are the inputs that either of them loads. A
    rollout that would exceed the context length is truncated if `truncate_to_context`, and refused
    otherwise.
    """

    namespace = ROLLOUTS_NAMESPACE
    shard_size = 4096  # samples

    def __init__(
        self,
        name: str,
        corpus: Corpus,
        seed: int,
        build_specs: Callable[[], Iterable[RolloutSpec]],
        default_targets: Sequence[Setting[CaptureTarget]],
        *,
        dependencies: Sequence[Input] = (),
        truncate_to_context: bool = True,
    ) -> None:
        super().__init__(name, corpus.model_handle, corpus.cache)
        self._corpus, self._seed, self._build_specs = corpus, seed, build_specs
        self._default_targets, self._truncate_to_context = default_targets, truncate_to_context
        self._dependencies = dependencies
        self._response_names = corpus.prompts["id"].tolist()

    @cached_property
    def specs(self) -> list[RolloutSpec]:
        """The specs, with a response's longest prefix first so that others reuse its KV cache."""
        return sorted(self._build_specs(), key=lambda spec: (spec.response_index, -spec.anchor))

    @cached_property
    def keys(self) -> list[str]:
        """A hash of each spec's decoder request. This is part of the cache format."""
        identity = self.model_handle.identity
        keys = []
        for spec in self.specs:
            fields = [identity, *self._build_key_fields(spec)]
            if self._corpus.edits[spec.response_index]:
                # This hash covers those edits and the prompt's length, from which they count.
                fields.append(self._corpus.content_hashes[spec.response_index])
            if spec.excludes_stored_token:
                fields.append({"excluded": self._get_stored_token(spec)})
            keys.append(hash_json(fields))
        return keys

    def list_missing_shards(self) -> list[list[int]]:
        max_sample_count = max((spec.sample_count for spec in self.specs), default=1)
        specs_per_shard = max(self.shard_size // max_sample_count, 1)
        return split_into_shards(self._find_missing_indices(), specs_per_shard)

    def list_inputs(self) -> list[Input]:
        return list_stored_inputs([self._corpus, *self._dependencies, *self._default_targets])

    def get_identity(self) -> dict[str, Any]:
        metadata = [[spec.response_index, spec.anchor, dict(spec.tags)] for spec in self.specs]
        return {
            "content": hash_json([self.content_hashes, metadata]),
            "behaviour": get_part_keys([Part.DECODER, *self.list_parts()]),
        }

    def list_parts(self) -> list[str]:
        return [*self._corpus.list_parts(), Part.ROLLOUTS, *self._edit_parts]

    def load(self) -> RolloutTables:
        """Return a table with a row per spec, and one with a row per sample and token."""
        spec_rows = [
            {
                "response": spec.response_index,
                "anchor": spec.anchor,
                "samples": spec.sample_count,
                **spec.tags,
            }
            for spec in self.specs
        ]
        table, lengths = self._table_or_empty, self.get_row_counts(True)
        spec_indices, sample_indices = self._sample_indices.repeat(lengths, axis=0).T
        steps = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        anchors = np.array([spec.anchor for spec in self.specs], int)
        token_columns = {
            "fork": spec_indices,
            "sample": sample_indices,
            "position": anchors[spec_indices] + steps + 1,
            "token": np.concatenate([np.empty(0, int), *table["tokens"]]).astype(int),
            "piece": np.concatenate([np.empty(0, object), *table["pieces"]]),
            "forced": steps < table["forced"].to_numpy(int)[spec_indices],
        }
        return RolloutTables(pd.DataFrame(spec_rows), pd.DataFrame(token_columns))

    @cached_property
    def sequence_hashes(self) -> list[str]:
        samples = zip(self._sample_indices[:, 0], self._sample_token_ids, strict=True)
        return [hash_json([self.keys[spec_index], token_ids]) for spec_index, token_ids in samples]

    def compute_fingerprint(self) -> str:
        return hash_json([self.keys, self.content_hashes])

    def get_row_counts(self, include_reasoning: bool) -> np.ndarray:
        return np.concatenate([np.empty(0, int), *self._table_or_empty["lengths"]]).astype(int)

    def get_source_inputs(self) -> list[Input]:
        return [self]

    def get_default_targets(self) -> Sequence[CaptureTarget]:
        return resolve_distinct_settings(self._default_targets)

    def build_replay_request(self, chat: ChatTokenizer, index: int) -> Request:
        spec, token_ids = self.specs[self._sample_indices[index, 0]], self._sample_token_ids[index]
        prefix_ids = self._corpus.get_prefix_ids(spec.response_index, spec.anchor)
        edits = self._corpus.shift_edits(spec.response_index, len(prefix_ids), len(token_ids))
        edits += shift_edits(spec.edits, 0, len(token_ids))
        name = self._response_names[spec.response_index]
        return Request(name, prefix_ids, token_ids, edits=edits)

    def run_model(self, shards: list[list[int]], cache: Cache) -> Iterator[GeneratedShard]:
        specs = [self.specs[index] for shard in shards for index in shard]
        token_count = sum(
            spec.sample_count * (spec.max_tokens + bool(spec.forced)) for spec in specs
        )
        with (
            self.model_handle.load() as model,
            track_token_progress(self.name, token_count) as on_tokens,
        ):
            chat = ChatTokenizer(model)
            for response_index in {spec.response_index for spec in specs}:
                self._corpus.check_prompt_tokens(chat, response_index)
            targets = self.get_default_targets()
            session = CaptureSession(cache, self.model_handle, model, chat, targets, on_tokens)
            for shard in shards:
                yield self._generate_shard(session, shard)

    def _generate_shard(self, session: CaptureSession, shard: list[int]) -> GeneratedShard:
        start_time = time.perf_counter()
        requests_by_spec = {
            index: self._build_requests(self.specs[index], session) for index in shard
        }
        request_keys = [self.keys[index] for index in shard for _ in requests_by_spec[index]]
        outputs, manifest = session.capture_shard(
            list(itertools.chain.from_iterable(requests_by_spec.values())),
            lambda output: hash_json([request_keys[output.index], output.tokens]),
        )
        remaining_outputs = iter(outputs)
        rows = []
        for index, requests in requests_by_spec.items():
            samples = [next(remaining_outputs).tokens for _ in requests]
            token_ids = list(itertools.chain.from_iterable(samples))
            pieces = list(map(session.chat.vocabulary.get_piece, token_ids))
            lengths, forced_count = list(map(len, samples)), len(requests[0].forced_tokens)
            rows.append((self.keys[index], lengths, token_ids, pieces, forced_count))
        seconds = round(time.perf_counter() - start_time, 2)
        return _build_shard(rows, manifest | {"seconds": seconds})

    def _migrate_earlier_format(self) -> None:
        word_lists = (
            target.words for target in self.get_default_targets() if isinstance(target, TokenScores)
        )
        words = next(word_lists, ())
        specs = {self.keys[index]: self.specs[index] for index in self._find_missing_indices()}
        seeds = {key: self._derive_spec_seed(spec) for key, spec in specs.items()}
        for rows, manifest in read_format_1_rollouts(self._corpus, specs, seeds, self._seed, words):
            self._publish_shard(_build_shard(rows, manifest))

    def _build_key_fields(self, spec: RolloutSpec) -> list[Any]:
        """Return the prefix ids, stop sequence, forced prefix, sampling settings and edits."""
        prefix_ids = self._corpus.get_prefix_ids(spec.response_index, spec.anchor)
        stop_ids = None
        if spec.stops_at_stored_token:
            stop_ids = self._corpus.get_prefix_ids(spec.response_index, spec.anchor + 1)[
                len(prefix_ids) :
            ]
        seed = self._derive_spec_seed(spec)
        sampling = [spec.max_tokens, float(spec.temperature), spec.sample_count, seed]
        return [prefix_ids, stop_ids, spec.forced or (), sampling, describe_edits(spec.edits)]

    def _build_requests(self, spec: RolloutSpec, session: CaptureSession) -> list[Request]:
        """Return a request per sample, built from the same fields as the key."""
        prefix_ids, stop_ids, forced, sampling, _ = self._build_key_fields(spec)
        max_tokens, temperature, sample_count, seed = sampling
        if isinstance(forced, str):
            forced = session.chat.vocabulary.tokenize_continuation(forced)
        if self._truncate_to_context:
            free_length = session.model.context_length - len(prefix_ids) - len(forced)
            max_tokens = min(max_tokens, free_length)
        stop = None if stop_ids is None else stop_ids.__eq__
        name = self._response_names[spec.response_index]
        output_length = len(forced) + max_tokens
        edits = self._corpus.shift_edits(spec.response_index, len(prefix_ids), output_length)
        edits += spec.edits
        request = Request(name, prefix_ids, forced, max_tokens, temperature, 0, edits, stop)
        if spec.excludes_stored_token:
            request = replace(request, excluded_first_token=self._get_stored_token(spec))
        return [replace(request, seed=derive_seed(seed, index)) for index in range(sample_count)]

    def _get_stored_token(self, spec: RolloutSpec) -> int:
        return self._corpus.get_prefix_ids(spec.response_index, spec.anchor + 1)[-1]

    def _derive_spec_seed(self, spec: RolloutSpec) -> int:
        if not (spec.temperature and spec.max_tokens):
            return 0
        return derive_seed(
            self._seed, self._response_names[spec.response_index], spec.anchor, spec.sample_set
        )

    @cached_property
    def _edit_parts(self) -> list[str]:
        edits = [edit for spec in self.specs for edit in spec.edits]
        if not edits:
            return []
        if all(isinstance(edit, Edit) and edit.anchor >= 0 for edit in edits):
            return [Part.EDITS]
        return [Part.EDITS, Part.STEERING]

    @property
    def _table_or_empty(self) -> pd.DataFrame:
        return self._table if self.specs else _build_shard([], {}).table

    @cached_property
    def _sample_indices(self) -> np.ndarray:
        """The spec index and sample index of each sample, shape `(sample_count, 2)`."""
        pairs = [
            (spec_index, sample_index)
            for spec_index, spec in enumerate(self.specs)
            for sample_index in range(spec.sample_count)
        ]
        return np.array(pairs, int).reshape(-1, 2)

    @cached_property
    def _sample_token_ids(self) -> list[list[int]]:
        arrays = self._table_or_empty["tokens"]
        token_ids = itertools.chain.from_iterable(array.tolist() for array in arrays)
        return [list(itertools.islice(token_ids, length)) for length in self.get_row_counts(True)]


def _build_shard(rows: Sequence[tuple], manifest: dict[str, Any]) -> GeneratedShard:
    """Build a shard from a row per spec, with its samples concatenated.

    `forced` is the number of forced tokens at the start of each sample.
    """
    table = pd.DataFrame(rows, columns=["key", "lengths", "tokens", "pieces", "forced"])
    content_hashes = [hash_json([lengths, token_ids]) for _, lengths, token_ids, *_ in rows]
    return GeneratedShard(table, content_hashes, manifest)
