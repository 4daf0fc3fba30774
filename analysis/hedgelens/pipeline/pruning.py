"""Finding the cache entries that no study refers to."""

import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from hedgelens.cache.entries import RESPONSES_NAMESPACE, TOKEN_NAMESPACES, Cache, CacheEntry
from hedgelens.cache.response_store import ResponseStore
from hedgelens.cache.stages import Input
from hedgelens.errors import HedgelensError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.inference.model_handle import AmbiguousModelError
from hedgelens.models.hub import ModelIdentity
from hedgelens.pipeline.pipeline import Pipeline, Registry, load_pipeline
from hedgelens.progress import log_message

type Reference = Path | str  # a whole entry, or the key of one response or rollout


@dataclass(frozen=True)
class UnreferencedEntry:
    """An entry, some responses or rollouts in one, or a pending entry that a killed run left.

    Attributes:
        path: Its directory.
        namespace: The entry's namespace, or "" for a pending entry.
        entry: The entry, or None for a pending entry.
        keys: The responses or rollouts to remove. If empty, the whole entry is removed.
    """

    path: Path
    namespace: str = ""
    entry: CacheEntry | None = None
    keys: set[str] = field(default_factory=set)

    @property
    def fraction(self) -> float:
        """The fraction of the entry's items that is unreferenced."""
        if self.entry and self.keys:
            return len(self.keys) / len(self.entry.manifest["items"])
        return 1

    def measure_megabytes(self) -> float:
        """Return the approximate disk space that removing it frees."""
        files = self.entry.list_files() if self.entry else self.path.rglob("*")
        return self.fraction * sum(file.stat().st_size for file in files if file.is_file()) / 1e6

    def remove(self, cache_root: Path) -> None:
        """Remove it from the cache at `cache_root`."""
        if not self.entry:
            shutil.rmtree(self.path)
        elif self.keys:
            ResponseStore(Cache(cache_root), self.namespace).remove_keys(self.entry, self.keys)
        else:
            Cache(cache_root).remove_entry(self.namespace, self.entry)


def find_unreferenced_entries(
    cache: Cache, study_paths: Iterable[Path], registry: Registry, *, include_tokens: bool
) -> list[UnreferencedEntry]:
    """Return what none of the studies at `study_paths` refers to in the read-only `cache`.

    A model may not generate the same tokens again, so responses and rollouts are listed only with
    `include_tokens`.
    """
    if cache.is_busy():
        raise HedgelensError("Another run is writing to this cache. Prune when it has finished.")
    # Listed first, so that an entry that appears meanwhile is never taken for unreferenced.
    entries = list(_list_all_entries(cache))
    references: set[Reference] = set()
    for path in study_paths:
        try:
            references.update(_list_references(load_pipeline(path, cache, registry)))
        except AmbiguousModelError as error:
            log_message(f"The study {path.stem} may mean any of its models, so all are kept.")
            references.update(_list_reusable_paths(cache, error.candidates, include_responses=True))

    unreferenced = []
    for namespace, entry in entries:
        if entry.path in references or entry.path.is_symlink():
            continue
        if namespace not in TOKEN_NAMESPACES:
            unreferenced.append(UnreferencedEntry(entry.path, namespace, entry))
        elif include_tokens and (keys := entry.manifest["items"].keys() - references):
            unreferenced.append(UnreferencedEntry(entry.path, namespace, entry, keys))
    return unreferenced + [UnreferencedEntry(path) for path in cache.list_pending_entries()]


def _list_references(pipeline: Pipeline) -> Iterator[Reference]:
    """A stale study may need any result again, and while it lacks responses, any response."""
    if not pipeline.has_begun():
        return
    context = pipeline.context
    begun_corpora = [corpus for corpus in pipeline.corpora if corpus.list_directories()]
    # This also raises if a stored response is damaged.
    lacks_responses = any(corpus.list_missing_shards() for corpus in begun_corpora)
    if not any(status.stale_reason for status in pipeline.get_statuses().values()):
        yield from _walk_references(pipeline.records.values(), set())
        return
    for corpus in begun_corpora:
        yield from corpus.keys
    first_corpus = context.datasets.first_corpus
    if isinstance(first_corpus, Corpus) and not first_corpus.list_directories():
        return
    log_message(
        f"The study {context.name} is stale, so everything that it might need again is kept. Run "
        "it, and prune again."
    )
    models = [corpus.model_handle.identity for corpus in begun_corpora]
    yield from _list_reusable_paths(context.graph.cache, models, include_responses=lacks_responses)


def _list_reusable_paths(
    cache: Cache, models: list[ModelIdentity], *, include_responses: bool
) -> Iterator[Path]:
    """Yield every stage result, and every entry that one of `models` produced."""
    for namespace, entry in _list_all_entries(cache):
        if namespace == RESPONSES_NAMESPACE and not include_responses:
            continue
        if "model" not in entry.manifest or entry.manifest["model"]["identity"] in models:
            yield entry.path


def _list_all_entries(cache: Cache) -> Iterator[tuple[str, CacheEntry]]:
    for namespace in cache.list_namespaces():
        for entry in cache.list_entries(namespace):
            yield namespace, entry


def _walk_references(nodes: Iterable[Input], visited: set[Input]) -> Iterator[Reference]:
    for node in nodes:
        if node in visited:
            continue
        visited.add(node)
        if isinstance(node, GenerationRecord):
            yield from node.keys
        else:
            yield from node.list_directories()
        yield from _walk_references(node.list_inputs(), visited)
