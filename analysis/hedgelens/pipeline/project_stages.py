"""A stage whose function a project defines, and which records the rollouts that it requests."""

import inspect
import json
import traceback
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.backend.requests import Ablation, AnyEdit, Edit, Steering
from hedgelens.cache.entries import ROLLOUTS_NAMESPACE, CacheEntry
from hedgelens.cache.response_store import ResponseStore
from hedgelens.cache.stages import Stage
from hedgelens.errors import HedgelensError
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.pipeline.graph import StageGraph

_REQUESTS_FILE = "requested rollouts.parquet"
_SCALAR_FIELDS = (
    "response_index",
    "anchor",
    "max_tokens",
    "temperature",
    "sample_count",
    "sample_set",
    "excludes_stored_token",
)


class ProjectStage[T](Stage[T]):
    """The record of a function in a project's `analysis/`, under that function's name.

    Its entry also lists the rollouts that were passed to `add_requested_rollouts` while the
    function ran. It is stale if the cache now holds other tokens for one of them.
    """

    def __init__(
        self, graph: StageGraph, function: Callable[..., T], arguments: dict[str, Any]
    ) -> None:
        name = function.__name__
        super().__init__(graph.cache, graph.source_index, "records", name, function, arguments)
        self._requests: dict[str, dict[str, Any]] = {}

    def add_requested_rollouts(self, rollouts: Rollouts) -> None:
        """Note that the running function has used `rollouts`."""
        items = zip(rollouts.keys, rollouts.content_hashes, rollouts.specs, strict=True)
        for key, content_hash, spec in items:
            self._requests[key] = {"key": key, "content_hash": content_hash, **_encode_spec(spec)}

    def load_rollout_specs(self) -> list[RolloutSpec]:
        """Return the rollouts that the function requested, computing it first if it is stale."""
        return [_decode_spec(request) for request in _read_requests(self._entry)]

    def _find_entry(self) -> CacheEntry | None:
        entry = super()._find_entry()
        if entry is None:
            return None
        content_hashes = {row["key"]: row["content_hash"] for row in _read_requests(entry)}
        shards = ResponseStore(self._cache, ROLLOUTS_NAMESPACE).locate_keys(content_hashes)
        for key, shard in shards.items():
            if shard.manifest["items"][key] != content_hashes[key]:
                return None
        return entry

    def _call_function(self, arguments: dict[str, Any]) -> T:
        try:
            return super()._call_function(arguments)
        except Exception as error:
            raise describe_project_error(error, Path(inspect.getfile(self._function))) from error

    def _write_result(self, arguments: dict[str, Any], directory: Path) -> None:
        self._requests.clear()
        super()._write_result(arguments, directory)
        if self._requests:
            table = pd.DataFrame(self._requests.values())
            table.to_parquet(directory / _REQUESTS_FILE, index=False, compression="zstd")


def describe_project_error(error: Exception, source_path: Path) -> HedgelensError:
    """Return `error` as one line that names where the code beside `source_path` raised it."""
    location = str(source_path)
    for frame in traceback.extract_tb(error.__traceback__):
        if Path(frame.filename).is_relative_to(source_path.parent):
            location = f"{frame.filename}, line {frame.lineno}"
    if isinstance(error, HedgelensError):
        return HedgelensError(f"{location}: {error}")
    return HedgelensError(f"{location}: {type(error).__name__}: {error}")


def _read_requests(entry: CacheEntry) -> Iterable[dict[str, Any]]:
    if _REQUESTS_FILE not in entry.manifest["checksums"]:
        return []
    return pd.read_parquet(entry.path / _REQUESTS_FILE).to_dict("records")


def _encode_spec(spec: RolloutSpec) -> dict[str, Any]:
    is_text = isinstance(spec.forced, str)
    return {name: getattr(spec, name) for name in _SCALAR_FIELDS} | {
        "forced_text": spec.forced if is_text else "",
        "forced_ids": [] if is_text else list(spec.forced),
        "edits": json.dumps(list(map(_encode_edit, spec.edits))),
        "edit_vectors": [edit.vector.astype("<f4").tobytes() for edit in spec.edits],
    }


def _encode_edit(edit: AnyEdit) -> dict[str, Any]:
    """Return the type of `edit`, and its fields other than the vector."""
    if isinstance(edit, Edit):
        return {
            "type": "edit",
            "layer": edit.layer,
            "anchor": edit.anchor,
            "replaces": edit.replaces,
        }
    edit_type = "steering" if isinstance(edit, Steering) else "ablation"
    return {"type": edit_type, "layer": edit.layer, "anchors": edit.anchors}


def _decode_edit(fields: dict[str, Any], vector_bytes: bytes) -> AnyEdit:
    vector = np.frombuffer(vector_bytes, "<f4")
    if fields["type"] == "edit":
        return Edit(fields["anchor"], fields["layer"], vector, fields["replaces"])
    edit_class = Steering if fields["type"] == "steering" else Ablation
    return edit_class(fields["layer"], vector, fields["anchors"])


def _decode_spec(request: dict[str, Any]) -> RolloutSpec:
    edit_fields = json.loads(request["edits"])
    edits = tuple(map(_decode_edit, edit_fields, request["edit_vectors"], strict=True))
    forced = request["forced_text"] or tuple(map(int, request["forced_ids"]))
    scalars = {name: request[name] for name in _SCALAR_FIELDS}
    return RolloutSpec(**scalars, forced=forced, edits=edits)
