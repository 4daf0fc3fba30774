"""A stage: a function whose result is cached under its name, settings, inputs and source."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
from pydantic_core import to_jsonable_python

from hedgelens.cache import codec, stage_code
from hedgelens.cache.codec_schema import build_schema, get_return_annotation, list_record_classes
from hedgelens.cache.entries import Cache, CacheEntry
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.mapped_arrays import wrap_mapped_array
from hedgelens.cache.source import SourceIndex
from hedgelens.progress import log_step

# Records are committed to git, arrays are ignored by git, and views are recomputed on every load.
StorageKind = Literal["records", "arrays", "views"]


@dataclass(frozen=True)
class Status:
    """Whether a result is fresh.

    Attributes:
        stale_reason: The reason that it is stale, or None if it is fresh.
        seconds: The last compute time of the result and of each array that it depends on, by name.
    """

    stale_reason: str | None
    seconds: dict[str, float]


class Input[T](ABC):
    """A cached value that a stage can read. It is loaded only if the stage has to run."""

    name: str
    is_setting = False  # if true, the value enters a key exactly as a plain setting does

    @abstractmethod
    def get_identity(self) -> dict[str, Any]:
        """Return what enters a downstream key: a record's content hash, or an array's recipe."""

    @abstractmethod
    def load(self) -> T:
        """Return the value, computing it first if it is missing."""

    def list_missing_shards(self) -> list[list[int]]:
        """Return the item indices of each missing shard, as `compute_shard` takes them."""
        return []

    def compute_shard(self, shard: list[int]) -> None:
        """Compute and store the items at the indices `shard`."""
        raise NotImplementedError

    def list_directories(self) -> list[Path]:
        """Return the directories that store the value, or would, without computing or verifying."""
        return []

    def get_signature(self) -> tuple[Any, ...]:
        """Return a description of the request, to compare two inputs without computing either."""
        return repr(type(self)), self.name

    def list_inputs(self) -> list[Input]:
        """Return the stored inputs that the value directly depends on."""
        return []

    def get_array_seconds(self) -> dict[str, float]:
        """Return the compute time of each array behind the value, by name.

        Downstream records store these times, because a clone of the project has no arrays.
        """
        return {
            name: seconds
            for upstream in self.list_inputs()
            for name, seconds in upstream.get_array_seconds().items()
        }

    def list_stored_inputs(self) -> list[Input]:
        """Return `[self]` if the value is stored, and otherwise the inputs it is computed from."""
        return [self]


class Record[T](Input[T]):
    """An input that is committed. Requesting its identity computes it, if the cache allows."""

    is_committed = True

    @abstractmethod
    def get_status(self) -> Status:
        """Return whether the record is fresh, and its last compute time. Its inputs must be."""

    def get_previous_seconds(self) -> dict[str, float]:
        """Return the compute times of the newest stored version, for when its key is unknown."""
        return {}

    @abstractmethod
    def list_entries(self) -> list[tuple[str, CacheEntry]]:
        """Return a `(namespace, entry)` pair for each cache entry that stores the record."""

    def get_array_seconds(self) -> dict[str, float]:
        return {}


class Stage[T](Record[T]):
    """A cached call of `function`. It receives only `arguments`, all of which are in the key.

    Args:
        cache: Where the result is stored.
        source: An index that covers the module of `function`.
        kind: How the result is stored.
        name: The result's name, unique within a study.
        function: A top-level function. Its return annotation determines the storage format.
        arguments: Keyword arguments. Each is a setting, an `Input`, or a dict of them.

    Raises:
        InputError: If the return annotation is missing, or is a type that cannot be stored.
    """

    def __init__(
        self,
        cache: Cache,
        source: SourceIndex,
        kind: StorageKind,
        name: str,
        function: Callable[..., T],
        arguments: dict[str, Any],
    ) -> None:
        self.name, self.arguments = name, arguments
        self._cache, self._source, self._kind, self._function = cache, source, kind, function
        self._namespace = f"{kind}/{name}"
        self.is_committed = kind == "records"
        self._result_type = get_return_annotation(function, name)
        self._schema = None if kind == "views" else build_schema(self._result_type, name)

    @cached_property
    def recipe(self) -> dict[str, Any]:
        """The JSON value whose hash is the stage's key."""
        code = self._hash_code()
        arguments = self._describe_arguments(lambda upstream: upstream.get_identity())
        return {"name": self.name, "code": code, **arguments}

    def list_differences(self, other: Stage) -> list[str]:
        """Return the dotted paths at which the request `other` differs from this one."""
        own_request, other_request = (
            {"kind": stage._kind, "function": stage._function}
            | stage._describe_arguments(lambda upstream: upstream.get_signature())
            for stage in (self, other)
        )
        return list(_list_changed_paths(own_request, other_request))

    def get_identity(self) -> dict[str, Any]:
        if self._kind == "records":
            return {"content": hash_json(self._entry.manifest["checksums"])}
        return self.recipe

    def load(self) -> T:
        if self._kind == "views":
            return self._function(**self._load_arguments())
        return self._memoized_result if self._kind == "records" else self._read_result()

    def list_missing_shards(self) -> list[list[int]]:
        return [] if self._find_entry() else [[]]

    def compute_shard(self, shard: list[int]) -> None:
        self.list_entries()

    def list_directories(self) -> list[Path]:
        return [self._cache.root / self._namespace / hash_json(self.recipe)]

    def list_inputs(self) -> list[Input]:
        direct_inputs = (leaf for leaf in _list_leaves(self.arguments) if isinstance(leaf, Input))
        stored_inputs = (
            stored for direct in direct_inputs for stored in direct.list_stored_inputs()
        )
        return list(dict.fromkeys(stored_inputs))

    def list_stored_inputs(self) -> list[Input]:
        return self.list_inputs() if self._kind == "views" else [self]

    def get_array_seconds(self) -> dict[str, float]:
        return self._get_seconds(self._entry) if self._kind == "arrays" else {}

    def list_entries(self) -> list[tuple[str, CacheEntry]]:
        return [(self._namespace, self._entry)]

    def get_status(self) -> Status:
        stored_entries = self._cache.list_entries(self._namespace)
        if entry := self._find_entry():
            return Status(None, self._get_seconds(entry))
        if not stored_entries:
            return Status("never computed", {})

        def list_changes(entry: CacheEntry) -> list[str]:
            return list(_list_changed_paths(entry.manifest["recipe"], self.recipe))

        closest_entry = min(stored_entries, key=lambda entry: len(list_changes(entry)))
        changes = list_changes(closest_entry)
        reason = f"{', '.join(changes)} changed" if changes else "its files are damaged"
        return Status(reason, self._get_seconds(closest_entry))

    def get_previous_seconds(self) -> dict[str, float]:
        stored_entries = self._cache.list_entries(self._namespace)
        return self._get_seconds(stored_entries[0]) if stored_entries else {}

    def _hash_code(self) -> str:
        """Hash the function, the codec, and the classes of the arguments and of the result."""
        argument_code = {
            name: self._describe_argument_code(argument)
            for name, argument in self.arguments.items()
        }
        function_code = stage_code.fingerprint_function(self._source, self._function)
        codec_code = stage_code.fingerprint_codec(self._source)
        return hash_json([function_code, codec_code, self._describe_result_type(), argument_code])

    def _describe_argument_code(self, argument: Any) -> Any:
        if isinstance(argument, Stage):
            return argument._describe_result_type()
        if isinstance(argument, Input):
            return self._describe_argument_code(argument.load()) if argument.is_setting else None
        if isinstance(argument, Mapping):
            key_code = self._describe_argument_code(set(argument))
            items = argument.items()
            return [key_code, {str(key): self._describe_argument_code(item) for key, item in items}]
        classes = stage_code.list_setting_classes(argument)
        return stage_code.fingerprint_classes(self._source, classes)

    def _describe_result_type(self) -> list[Any]:
        classes = list_record_classes(self._result_type)
        schema = self._schema.describe() if self._schema else None
        return [schema, stage_code.fingerprint_classes(self._source, classes)]

    def _get_seconds(self, entry: CacheEntry) -> dict[str, float]:
        return {**entry.manifest["array_seconds"], self.name: entry.manifest["seconds"]}

    @cached_property
    def _entry(self) -> CacheEntry:
        if entry := self._find_entry():
            return entry
        with self._cache.acquire_compute_lock(self.name):
            if not self._find_entry():
                self._compute_entry()
            entry = self._find_entry()
        assert entry
        return entry

    @cached_property
    def _memoized_result(self) -> T:
        return self._read_result()

    def _read_result(self) -> T:
        def map_array(path: Path) -> np.ndarray:
            array = np.load(path, mmap_mode="r", allow_pickle=False)
            return wrap_mapped_array(array, self._cache.root / "arrays")

        return codec.read_result(self._result_type, self._entry.path, map_array)

    def _describe_arguments(self, describe_input: Callable[[Input], Any]) -> dict[str, Any]:
        return to_jsonable_python(_map_inputs(self.arguments, describe_input))

    def _load_arguments(self) -> dict[str, Any]:
        return _map_inputs(self.arguments, lambda upstream: upstream.load())

    def _find_entry(self) -> CacheEntry | None:
        return self._cache.find_entry(self._namespace, hash_json(self.recipe))

    def _compute_entry(self) -> None:
        arguments = self._load_arguments()
        log_step(f"Computing {self.name}")
        with self._cache.publish_entry(self._namespace) as pending:
            self._write_result(arguments, pending.path)
            pending.key = hash_json(self.recipe)
            array_seconds = Input.get_array_seconds(self)
            pending.manifest = {"recipe": self.recipe, "array_seconds": array_seconds}

    def _call_function(self, arguments: dict[str, Any]) -> T:
        return self._function(**arguments)

    def _write_result(self, arguments: dict[str, Any], directory: Path) -> None:
        codec.write_result(
            self._result_type,
            self._call_function(arguments),
            directory,
            compact=self._kind == "records",
            # The package's own stages rely on each stored table's rows being numbered from 0.
            normalize_tables=self._function.__module__.startswith("hedgelens."),
            name=self.name,
        )


def _list_leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [leaf for item in value.values() for leaf in _list_leaves(item)]
    return [value]


def _map_inputs(value: Any, transform: Callable[[Input], Any]) -> Any:
    """Replace each `Input` in the nested dicts of `value` with `transform(input)`."""
    if isinstance(value, Mapping):
        return {key: _map_inputs(item, transform) for key, item in value.items()}
    return transform(value) if isinstance(value, Input) else value


def _list_changed_paths(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in {**old, **new}:
            child_path = path if key == "content" else f"{path}.{key}".lstrip(".")
            yield from _list_changed_paths(old.get(key), new.get(key), child_path)
    elif old != new:
        yield path
