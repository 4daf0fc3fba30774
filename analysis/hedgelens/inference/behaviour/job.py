"""Running every part of the job, with coverage."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd

from hedgelens.backend.build_info import check_is_built_from_source
from hedgelens.backend.devices import GPU_LAYERS_VARIABLE, has_accelerator
from hedgelens.backend.exactness import count_fallbacks, has_exact_kernels
from hedgelens.backend.native import load_native_library
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.source_coverage import measure_coverage
from hedgelens.errors import HedgelensError
from hedgelens.inference.behaviour.parts import JOB_PARTS, JobPart
from hedgelens.inference.behaviour.source_keys import find_source_keyed_units
from hedgelens.inference.behaviour.workspace import Workspace
from hedgelens.inference.code_keys import fingerprint_inference_source
from hedgelens.locations import PACKAGE_DIRECTORY
from hedgelens.threads import THREADS_VARIABLE

# With these, the job's few rows span several shards, batches and chunks.
_SMALL_SIZES = {
    "hedgelens.inference.corpus.Corpus.shard_size": 3,
    "hedgelens.inference.rollouts.Rollouts.shard_size": 12,
    "hedgelens.inference.activation_patching.PAIRS_PER_BATCH": 2,
    "hedgelens.inference.imported.CHUNK_ROW_COUNT": 7,
    "hedgelens.datasets.activations.arrays.CHUNK_ROW_COUNT": 7,
    "hedgelens.models.convert.VALUES_PER_CHUNK": 5000,
}


def run_job() -> dict[str, Any]:
    """Run the job in this process, and return the table for `behaviour.json`.

    Raises:
        HedgelensError: If the installed llama.cpp is not the exact build of `native/`.
    """
    source_fingerprint = fingerprint_inference_source()
    with open_workspace() as workspace, measure_coverage(PACKAGE_DIRECTORY) as coverage:
        output_digests = {name: run_part(part, workspace) for name, part in JOB_PARTS.items()}
    units_by_part = find_source_keyed_units(coverage)
    parts = {}
    for name, output_digest in output_digests.items():
        source_digest = hash_json(sorted(unit.fingerprint for unit in units_by_part[name]))
        parts[name] = {"output": output_digest, "source": source_digest}
    unit_names = {unit.name for units in units_by_part.values() for unit in units}
    return {"source": source_fingerprint, "parts": parts, "keyed_by_source": sorted(unit_names)}


@contextmanager
def open_workspace() -> Iterator[Workspace]:
    """Yield a temporary workspace, in which runs are exact and shards are small."""
    if not has_exact_kernels() or has_accelerator():
        raise HedgelensError("It needs the exact kernels of `make install` or `hedgelens build`.")
    check_is_built_from_source()
    load_native_library()  # from the user's cache, so that it is not compiled again
    with ExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        variables = {
            "HEDGELENS_HOME": str(directory / "home"),
            GPU_LAYERS_VARIABLE: "0",
            THREADS_VARIABLE: "1",
        }
        stack.enter_context(mock.patch.dict(os.environ, variables))
        for target, size in _SMALL_SIZES.items():
            stack.enter_context(mock.patch(target, size))
        yield Workspace(directory)


def run_part(part: JobPart, workspace: Workspace) -> str:
    """Run `part`, and return the digest of its output."""
    previous_fallback_count = count_fallbacks()
    digest = hash_values(part.run(workspace))
    if part.is_exact and count_fallbacks() != previous_fallback_count:
        raise HedgelensError("This machine ran inexact kernels, so its digests would be its own.")
    return digest


def hash_values(values: Iterable[Any]) -> str:
    """Hash arrays, tables, and nested lists and dicts of plain values, bit for bit."""
    digest = hashlib.sha256()
    for value in values:
        digest.update(repr(_convert_to_plain(value)).encode())
    return digest.hexdigest()[:20]


def _convert_to_plain(value: Any) -> Any:
    """Convert `value` to built-in types, whose `repr` does not depend on a library's version."""
    if isinstance(value, pd.DataFrame):
        return [value.index.tolist(), _convert_to_plain(value.to_dict("list"))]
    if isinstance(value, np.ndarray) and value.dtype != object:
        return [value.dtype.str, value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
    if isinstance(value, dict):
        return {name: _convert_to_plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple | np.ndarray):
        return [_convert_to_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value
