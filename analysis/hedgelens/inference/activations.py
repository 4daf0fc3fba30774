"""Cached activations and scores of token sequences. Missing rows are replayed, not generated."""

import functools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.backend.capture_targets import (
    SCORE_COLUMNS,
    CaptureTarget,
    Sublayer,
    TokenScores,
    get_capture_file_name,
)
from hedgelens.backend.requests import Request
from hedgelens.cache.entries import ACTIVATIONS_NAMESPACE, Cache, CacheEntry
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.mapped_arrays import allocate_zeros
from hedgelens.cache.shards import filter_shards_by_key, map_keys_to_shards, split_into_shards
from hedgelens.cache.stages import Input
from hedgelens.errors import InputError
from hedgelens.inference.code_keys import Part, get_part_keys
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.replay_audits import audit_greedy_replay, capture_if_hashes_match
from hedgelens.inference.resident_models import reserve_memory
from hedgelens.inference.target_tokens import describe_unscorable_words
from hedgelens.progress import track_token_progress
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.backend.exactness import may_be_exact
lazy from hedgelens.inference.capture_session import CaptureSession

_COPIES_PER_USE = 3  # of loaded activations, which a fit scales and splits into folds


class SequenceSource:
    """Token sequences that a model can replay: responses, rollouts or teacher-forced text."""

    name: str
    model_handle: ModelHandle
    cache: Cache
    shard_size: int
    is_greedy = False  # if true, a replay checks that the tokens are near the top logit

    @property
    @abstractmethod
    def sequence_hashes(self) -> list[str]:
        """For each sequence, a hash of the model and of all of its input."""

    @abstractmethod
    def get_row_counts(self, include_reasoning: bool) -> np.ndarray:
        """Return how many trailing rows of each sequence to load, shape `(sequence_count,)`."""

    @abstractmethod
    def build_replay_request(self, chat: ChatTokenizer, index: int) -> Request:
        """Return the request that teacher-forces sequence `index`."""

    @abstractmethod
    def get_source_inputs(self) -> list[Input]:
        """Return the records that hold the sequences' tokens."""

    @abstractmethod
    def list_parts(self) -> list[str]:
        """Return the parts of the behaviour job for this kind of request."""

    def compute_fingerprint(self) -> str:
        """Return one hash of all sequences."""
        return hash_json(self.sequence_hashes)

    def get_default_targets(self) -> Sequence[CaptureTarget]:
        """Return the capture targets to store whenever the model runs on these sequences."""
        return ()

    def get_activation_hashes(self, indices: Sequence[int]) -> Sequence[Mapping[int, str]]:
        """Return, for each of `indices`, the activation hashes of a bit-exact run by layer."""
        return ()

    def find_uncaptured_hashes(self) -> set[str]:
        """Return the sequence hashes for which no shard of the current code holds anything."""
        hashes = set(self.sequence_hashes)
        for shard in _list_current_shards(self.cache, self.list_parts()):
            hashes.difference_update(shard.manifest["items"])
        return hashes

    def get_activations(
        self, *targets: CaptureTarget, include_reasoning: bool = False
    ) -> Activations:
        """Return the activations of `targets`, by default without the rows of reasoning tokens."""
        return Activations(self, targets, include_reasoning)

    def get_scores(self, words: Sequence[str], *, strict: bool = False) -> Input[pd.DataFrame]:
        """Return a table of `SCORE_COLUMNS` with a row per response token.

        `mass` covers only the scorable `words`. With `strict`, any other raises `InputError`.
        """
        return _ScoreTable(self, TokenScores(tuple(words)), strict)

    def get_unscorable_words(self, words: Sequence[str]) -> Input[list[str]]:
        """Return those of `words` that `mass` cannot cover with this model's tokenizer."""
        return _UnscorableWords(self, TokenScores(tuple(words)))


