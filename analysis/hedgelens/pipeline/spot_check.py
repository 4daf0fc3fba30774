"""Generating a random sample of a study's exact responses and rollouts again, to compare bytes."""

import json
import random
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hedgelens.cache.entries import Cache
from hedgelens.errors import HedgelensError
from hedgelens.inference.corpus import ACTIVATION_HASHES_COLUMN, Corpus
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.verification import list_generation_records

_MAX_CORPORA = 3
_RESPONSES_PER_CORPUS = 16
_SPECS_PER_ROLLOUT_RECORD = 4


class SpotCheckResult(NamedTuple):
    """How many items of the record `name` were generated again, and the keys that differ."""

    name: str
    sample_size: int
    differing_keys: list[str]


def run_spot_check(pipeline: Pipeline) -> Iterator[SpotCheckResult]:
    """Yield a result for the first corpus, a few other corpora, and every set of rollouts."""
    exact_indices = {
        record: indices
        for record in list_generation_records(pipeline)
        if (indices := record.find_exact_indices())
    }
    if not exact_indices:
        raise HedgelensError(
            f"No stored response or rollout of {pipeline.context.name} is from an exact run, so "
            "none can be expected to give the same bytes. `--recompute everything` says how far "
            "they move."
        )
    corpora = [record for record in exact_indices if isinstance(record, Corpus)]
    skipped_corpora = random.sample(corpora[1:], max(len(corpora) - _MAX_CORPORA, 0))
    for record, indices in exact_indices.items():
        if record in skipped_corpora:
            continue
        max_count = _RESPONSES_PER_CORPUS if record in corpora else _SPECS_PER_ROLLOUT_RECORD
        sampled_indices = sorted(random.sample(indices, min(max_count, len(indices))))
        yield _regenerate_and_compare(record, sampled_indices)


def _regenerate_and_compare(record: GenerationRecord, indices: list[int]) -> SpotCheckResult:
    if isinstance(record, Corpus):
        # The layers whose hashes are stored. The corpus's own targets may wait for a stale result.
        layers = sorted(set().union(*record.get_activation_hashes(indices)))
        record = record.with_capture_targets(lambda: layers)
    with tempfile.TemporaryDirectory() as directory:
        scratch_cache = Cache(Path(directory))
        with scratch_cache.acquire_compute_lock(record.name):
            [shard] = record.run_model([indices], scratch_cache)
    if not shard.manifest["exact"]:
        raise HedgelensError(
            "This installation's runs are not exact, so its bytes would differ. That needs the "
            "patched llama.cpp from `hedgelens build`, on an x86-64 processor with AVX2 and no GPU."
        )
    stored_rows = record.read_stored_rows(indices).to_dict("records")
    differing_keys = [
        new_row["key"]
        for stored_row, new_row in zip(stored_rows, shard.table.to_dict("records"), strict=True)
        if not all(_is_same_cell(column, stored_row[column], new_row[column]) for column in new_row)
    ]
    return SpotCheckResult(record.name, len(indices), differing_keys)


def _is_same_cell(column: str, stored_value: Any, new_value: Any) -> bool:
    if column == ACTIVATION_HASHES_COLUMN:  # a shard may lack some of those layers
        stored_hashes, new_hashes = json.loads(stored_value), json.loads(new_value)
        common_layers = stored_hashes.keys() & new_hashes.keys()
        return all(stored_hashes[layer] == new_hashes[layer] for layer in common_layers)
    stored_list, new_list = (
        np.asarray(cell, object).tolist() for cell in (stored_value, new_value)
    )
    return repr(stored_list) == repr(new_list)
