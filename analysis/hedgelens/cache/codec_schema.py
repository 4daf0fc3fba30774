"""Translates a type annotation into the schema by which the codec stores a result."""

import dataclasses
import functools
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd

from hedgelens.errors import InputError

_KEY_TYPES = (str, int, float, bool)
_PYTHON_SCALARS = (*_KEY_TYPES, types.NoneType)
NUMPY_SCALARS = (
    *(np.bool_, np.float16, np.float32, np.float64, np.str_),
    *(np.int8, np.int16, np.int32, np.int64, np.uint8, np.uint16, np.uint32, np.uint64),
)
_SUPPORTED_TYPES = (
    "None, bool, int, float, str, a NumPy scalar type such as np.float32, np.ndarray, "
    "pd.DataFrame, pd.Series, a dataclass, a NamedTuple, list[T], tuple[T, ...], tuple[A, B], "
    "dict[K, T] with str, int, float or bool keys, or T | None"
)
_get_type_hints = functools.cache(typing.get_type_hints)


class Schema(NamedTuple):
    """How a value is stored.

    Attributes:
        kind: A "sequence" has any length. A "record" has fixed fields: it is a dataclass, a
            NamedTuple or a tuple of fixed length.
        classes: The Python class, the alternatives of a scalar, or the key type of a dict.
        children: The schema of each field of a record. The items of a sequence or dict, and the
            value of an optional, are under the key "".
    """

    kind: Literal["scalar", "array", "table", "optional", "sequence", "dict", "record"]
    classes: tuple[type, ...]
    children: dict[str, Schema]

    def describe(self) -> list[Any]:
        """Return a JSON value for use in a cache key. It omits the names of records' classes."""
        is_named_record = self.kind == "record" and self.classes != (tuple,)
        class_names = [] if is_named_record else sorted(map(repr, self.classes))
        children = [[name, child.describe()] for name, child in self.children.items()]
        return [self.kind, class_names, children]


def get_return_annotation(function: Callable[..., Any], name: str) -> Any:
    """Return the evaluated return annotation of `function`. `name` is for error messages."""
    hints = _evaluate_annotations(function, name)
    if "return" not in hints:
        raise InputError(
            f"Cannot cache {name}: its function has no return annotation; "
            f"expected {_SUPPORTED_TYPES}."
        )
    return hints["return"]


def build_schema(annotation: Any, path: str = "result", parents: tuple[type, ...] = ()) -> Schema:
    """Return the schema for `annotation`, or raise `InputError` if it cannot be stored.

    Args:
        annotation: An evaluated type annotation.
        path: Where the annotation occurs, for error messages.
        parents: The classes that enclose it, to detect recursion.
    """
    alternatives = list(dict.fromkeys(_list_alternatives(annotation)))
    non_null = [member for member in alternatives if member is not types.NoneType]
    is_numpy_scalar = len(non_null) == 1 and non_null[0] in NUMPY_SCALARS
    if is_numpy_scalar or all(member in _PYTHON_SCALARS for member in alternatives):
        return Schema("scalar", tuple(alternatives), {})
    if len(non_null) == 1 and (schema := _build_compound_schema(non_null[0], path, parents)):
        return schema if non_null == alternatives else Schema("optional", (), {"": schema})
    raise InputError(
        f"Cannot cache {path}: it is annotated as {annotation!r}; expected {_SUPPORTED_TYPES}."
    )


def list_record_classes(annotation: Any) -> list[type]:
    """Return the dataclasses and NamedTuples that a value of type `annotation` can contain."""
    classes: list[type] = []
    pending = [annotation]
    while pending:
        for alternative in _list_alternatives(pending.pop()):
            if not _is_record_class(alternative):
                pending += typing.get_args(alternative)
            elif alternative not in classes:
                classes.append(alternative)
                pending += _get_type_hints(alternative).values()
    return classes


def _list_alternatives(annotation: Any) -> Iterator[Any]:
    """Flatten unions, and unwrap aliases, `Annotated`, `Literal` and `NewType`."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is typing.Union:
        for argument in arguments:
            yield from _list_alternatives(argument)
    elif origin is typing.Annotated:
        yield from _list_alternatives(arguments[0])
    elif origin is Literal:
        yield from map(type, arguments)
    elif isinstance(annotation, typing.TypeAliasType):
        yield from _list_alternatives(annotation.__value__)
    elif isinstance(annotation, typing.NewType):
        yield from _list_alternatives(annotation.__supertype__)
    elif np.ndarray in (origin, typing.get_origin(getattr(origin, "__value__", None))):
        yield np.ndarray  # `np.ndarray[...]` or `NDArray[...]`
    else:
        yield types.NoneType if annotation is None else annotation


def _build_compound_schema(annotation: Any, path: str, parents: tuple[type, ...]) -> Schema | None:
    if annotation in parents:
        raise InputError(f"Cannot cache {path}: {annotation!r} is recursive.")

    def build_child(child: Any, name: str = "[...]") -> Schema:
        return build_schema(child, f"{path}{name}", (*parents, annotation))

    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if annotation is np.ndarray:
        return Schema("array", (np.ndarray,), {})
    if annotation in (pd.DataFrame, pd.Series):
        return Schema("table", (annotation,), {})
    if _is_record_class(annotation):
        fields = _get_field_annotations(annotation, path)
        children = {name: build_child(child, f".{name}") for name, child in fields.items()}
        return Schema("record", (annotation,), children)
    if (origin is list and len(arguments) == 1) or (origin is tuple and arguments[1:] == (...,)):
        return Schema("sequence", (origin,), {"": build_child(arguments[0])})
    if origin is tuple:
        children = {str(i): build_child(child, f"[{i}]") for i, child in enumerate(arguments)}
        return Schema("record", (tuple,), children)
    if origin is dict and len(arguments) == 2:
        key_types = tuple(set(_list_alternatives(arguments[0])))
        if len(key_types) == 1 and key_types[0] in _KEY_TYPES:
            return Schema("dict", key_types, {"": build_child(arguments[1])})
    return None


def _is_record_class(annotation: Any) -> bool:
    if not isinstance(annotation, type):
        return False
    is_named_tuple = issubclass(annotation, tuple) and hasattr(annotation, "_fields")
    return is_named_tuple or dataclasses.is_dataclass(annotation)


def _get_field_annotations(record_class: Any, path: str) -> dict[str, Any]:
    hints = _evaluate_annotations(record_class, path)
    if not dataclasses.is_dataclass(record_class):
        return {name: hints.get(name, Any) for name in record_class._fields}
    fields = dataclasses.fields(record_class)
    unsupported = [field.name for field in fields if not field.init]
    unsupported += [name for name, hint in hints.items() if isinstance(hint, dataclasses.InitVar)]
    if unsupported:
        raise InputError(
            f"Cannot cache {path}.{unsupported[0]}: it is an InitVar or has init=False; expected "
            "a dataclass whose fields are the arguments of its constructor."
        )
    return {field.name: hints[field.name] for field in fields}


def _evaluate_annotations(owner: Any, path: str) -> dict[str, Any]:
    try:
        return _get_type_hints(owner)
    except NameError as error:
        raise InputError(f"Cannot evaluate the annotations of {path}: {error}.") from None
