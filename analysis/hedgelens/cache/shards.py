"""Shards: cache entries that store many items, each with its own key."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hedgelens.cache.entries import CacheEntry


def split_into_shards[T](items: Sequence[T], max_size: int) -> list[list[T]]:
    """Split `items` into the fewest shards of at most `max_size` items, with near-equal sizes.

    The items after any shard split into the same remaining shards, so a run can resume.
    """
    if not items:
        return []
    shard_indices = np.array_split(np.arange(len(items)), math.ceil(len(items) / max_size))
    return [[items[index] for index in indices.tolist()] for indices in shard_indices]


def filter_shards_by_key(shards: Iterable[CacheEntry], keys: Iterable[str]) -> list[CacheEntry]:
    """Return the `shards` whose manifest lists at least one of `keys`."""
    requested_keys = set(keys)
    return [shard for shard in shards if not requested_keys.isdisjoint(shard.manifest["items"])]


def map_keys_to_shards(
    shards: Iterable[CacheEntry], keys: Iterable[str], files: Sequence[str] | None = None
) -> dict[str, CacheEntry]:
    """Map each of `keys` to the first shard that lists it and whose `files` are intact.

    A key that has no such shard is omitted. If `files` is None, all files are verified.
    """
    missing_keys = set(keys)
    shard_by_key: dict[str, CacheEntry] = {}
    for shard in shards:
        listed_keys = missing_keys & shard.manifest["items"].keys()
        if listed_keys and shard.is_intact(files):
            shard_by_key |= dict.fromkeys(listed_keys, shard)
            missing_keys -= listed_keys
    return shard_by_key
