"""Storage of generated tokens. Generation may not be reproducible, so they are never rebuilt."""

from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from hedgelens.cache.entries import TOKEN_NAMESPACES, Cache, CacheEntry, read_entry
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.shards import filter_shards_by_key, map_keys_to_shards
from hedgelens.errors import HedgelensError, InputError

TOKENS_FILE = "transcripts.parquet"


class ResponseStore:
    """The responses or rollouts in one `namespace` of `cache`.

    Each shard has a table with a `key` column. The `items` of its manifest map each key to the hash
    of that row's content.
    """

    def __init__(self, cache: Cache, namespace: str) -> None:
        self._cache, self._namespace = cache, namespace

    def locate_keys(self, keys: Collection[str]) -> dict[str, CacheEntry]:
        """Map each of `keys` that is stored to its shard.

        Raises:
            HedgelensError: If a key may be in a damaged shard, or two shards disagree on a key.
        """
        shards = self._find_shards(keys)
        shard_by_key = map_keys_to_shards(shards, keys)
        if missing_keys := set(keys) - shard_by_key.keys():
            if damaged_shards := filter_shards_by_key(shards, missing_keys):
                raise _build_damage_error(damaged_shards[0].path)
            if unreadable_directories := self._cache.list_unreadable_entries(self._namespace):
                raise _build_damage_error(unreadable_directories[0])
        for shard in shards:
            for key, content_hash in shard.manifest["items"].items():
                if key in shard_by_key and shard_by_key[key].manifest["items"][key] != content_hash:
                    raise HedgelensError(
                        f"{shard_by_key[key].path} and {shard.path} hold different text for the "
                        f"same request (key {key}). Choose one with `hedgelens keep DIRECTORY`."
                    )
        return shard_by_key

    def add_shard(
        self, table: pd.DataFrame, content_hashes: Iterable[str], manifest: Mapping[str, Any]
    ) -> None:
        """Store the rows of `table` as one shard, except those whose key is already stored."""
        items = dict(zip(table["key"], content_hashes, strict=True))
        with self._cache.acquire_compute_lock(self._namespace):
            self._publish_rows(
                table, items, items.keys() - self.locate_keys(items).keys(), manifest
            )

    def find_conflicting_keys(self, source_shard: CacheEntry) -> set[str]:
        """Return the keys of `source_shard` that this store has with different content."""
        source_items = source_shard.manifest["items"]
        return {
            key
            for shard in self._find_shards(source_items)
            for key, content_hash in shard.manifest["items"].items()
            if key in source_items and source_items[key] != content_hash
        }

    def import_keys(self, source_shard: CacheEntry, keys: Collection[str]) -> int:
        """Copy `keys` from `source_shard`, and return the number of conflicting keys replaced."""
        with self._cache.acquire_compute_lock(self._namespace):
            source_items = source_shard.manifest["items"]
            conflicting_keys = self.find_conflicting_keys(source_shard) & set(keys)
            shards = self._find_shards(keys)
            matching_keys = {
                key
                for shard in filter(CacheEntry.is_intact, shards)
                for key, content_hash in shard.manifest["items"].items()
                if source_items.get(key) == content_hash
            }
            self._copy_rows(source_shard, set(keys) - matching_keys)
            for shard in shards:
                items = shard.manifest["items"]
                replaced_keys = {
                    key
                    for key in conflicting_keys & items.keys()
                    if items[key] != source_items[key]
                }
                self._remove_rows(shard, replaced_keys)
        return len(conflicting_keys)

    def remove_keys(self, shard: CacheEntry, keys: Collection[str]) -> None:
        """Rewrite `shard` without `keys`."""
        with self._cache.acquire_compute_lock(self._namespace):
            self._remove_rows(shard, keys)

    def _find_shards(self, keys: Iterable[str]) -> list[CacheEntry]:
        return filter_shards_by_key(self._cache.list_entries(self._namespace), keys)

    def _remove_rows(self, shard: CacheEntry, keys: Collection[str]) -> None:
        """Publish the remaining rows before removing `shard`, so that a crash loses none."""
        if keys:
            self._copy_rows(shard, shard.manifest["items"].keys() - keys)
            self._cache.remove_entry(self._namespace, shard)

    def _copy_rows(self, shard: CacheEntry, keys: Collection[str]) -> None:
        if keys:
            if not shard.is_intact():
                raise _build_damage_error(shard.path)
            table = pd.read_parquet(shard.path / TOKENS_FILE)
            self._publish_rows(table, shard.manifest["items"], keys, shard.manifest)

    def _publish_rows(
        self,
        table: pd.DataFrame,
        items: Mapping[str, str],
        keys: Collection[str],
        manifest: Mapping[str, Any],
    ) -> None:
        selected_items = {key: content_hash for key, content_hash in items.items() if key in keys}
        if not selected_items:
            return
        seconds = round(manifest["seconds"] * len(selected_items) / len(items), 2)
        with self._cache.publish_entry(self._namespace) as pending:
            rows = table[table["key"].isin(selected_items)]
            rows.to_parquet(pending.path / TOKENS_FILE, index=False, compression="zstd")
            pending.key = hash_json(selected_items)
            pending.manifest = {**manifest, "seconds": seconds, "items": selected_items}


def _build_damage_error(directory: Path) -> HedgelensError:
    return HedgelensError(
        f"{directory} is damaged, and the model may not generate the same text again. Restore it "
        "with `git restore` or from a backup. To discard its contents and regenerate them, delete "
        "the directory."
    )


def resolve_conflicts(directory: Path) -> int:
    """Resolve all conflicts in favour of the shard in `directory`, and return their count."""
    directory = directory.absolute()
    namespace, shard = "/".join(directory.parts[-3:-1]), read_entry(directory)
    if namespace not in TOKEN_NAMESPACES or shard is None or not shard.is_intact():
        raise InputError(
            f"{directory} is not an intact shard of responses or rollouts; expected a directory "
            f"in {' or '.join(TOKEN_NAMESPACES)} whose files match its manifest."
        )
    return ResponseStore(Cache(directory.parents[2]), namespace).import_keys(
        shard, shard.manifest["items"]
    )
