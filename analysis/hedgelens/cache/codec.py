"""Stores a result as files: Parquet for tables, Parquet or `.npy` for arrays, JSON for the rest.

The result's type annotation determines the layout. In `values.json`, a container is an object keyed
by field name, index or dict key. A table or array is null if its file is named by its path in the
result and it needs no metadata.
"""

import dataclasses
import json
import math
import re
import types
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.cache.codec_schema import NUMPY_SCALARS, Schema, build_schema
from hedgelens.cache.codec_tables import is_same_value, read_table, write_exact_table, write_table
from hedgelens.errors import InputError

_VALUES_FILE = "values.json"
_PORTABLE_FILE_STEM = re.compile(r"[\w.+\- ]{1,120}", re.ASCII)
_VALUE_COLUMN = "value"


def get_named_children(value: Any) -> Mapping[Any, Any] | None:
    """Return the children of a dataclass, mapping, tuple or list by name, and None for a leaf."""
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, tuple | list):
        return dict(zip(getattr(value, "_fields", range(len(value))), value, strict=True))
    return value if isinstance(value, Mapping) else None


def write_result(
    annotation: Any,
    result: Any,
    directory: Path,
    *,
    compact: bool,
    normalize_tables: bool = False,
    name: str = "result",
) -> None:
    """Write `result` to `directory`, such that `read_result` returns an equal value.

    Args:
        annotation: The type of `result`.
        result: The value to store.
        directory: An empty directory.
        compact: Compress numeric arrays. Otherwise they can be memory-mapped.
        normalize_tables: Drop the index of each DataFrame, and let Parquet convert its cells, for
            example from lists to arrays.
        name: What error messages call the result.

    Raises:
        InputError: If the type is unsupported, or `result` does not match it.
    """
    schema = build_schema(annotation, name)
    encoded = _Encoder(directory, compact, normalize_tables).encode(schema, result, "", name)
    if encoded is not None:
        (directory / _VALUES_FILE).write_text(json.dumps(encoded) + "\n", encoding="utf-8")


def read_result(annotation: Any, directory: Path, load_array: Callable[[Path], np.ndarray]) -> Any:
    """Read the result of type `annotation` from `directory`. `load_array` reads a `.npy` file."""

    def decode(schema: Schema, encoded: Any, stem: str) -> Any:
        match schema.kind:
            case "scalar":
                return _decode_scalar(schema, encoded)
            case "optional":
                return None if encoded is None else decode(schema.children[""], encoded, stem)
            case "table":
                return _read_table(schema, encoded or {}, directory, stem)
            case "array":
                return _read_array(encoded, directory, stem, load_array)
        children = {
            key: decode(_get_child_schema(schema, key), child, _join_stem(stem, key))
            for key, child in encoded.items()
        }
        value_class = schema.classes[0]
        if schema.kind == "dict":
            return {_decode_key(value_class, key): child for key, child in children.items()}
        if value_class in (list, tuple):
            return value_class(children.values())
        return value_class(**children)

    path = directory / _VALUES_FILE
    encoded = json.loads(path.read_bytes()) if path.exists() else None
    return decode(build_schema(annotation), encoded, "")


@dataclasses.dataclass
class _Encoder:
    """In its methods, `stem` is a value's default file name and `path` names it in errors."""

    directory: Path
    compact: bool
    normalize_tables: bool
    used_stems: set[str] = dataclasses.field(default_factory=set)

    def encode(self, schema: Schema, value: Any, stem: str, path: str) -> Any:
        """Write the tables and arrays in `value`, and return its JSON value."""
        match schema.kind:
            case "scalar":
                return _encode_scalar(schema.classes, value, path)
            case "optional":
                if value is None:
                    return None
                encoded = self.encode(schema.children[""], value, stem, path)
                return {} if encoded is None else encoded
            case "table":
                return self._write_table(schema, value, stem, path)
            case "array":
                return self._write_array(value, stem, path)
        encoded = {}
        for key, child in _get_children(schema, value, path).items():
            child_schema, child_stem = _get_child_schema(schema, key), _join_stem(stem, key)
            encoded[key] = self.encode(child_schema, child, child_stem, f"{path}.{key}")
        return encoded

    def _write_table(self, schema: Schema, table: Any, stem: str, path: str) -> Any:
        if type(table) is not schema.classes[0]:
            raise _build_type_error(path, table, schema.classes)
        file_stem, metadata = self._reserve_file_stem(stem or "table")
        file = self.directory / f"{file_stem}.parquet"
        if isinstance(table, pd.Series):
            name_types = (str, int, float, bool, types.NoneType)
            metadata["name"] = _encode_scalar(name_types, table.name, f"{path}.name")
            table = table.to_frame(_VALUE_COLUMN)
        elif self.normalize_tables:
            write_table(table, file)
            return metadata or None
        try:
            if object_columns := write_exact_table(table, file):
                metadata["object_columns"] = object_columns
        except ValueError as error:
            raise InputError(f"Cannot cache {path} as Parquet: {error}.") from None
        return metadata or None

    def _write_array(self, array: Any, stem: str, path: str) -> Any:
        if not isinstance(array, np.ndarray) or isinstance(array, np.ma.MaskedArray | np.matrix):
            raise _build_type_error(path, array, (np.ndarray,))
        if array.dtype.hasobject:
            raise InputError(
                f"Cannot cache {path}: it has dtype {array.dtype}; expected a numeric, boolean, "
                "datetime or fixed-width string dtype."
            )
        file_stem, metadata = self._reserve_file_stem(stem or "array")
        is_numeric = array.dtype.type in NUMPY_SCALARS and array.dtype.kind in "biuf"
        if not (self.compact and is_numeric and array.dtype.isnative):
            np.save(self.directory / f"{file_stem}.npy", array, allow_pickle=False)
            return metadata or None
        table = pd.DataFrame({_VALUE_COLUMN: array.ravel()})
        write_table(table, self.directory / f"{file_stem}.parquet")
        return {**metadata, "shape": array.shape} if metadata else array.shape

    def _reserve_file_stem(self, stem: str) -> tuple[str, dict[str, Any]]:
        """Return a portable, unused file stem, and the metadata that records a substitute."""
        metadata = {}
        number = len(self.used_stems)
        while stem.lower() in self.used_stems or not _PORTABLE_FILE_STEM.fullmatch(stem):
            stem = metadata["file"] = f"part-{number}"
            number += 1
        self.used_stems.add(stem.lower())
        return stem, metadata


