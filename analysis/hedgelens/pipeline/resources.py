"""The downloads, disk and memory that a study's model runs need, known before any is fetched."""

import os
import shutil
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from hedgelens.cache.mapped_arrays import MIN_MAPPED_BYTES
from hedgelens.errors import HedgelensError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.resident_models import release_models
from hedgelens.memory import get_available_memory_bytes
from hedgelens.models.weights import Footprint
from hedgelens.pipeline.context import StudyContext
from hedgelens.progress import log_message
lazy from hedgelens.backend.devices import Placement, plan_placement
lazy from hedgelens.backend.limits import get_max_cell_count

SKIP_CHECK_VARIABLE = "HEDGELENS_SKIP_CHECK"
CHARACTERS_PER_TOKEN = 4
_BASE_MEMORY_BYTES = 1e9  # Python, its libraries and llama.cpp's buffers
_SCORE_ARRAYS_PER_CORPUS = 40  # each of shape (row_count, offset_count)
_EXTRA_CAPTURES_PER_CORPUS = 4  # sublayers and other models, in a study with several corpora
_COPIES_PER_FIT = 3

type _ModelNeeds = tuple[Footprint, Placement]  # an alias, so that llama.cpp is not imported


@dataclass(frozen=True)
class ResourceNeeds:
    """All sizes are in bytes. One model is loaded at a time, and is freed if a fit needs that.

    Attributes:
        models: Each model's files and devices, by name.
        array_bytes: The activations and scores that will be cached.
        disk_bytes: The downloads, conversions and arrays, by path.
        memory_bytes: The peak of main memory.
        gpu_memory_bytes: The peak of GPU memory.
    """

    models: dict[str, _ModelNeeds]
    array_bytes: float
    disk_bytes: dict[Path, float]
    memory_bytes: float
    gpu_memory_bytes: float

    @property
    def download_bytes(self) -> int:
        """The size of all files that must be downloaded."""
        return sum(sum(footprint.downloads.values()) for footprint, _ in self.models.values())

    def describe_shortages(self) -> Iterator[str]:
        """Yield a clause for each disk, and for the memory, that is too small."""
        directories_by_device: dict[int, Path] = {}
        bytes_by_device: dict[int, float] = {}
        for path, size in self.disk_bytes.items():
            directory = next(parent for parent in (path, *path.parents) if parent.exists())
            device = directory.stat().st_dev
            directories_by_device.setdefault(device, directory)
            bytes_by_device[device] = bytes_by_device.get(device, 0) + size
        for device, directory in directories_by_device.items():
            free_bytes = shutil.disk_usage(directory).free
            if bytes_by_device[device] > free_bytes:
                yield f"{format_gigabytes(free_bytes)} of disk is free for {directory}"
        free_bytes = get_available_memory_bytes()
        if self.memory_bytes > free_bytes:
            yield f"{format_gigabytes(free_bytes)} of memory is free"


def estimate_resources(context: StudyContext, corpora: Sequence[Corpus]) -> ResourceNeeds:
    """Return the needs of the study's model, and of each other one that lacks responses."""
    models, disk_bytes = {}, Counter[Path]()
    array_bytes = memory_bytes = gpu_memory_bytes = 0.0
    for corpus in corpora:
        if corpus.model_handle is not context.datasets.model and not count_missing_responses(
            corpus
        ):
            continue
        footprint = corpus.model_handle.footprint
        shape, placement = footprint.shape, plan_placement(footprint.shape)
        models[corpus.model_handle.name] = footprint, placement
        disk_bytes |= Counter({**footprint.downloads, **footprint.conversions})

        kv_cell_count = min(2 * estimate_response_tokens(corpus), get_max_cell_count(placement))
        kv_bytes = min(kv_cell_count * shape.kv_bytes_per_token, placement.max_kv_bytes)
        loaded_bytes = shape.weight_bytes + kv_bytes
        fit_memory_bytes, corpus_array_bytes = _estimate_fit_bytes(context, corpus, len(corpora))
        model_memory_bytes = loaded_bytes * placement.main_memory_fraction
        memory_bytes = max(memory_bytes, model_memory_bytes, fit_memory_bytes)
        gpu_memory_bytes = max(gpu_memory_bytes, loaded_bytes * placement.gpu_fraction)
        if lacks_activations(corpus):
            array_bytes += corpus_array_bytes
    all_disk_bytes = {**disk_bytes, context.graph.cache.root: array_bytes}
    memory_bytes += _BASE_MEMORY_BYTES
    return ResourceNeeds(models, array_bytes, all_disk_bytes, memory_bytes, gpu_memory_bytes)


def require_resources(context: StudyContext, corpora: Sequence[Corpus]) -> None:
    """Log what the study needs, and raise HedgelensError if this machine has too little."""
    release_models()  # or the memory of an earlier call's model would be counted twice
    needs = estimate_resources(context, corpora)
    download = ""
    if needs.download_bytes:
        download = f"a download of {format_gigabytes(needs.download_bytes)}, "
    log_message(
        f"This run needs {download}about {format_gigabytes(sum(needs.disk_bytes.values()))} more "
        f"disk and {format_gigabytes(needs.memory_bytes)} of memory."
    )
    shortages = list(needs.describe_shortages())
    if shortages and not os.environ.get(SKIP_CHECK_VARIABLE):
        raise HedgelensError(
            f"Stopped: only {' and '.join(shortages)}. Set {SKIP_CHECK_VARIABLE}=1 to try anyway."
        )


def format_gigabytes(byte_count: float) -> str:
    """Return `byte_count` as text, such as "1.8 GB"."""
    return f"{byte_count / 1e9:.1f} GB"


def estimate_response_tokens(corpus: Corpus) -> int:
    """Return the tokens of all responses of `corpus`, if each generated one runs to its limit."""
    if corpus.given_responses is not None:
        return sum(map(len, corpus.given_responses)) // CHARACTERS_PER_TOKEN
    max_tokens = corpus.decoding.max_tokens
    if corpus.decoding.thinking:
        max_tokens += corpus.decoding.max_thought_tokens
    return len(corpus.prompts) * max_tokens


def count_missing_responses(corpus: Corpus) -> int:
    """Return the number of responses of `corpus` that the cache lacks."""
    return sum(map(len, corpus.list_missing_shards()))


def lacks_activations(corpus: Corpus) -> bool:
    """Return whether `corpus` lacks a response, or has no cached activations at all."""
    return count_missing_responses(corpus) > 0 or not corpus.get_activations().list_directories()


def _estimate_fit_bytes(
    context: StudyContext, corpus: Corpus, corpus_count: int
) -> tuple[float, float]:
    """Return the memory of the widest fit on `corpus`, and the disk space of its arrays."""
    row_count = estimate_response_tokens(corpus)
    layer_bytes = 4 * row_count * corpus.model_handle.footprint.shape.width
    if corpus is context.datasets.first_corpus:
        feature_bytes = 2 * layer_bytes  # two layers are probed together
        capture_count = len(context.datasets.layers.probed)
        if corpus_count > 1:
            capture_count += _EXTRA_CAPTURES_PER_CORPUS
    else:
        feature_bytes, capture_count = layer_bytes, 2  # it may be teacher-forced as well
    score_bytes = 4 * row_count * context.config.probes.offsets
    array_bytes = capture_count * layer_bytes + _SCORE_ARRAYS_PER_CORPUS * score_bytes
    if feature_bytes < MIN_MAPPED_BYTES:
        return _COPIES_PER_FIT * feature_bytes, array_bytes
    return feature_bytes, array_bytes + _COPIES_PER_FIT * feature_bytes
