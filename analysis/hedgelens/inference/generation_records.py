"""Stored model output. It is the raw record, keyed by its request and never by code."""

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd

from hedgelens.cache.entries import Cache, CacheEntry
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.response_store import TOKENS_FILE, ResponseStore
from hedgelens.cache.shards import filter_shards_by_key, split_into_shards
from hedgelens.cache.stages import Record, Status
from hedgelens.inference.model_handle import ModelHandle


class GeneratedShard(NamedTuple):
    """The model's output for one shard, before it is published."""

    table: pd.DataFrame  # with a `key` column
    content_hashes: Sequence[str]  # one for each row
    manifest: dict[str, Any]


class GenerationRecord[T](Record[T]):
    """A list of responses or rollouts, of which only the missing ones are generated."""

    namespace: str
    shard_size: int

    def __init__(self, name: str, model_handle: ModelHandle, cache: Cache) -> None:
        self.name, self.model_handle, self.cache = name, model_handle, cache

    @property
    @abstractmethod
    def keys(self) -> list[str]:
        """The cache key of each item."""

    @abstractmethod
    def run_model(self, shards: list[list[int]], cache: Cache) -> Iterator[GeneratedShard]:
        """Run the model for each list of indices into `keys`, storing activations in `cache`."""

    def find_exact_indices(self) -> list[int]:
        """Return an index for each distinct stored item that a bit-exact run generated."""
        shards_by_key = self._locate_shards()
        indices_by_key = {key: index for index, key in enumerate(self.keys)}
        return [
            index
            for key, index in indices_by_key.items()
            if key in shards_by_key and shards_by_key[key].manifest.get("exact")
        ]

    def read_stored_rows(self, indices: Sequence[int]) -> pd.DataFrame:
        """Return the stored rows at `indices`, with their `key`. Nothing is generated."""
        keys = [self.keys[index] for index in indices]
        return _read_rows(ResponseStore(self.cache, self.namespace).locate_keys(keys), keys).assign(
            key=keys
        )

    def list_missing_shards(self) -> list[list[int]]:
        return split_into_shards(self._find_missing_indices(), self.shard_size)

    def compute_shard(self, shard: list[int]) -> None:
        with self.cache.acquire_compute_lock(f"{self.name}, from {shard[0]}"):
            if set(shard) <= set(self._find_missing_indices()):
                self._migrate_earlier_format()
                if remaining_indices := sorted(set(shard) & set(self._find_missing_indices())):
                    self._generate_shards([remaining_indices])

    @cached_property
    def content_hashes(self) -> list[str]:
        """A hash of each item's tokens. Missing items are generated first."""
        return [self._shards_by_key[key].manifest["items"][key] for key in self.keys]

    def list_entries(self) -> list[tuple[str, CacheEntry]]:
        return [(self.namespace, shard) for shard in _list_unique_shards(self._shards_by_key)]

    def list_directories(self) -> list[Path]:
        return [
            shard.path
            for shard in filter_shards_by_key(self.cache.list_entries(self.namespace), self.keys)
        ]

    def get_status(self) -> Status:
        shards_by_key = self._locate_shards()
        missing_count = sum(key not in shards_by_key for key in self.keys)
        reason = None
        if missing_count:
            reason = f"{missing_count} of {len(self.keys)} sequences are missing"
        if not shards_by_key:
            return Status(reason, {})
        seconds = sum(shard.manifest["seconds"] for shard in _list_unique_shards(shards_by_key))
        return Status(reason, {self.name: seconds})

    @cached_property
    def _table(self) -> pd.DataFrame:
        return _read_rows(self._shards_by_key, self.keys)

    @cached_property
    def _shards_by_key(self) -> dict[str, CacheEntry]:
        """The shard of every key. Missing items are generated first."""
        if self._find_missing_indices():
            # Only identical calls wait. If others overlap, the first to store an item wins.
            with self.cache.acquire_compute_lock(f"{self.name} ({hash_json(self.keys)})"):
                self._migrate_earlier_format()
                if shards := self.list_missing_shards():
                    self._generate_shards(shards)
        return self._locate_shards()

    def _locate_shards(self) -> dict[str, CacheEntry]:
        return ResponseStore(self.cache, self.namespace).locate_keys(self.keys)

    def _find_missing_indices(self) -> list[int]:
        """Return the first index of each key that is not stored."""
        shards_by_key = self._locate_shards()
        first_indices: dict[str, int] = {}
        for index, key in enumerate(self.keys):
            if key not in shards_by_key:
                first_indices.setdefault(key, index)
        return list(first_indices.values())

    def _migrate_earlier_format(self) -> None:
        """Publish the missing items that the cache holds in an earlier format."""

    def _generate_shards(self, shards: list[list[int]]) -> None:
        for shard in self.run_model(shards, self.cache):
            self._publish_shard(shard)

    def _publish_shard(self, shard: GeneratedShard) -> None:
        ResponseStore(self.cache, self.namespace).add_shard(*shard)
        self.model_handle.check_and_record_identity()


def _read_rows(shards_by_key: dict[str, CacheEntry], keys: list[str]) -> pd.DataFrame:
    tables = [
        pd.read_parquet(shard.path / TOKENS_FILE) for shard in _list_unique_shards(shards_by_key)
    ]
    table = pd.concat(tables).drop_duplicates("key").set_index("key")
    return table.loc[keys].reset_index(drop=True)


def _list_unique_shards(shards_by_key: dict[str, CacheEntry]) -> list[CacheEntry]:
    return list({shard.path: shard for shard in shards_by_key.values()}.values())