def _get_children(schema: Schema, value: Any, path: str) -> dict[str, Any]:
    """Check that the container `value` matches `schema`, and return its children by JSON key."""
    if schema.kind == "dict":
        if not isinstance(value, dict):
            raise _build_type_error(path, value, (dict,))
        children = {_encode_key(schema, key, path): child for key, child in value.items()}
        if len(children) != len(value):
            raise InputError(f"Cannot cache {path}: its keys {list(value)} are not distinct.")
        return children
    if type(value) is not schema.classes[0]:
        raise _build_type_error(path, value, schema.classes)
    children = {str(key): child for key, child in (get_named_children(value) or {}).items()}
    if schema.kind == "record" and len(children) != len(schema.children):
        raise InputError(
            f"Cannot cache {path}: it has length {len(children)}; expected {len(schema.children)}."
        )
    if hasattr(schema.classes[0], "__post_init__"):
        reconstructed = get_named_children(schema.classes[0](**children))
        if not is_same_value(children, reconstructed):
            raise InputError(
                f"Cannot cache {path}: __post_init__ would change its fields when it is read back."
            )
    return children


def _get_child_schema(schema: Schema, key: str) -> Schema:
    return schema.children[key if schema.kind == "record" else ""]


def _encode_scalar(classes: tuple[type, ...], value: Any, path: str) -> Any:
    """NaN is null, unless `classes` allows None. As in type checkers, an int is a valid float."""
    scalar = value
    if isinstance(value, np.ndarray) and value.ndim == 0:
        scalar = value[()]
    is_valid = type(scalar) in classes
    if isinstance(scalar, np.generic) and scalar.dtype.kind in "biufU":
        scalar = scalar.item()
    promotions: dict[type, set[type]] = {bool: {int, float}, int: {float}}
    valid_classes = {type(scalar), *promotions.get(type(scalar), ())}
    if not is_valid and valid_classes.isdisjoint(classes):
        raise _build_type_error(path, value, classes)
    if isinstance(scalar, float) and math.isnan(scalar) and types.NoneType not in classes:
        return None
    return scalar


def _decode_scalar(schema: Schema, encoded: Any) -> Any:
    if encoded is None:
        if types.NoneType in schema.classes:
            return None
        encoded = math.nan
    for scalar_class in schema.classes:
        if scalar_class in NUMPY_SCALARS:
            return scalar_class(encoded)
    return encoded


def _encode_key(schema: Schema, key: Any, path: str) -> str:
    scalar = _encode_scalar(schema.classes, key, f"the key {key!r} of {path}")
    if scalar is None:
        return "nan"
    if isinstance(scalar, bool) and schema.classes != (bool,):
        scalar = int(scalar)
    return str(scalar)


def _decode_key(key_type: type, key: str) -> Any:
    return key == "True" if key_type is bool else key_type(key)


def _read_table(schema: Schema, metadata: dict[str, Any], directory: Path, stem: str) -> Any:
    file = directory / f"{metadata.get('file', stem or 'table')}.parquet"
    table = read_table(file, metadata.get("object_columns", ()))
    if schema.classes == (pd.Series,):
        return table[_VALUE_COLUMN].rename(metadata["name"])
    return table


def _read_array(
    encoded: Any, directory: Path, stem: str, load_array: Callable[[Path], np.ndarray]
) -> np.ndarray:
    metadata = {"shape": encoded} if isinstance(encoded, list) else encoded or {}
    file_stem = metadata.get("file", stem or "array")
    if "shape" not in metadata:
        return load_array(directory / f"{file_stem}.npy")
    values = read_table(directory / f"{file_stem}.parquet")[_VALUE_COLUMN]
    return values.to_numpy().reshape(metadata["shape"])


def _join_stem(stem: str, key: str) -> str:
    return f"{stem}.{key}".lstrip(".")


def _build_type_error(path: str, value: Any, classes: tuple[type, ...]) -> InputError:
    return InputError(
        f"Cannot cache {path}: it has type {type(value)!r}; its annotation expects "
        f"{' or '.join(map(repr, classes))}."
    )