class Activations(Input[np.ndarray]):
    """The `targets` of `source`, concatenated: float32, shape `(token_count, total_width)`.

    Row i produced token i.
    """

    def __init__(
        self, source: SequenceSource, targets: Sequence[CaptureTarget], include_reasoning: bool
    ) -> None:
        self.name = f"{source.name}-states"
        self._source, self._targets, self._include_reasoning = source, targets, include_reasoning

    def get_identity(self) -> dict[str, Any]:
        fingerprint = self._source.compute_fingerprint()
        file_names = list(map(get_capture_file_name, self._targets))
        has_sublayers = any(isinstance(target, Sublayer) for target in self._targets)
        part_keys = self._source.model_handle.get_run_keys(
            self._list_parts(self._targets), has_sublayers=has_sublayers
        )
        return {"behaviour": part_keys, "text": fingerprint, "channels": file_names}

    def get_signature(self) -> tuple[Any, ...]:
        return (
            *super().get_signature(),
            list(map(get_capture_file_name, self._targets)),
            self._include_reasoning,
        )

    def list_inputs(self) -> list[Input]:
        return self._source.get_source_inputs()

    def list_directories(self) -> list[Path]:
        return [shard.path for shard in self._list_source_shards()]

    def get_array_seconds(self) -> dict[str, float]:
        """Return the replay time. Capture during generation counts as the source's time."""
        manifests = [shard.manifest for shard in self._list_source_shards()]
        seconds = sum(manifest["seconds"] for manifest in manifests if "replay" in manifest)
        return {self.name: seconds}

    def list_missing_shards(self) -> list[list[int]]:
        if not self._find_missing_hashes(self._targets):
            return []
        missing_hashes = set().union(*self._find_missing_hashes(self._replay_targets).values())
        indices_by_hash = {
            sequence_hash: index
            for index, sequence_hash in enumerate(self._source.sequence_hashes)
            if sequence_hash in missing_hashes
        }
        return split_into_shards(sorted(indices_by_hash.values()), self._source.shard_size)

    def compute_shard(self, shard: list[int]) -> None:
        with self._source.cache.acquire_compute_lock(f"{self.name}, from {shard[0]}"):
            self._replay_shards([shard])

    def ensure_cached(self) -> None:
        """Replay every sequence for which a target is not cached."""
        if self._find_missing_hashes(self._targets):
            lock_name = f"{self.name} ({self._source.compute_fingerprint()})"
            with self._source.cache.acquire_compute_lock(lock_name):
                self._replay_shards(self.list_missing_shards())

    def load(self) -> np.ndarray:
        self.ensure_cached()
        source = self._source
        model_width = source.model_handle.metadata["width"]
        row_counts = source.get_row_counts(self._include_reasoning).tolist()
        widths = [
            target.column_count if isinstance(target, TokenScores) else model_width
            for target in self._targets
        ]
        reserve_memory(_COPIES_PER_USE * 4 * sum(row_counts) * sum(widths))
        result = allocate_zeros((sum(row_counts), sum(widths)), source.cache.root / "arrays")
        for target, width, stop in zip(self._targets, widths, np.cumsum(widths), strict=True):
            self._read_target(target, row_counts, result[:, stop - width : stop])
        return result

    def read_unscorable_words(self, target: TokenScores) -> list[str]:
        """Return the words that `mass` omits, from the manifest of a shard that holds `target`."""
        self.ensure_cached()
        shard = next(iter(self._locate_shards(target).values()), None)
        return shard.manifest["unscorable_words"] if shard else []

    def _read_target(
        self, target: CaptureTarget, row_counts: list[int], output: np.ndarray
    ) -> None:
        """Copy the last `row_counts[i]` stored rows of each sequence i into `output`."""
        shards_by_hash = self._locate_shards(target)
        map_file = functools.lru_cache(1)(lambda path: np.memmap(path, np.float32, "r"))
        start = 0
        for sequence_hash, row_count in zip(self._source.sequence_hashes, row_counts, strict=True):
            if row_count:
                shard = shards_by_hash[sequence_hash]
                _, stop = shard.manifest["items"][sequence_hash]
                stored_rows = map_file(shard.path / get_capture_file_name(target)).reshape(
                    -1, output.shape[1]
                )
                output[start : start + row_count] = stored_rows[stop - row_count : stop]
            start += row_count

    @property
    def _replay_targets(self) -> list[CaptureTarget]:
        """The requested and the default targets. One run scores only one word list."""
        default_targets = self._source.get_default_targets()
        if any(isinstance(target, TokenScores) for target in self._targets):
            default_targets = [
                target for target in default_targets if not isinstance(target, TokenScores)
            ]
        return list(dict.fromkeys([*self._targets, *default_targets]))

    def _locate_shards(self, target: CaptureTarget) -> dict[str, CacheEntry]:
        hashes = self._source.sequence_hashes  # first, since generating the sequences adds shards
        shards = _list_current_shards(
            self._source.cache,
            self._list_parts([target]),
            has_sublayers=isinstance(target, Sublayer),
        )
        return map_keys_to_shards(shards, hashes, [get_capture_file_name(target)])

    def _list_parts(self, targets: Sequence[CaptureTarget]) -> list[str]:
        if any(isinstance(target, TokenScores) for target in targets):
            return [*self._source.list_parts(), Part.SCORES]
        return self._source.list_parts()

    def _list_source_shards(self) -> list[CacheEntry]:
        shards = _list_current_shards(self._source.cache, self._source.list_parts())
        return filter_shards_by_key(shards, self._source.sequence_hashes)

    def _find_missing_hashes(
        self, targets: Sequence[CaptureTarget]
    ) -> dict[CaptureTarget, set[str]]:
        """Return the uncached sequence hashes of each target that has any."""
        hashes = set(self._source.sequence_hashes)
        missing_by_target = {}
        for target in targets:
            if missing_hashes := hashes - self._locate_shards(target).keys():
                missing_by_target[target] = missing_hashes
        return missing_by_target

    def _replay_shards(self, shards: list[list[int]]) -> None:
        if not shards:
            return
        targets = list(self._find_missing_hashes(self._replay_targets))
        if not targets:
            return
        source = self._source
        with source.model_handle.load() as model:
            chat = ChatTokenizer(model)
            requests_by_shard = [
                [source.build_replay_request(chat, index) for index in shard] for shard in shards
            ]
            token_count = sum(
                len(request.forced_tokens) for requests in requests_by_shard for request in requests
            )
            with track_token_progress(f"Replaying {source.name}", token_count) as on_tokens:
                session = CaptureSession(
                    source.cache, source.model_handle, model, chat, targets, on_tokens
                )
                for shard, requests in zip(shards, requests_by_shard, strict=True):
                    self._replay_shard(session, shard, requests)

    def _replay_shard(
        self, session: CaptureSession, shard: list[int], requests: list[Request]
    ) -> None:
        source, hashes = self._source, self._source.sequence_hashes
        capture_shard = functools.partial(
            session.capture_shard, requests, lambda output: hashes[shard[output.index]]
        )
        stored_hashes = source.get_activation_hashes(shard) if may_be_exact(session.model) else ()
        if capture_if_hashes_match(capture_shard, stored_hashes, session.targets):
            return
        if source.is_greedy:
            capture_shard(functools.partial(audit_greedy_replay, requests))
        else:
            capture_shard(lambda outputs: {"replay": {}}, needs_logits=False)


