"""Migrating rollouts from cache format 1.

Its keys do not record their requests, so a rollout is found only when it is requested again.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.backend.requests import Edit
from hedgelens.cache.entries import FORMAT_1_ROLLOUTS_NAMESPACE, ROLLOUTS_NAMESPACE
from hedgelens.cache.hashing import derive_seed, hash_json
from hedgelens.cache.response_store import TOKENS_FILE, ResponseStore
from hedgelens.inference.corpus import Corpus
lazy from hedgelens.inference.rollouts import RolloutSpec

MigratedShards = Iterator[tuple[list[tuple], dict[str, Any]]]  # format 2 rows, and their manifest


def read_format_1_rollouts(
    corpus: Corpus,
    specs: Mapping[str, RolloutSpec],
    seeds: Mapping[str, int],
    study_seed: int,
    words: Sequence[str],
) -> MigratedShards:
    """Yield the rollouts of `specs` that the cache of `corpus` holds in format 1.

    `specs` and `seeds` are indexed by format 2 key. `words` was part of a format 1 key.
    """
    candidates = {
        key: _build_combined_keys(corpus, spec, seeds[key], words) for key, spec in specs.items()
    }
    yield from _read_namespace(corpus, ROLLOUTS_NAMESPACE, candidates, specs)
    candidates = {
        key: [_build_sample_keys(corpus, spec, study_seed)]
        for key, spec in specs.items()
        if not (spec.forced or spec.edits or spec.stops_at_stored_token or spec.sample_set)
    }
    yield from _read_namespace(corpus, FORMAT_1_ROLLOUTS_NAMESPACE, candidates, specs)


def _build_combined_keys(
    corpus: Corpus, spec: RolloutSpec, seed: int, words: Sequence[str]
) -> list[list[str]]:
    """Return the candidate keys in `ROLLOUTS_NAMESPACE`, where one key holds all samples."""
    additions = [edit for edit in spec.edits if isinstance(edit, Edit) and not edit.replaces]
    if len(additions) < len(spec.edits):
        return []
    response_hash = corpus.content_hashes[spec.response_index]
    sampling = [float(spec.temperature), spec.sample_count, seed, hash_json(list(words))]
    edits = [[edit.anchor, edit.layer, edit.vector_hash] for edit in additions]
    forced_values = [spec.forced] if spec.forced else ["", ()]  # an empty prefix had two encodings
    candidates = []
    for forced in forced_values:
        request = [response_hash, spec.anchor, forced, spec.max_tokens, spec.stops_at_stored_token]
        candidates.append([hash_json([request, sampling, edits, None])])
    return candidates


def _build_sample_keys(corpus: Corpus, spec: RolloutSpec, study_seed: int) -> list[str]:
    """Return the keys in `FORMAT_1_ROLLOUTS_NAMESPACE`, where each sample has its own."""
    temperature, prompt_id = float(spec.temperature), corpus.prompts["id"][spec.response_index]
    response_hash = corpus.content_hashes[spec.response_index]
    keys = []
    for sample_index in range(spec.sample_count):
        seed = 0
        if temperature:
            seed = derive_seed(study_seed, prompt_id, spec.anchor, temperature, sample_index)
        keys.append(hash_json([response_hash, spec.anchor, spec.max_tokens, temperature, seed]))
    return keys


def _read_namespace(
    corpus: Corpus,
    namespace: str,
    candidates: Mapping[str, list[list[str]]],
    specs: Mapping[str, RolloutSpec],
) -> MigratedShards:
    """Yield each rollout's first complete candidate: a list of format 1 keys that make it up."""
    all_keys = {key for key_lists in candidates.values() for keys in key_lists for key in keys}
    shards_by_key = ResponseStore(corpus.cache, namespace).locate_keys(all_keys)
    if not shards_by_key:
        return
    shards_by_path = {shard.path: shard for shard in shards_by_key.values()}
    table = pd.concat(pd.read_parquet(path / TOKENS_FILE) for path in shards_by_path)
    table = table.drop_duplicates("key").set_index("key")
    rows = []
    for new_key, key_lists in candidates.items():
        for old_keys in key_lists:
            if set(old_keys) <= shards_by_key.keys():
                converted = _convert_rows(
                    table.loc[old_keys], namespace, specs[new_key].sample_count
                )
                rows.append((new_key, *converted))
                break
    old_manifest = next(iter(shards_by_path.values())).manifest
    manifest = {name: old_manifest[name] for name in ("model", "build", "batch_size", "seconds")}
    yield rows, manifest | {"exact": False}


def _convert_rows(
    rows: pd.DataFrame, namespace: str, sample_count: int
) -> tuple[list[int], list[int], list[bytes], int]:
    """Return one rollout's sample lengths, token ids, pieces and forced token count."""
    if namespace == FORMAT_1_ROLLOUTS_NAMESPACE:
        token_arrays, piece_arrays = rows["output"], rows["pieces"]
        lengths, forced_count = token_arrays.map(len).tolist(), 0
    else:
        token_arrays, piece_arrays = rows["token"], rows["piece"]
        sample_indices, is_forced = rows["sample"].iloc[0], rows["forced"].iloc[0]
        lengths = np.bincount(sample_indices, minlength=sample_count).tolist()
        forced_count = int(is_forced[sample_indices == 0].sum())
    token_ids = [token_id for array in token_arrays for token_id in array.tolist()]
    pieces = [piece for array in piece_arrays for piece in array.tolist()]
    return lengths, token_ids, pieces, forced_count
