"""The part of a stage's key that depends on source code."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from hedgelens.cache import codec
from hedgelens.cache.source import SourceIndex


def fingerprint_function(source: SourceIndex, function: Callable[..., Any]) -> str:
    """Hash the source that `function` reaches. It must be defined at the top level of a module."""
    return source.fingerprint((function.__module__, function.__qualname__))


def fingerprint_codec(source: SourceIndex) -> list[str]:
    """Hash the source that stores and loads a result."""
    functions = codec.write_result, codec.read_result
    return [fingerprint_function(source, function) for function in functions]


def fingerprint_classes(source: SourceIndex, classes: Iterable[type]) -> list[str]:
    """Hash the source of each of `classes` and its bases. Library classes are skipped."""
    fingerprints = []
    for value_class in classes:
        for base in value_class.__mro__:
            # A nested class is part of the top-level definition that contains it.
            root = base.__module__, base.__qualname__.partition(".")[0]
            if source.is_indexed(*root):
                fingerprints.append(source.fingerprint(root))
    return fingerprints


def list_setting_classes(setting: Any) -> Iterator[type]:
    """Yield the class of `setting` and of every value nested in it, in a deterministic order."""
    yield type(setting)
    children: Iterable[Any] = ()
    if isinstance(setting, BaseModel):
        children = dict(setting).values()
    elif isinstance(setting, set | frozenset):
        children = sorted(setting, key=repr)
    elif isinstance(setting, Mapping):
        children = [(key, setting[key]) for key in sorted(setting, key=str)]
    elif named_children := codec.get_named_children(setting):
        children = named_children.values()
    for child in children:
        yield from list_setting_classes(child)