class _ScoreView[T](Input[T]):
    """A value that is derived from stored scores each time it is loaded."""

    def __init__(self, source: SequenceSource, target: TokenScores) -> None:
        self._source, self._target, self._scores = source, target, source.get_activations(target)
        self.name = self._scores.name

    def get_identity(self) -> dict[str, Any]:
        return self._scores.get_identity()

    def get_signature(self) -> tuple[Any, ...]:
        return self._scores.get_signature()

    def list_stored_inputs(self) -> list[Input]:
        return [self._scores]


class _UnscorableWords(_ScoreView[list[str]]):
    def load(self) -> list[str]:
        return self._scores.read_unscorable_words(self._target)


class _ScoreTable(_ScoreView[pd.DataFrame]):
    def __init__(self, source: SequenceSource, target: TokenScores, strict: bool) -> None:
        super().__init__(source, target)
        self._strict = strict

    def load(self) -> pd.DataFrame:
        if self._strict and (words := self._scores.read_unscorable_words(self._target)):
            reason = describe_unscorable_words(words, self._source.model_handle.name)
            raise InputError(f"`words`: {reason}. Remove those entries.")
        return pd.DataFrame(self._scores.load(), columns=SCORE_COLUMNS).astype({"watched": bool})


def _list_current_shards(
    cache: Cache, parts: Sequence[str], *, has_sublayers: bool = False
) -> list[CacheEntry]:
    """Return the activation shards that have the current keys of `parts` and of their model."""
    shards = []
    for shard in cache.list_entries(ACTIVATIONS_NAMESPACE):
        if behaviour := shard.manifest.get("behaviour"):
            stored_keys = behaviour["model"] | behaviour["requests"]
            required_parts = [*parts, *behaviour["model"]]
            if has_sublayers:
                required_parts += [part for part in stored_keys if part.startswith("sublayers/")]
            if get_part_keys(required_parts).items() <= stored_keys.items():
                shards.append(shard)
    return shards
