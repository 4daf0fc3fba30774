"""Verifying a cache: its files by their checksums, and its results by computing them again."""

import shutil
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager

from hedgelens.cache.entries import Cache
from hedgelens.cache.model_identities import (
    read_conversions,
    read_model_identities,
    write_conversion,
    write_model_identity,
)
from hedgelens.cache.response_store import ResponseStore
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.running import run_study
from hedgelens.pipeline.staleness import StalenessChecker


def find_damaged_entries(cache: Cache) -> Iterator[str]:
    """Yield the path, relative to `cache`, of each entry that fails its checksums."""
    for namespace in cache.list_namespaces():
        altered = [entry.path for entry in cache.list_entries(namespace) if not entry.is_intact()]
        for directory in (*altered, *cache.list_unreadable_entries(namespace)):
            yield f"{namespace}/{directory.name}"


@contextmanager
def recompute_study(committed: Pipeline, *, replay: bool) -> Iterator[Pipeline]:
    """Compute the study of `committed` in a scratch cache, and provide its pipeline.

    With `replay` the scratch cache starts with the stored responses and rollouts. It is deleted
    only after the block has finished, so an interrupted check resumes.
    """
    context, cache = committed.context, committed.context.graph.cache
    name = f"{context.name}-{'replay' if replay else 'everything'}"
    scratch_cache = Cache(cache.root / "arrays" / ".verify" / name)
    with Cache(cache.root).acquire_compute_lock(f"the check {name}"):
        if replay:
            copy_records(committed, scratch_cache, tokens_only=True)
        for study_key, identity in read_model_identities(cache).items():
            write_model_identity(scratch_cache, study_key, identity)
        recomputed = committed.load_other_study(context.path, scratch_cache)
        run_study(recomputed)
        yield recomputed
        shutil.rmtree(scratch_cache.root)


def copy_records(source: Pipeline, target: Cache, *, tokens_only: bool = False) -> None:
    """Copy the records of `source` into `target`, replacing what it holds under their keys."""
    for identity_hash, conversion in read_conversions(source.context.graph.cache).items():
        write_conversion(target, identity_hash, conversion)
    for record in source.records.values():
        for namespace, entry in record.list_entries():
            if isinstance(record, GenerationRecord):
                keys = entry.manifest["items"].keys() & record.keys
                ResponseStore(target, namespace).import_keys(entry, keys)
            elif not tokens_only:
                target.import_entry(namespace, entry)


def find_replaced_keys(source: Pipeline, target: Cache) -> set[str]:
    """Return the keys of the responses and rollouts that `copy_records` would change."""
    keys: set[str] = set()
    for record in list_generation_records(source):
        for namespace, entry in record.list_entries():
            keys |= ResponseStore(target, namespace).find_conflicting_keys(entry)
    return keys


def find_studies_using_keys(keys: Set[str], pipelines: Iterable[Pipeline]) -> list[str]:
    """Return the names of the studies that use a stored response or rollout among `keys`."""
    return [
        pipeline.context.name
        for pipeline in pipelines
        if not keys.isdisjoint(list_stored_keys(pipeline))
    ]


def list_stored_keys(pipeline: Pipeline) -> set[str]:
    """Return the keys of the stored responses and rollouts that `pipeline` is known to use."""
    keys: set[str] = set()
    for record in list_generation_records(pipeline):
        keys |= ResponseStore(record.cache, record.namespace).locate_keys(record.keys).keys()
    return keys


def list_generation_records(pipeline: Pipeline) -> list[GenerationRecord]:
    """Return the corpora and rollouts of `pipeline` whose keys are known without computing."""
    if not pipeline.has_begun():
        return []
    checker = StalenessChecker()
    return [
        record
        for record in pipeline.records.values()
        if isinstance(record, GenerationRecord) and not checker.find_blocker(record)
    ]
