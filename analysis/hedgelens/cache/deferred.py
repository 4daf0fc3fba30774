"""Stage arguments that depend on a result, declared without loading that result."""

from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from pydantic_core import to_jsonable_python

from hedgelens.cache.stages import Input

type Setting[T] = T | Input[T]


class DeferredSetting[T](Input[T]):
    """A setting that is computed from results, such as a tuned penalty.

    It enters a stage's key by its value, so a recomputed result that gives the same value
    invalidates nothing.
    """

    is_setting = True

    def __init__(self, function: Callable[..., T], arguments: Sequence[Any]) -> None:
        self.name = repr(function)  # reading `__name__` would put private names into keys
        self._function, self._arguments = function, arguments

    def get_identity(self) -> dict[str, Any]:
        return {"content": to_jsonable_python(self.load())}

    def load(self) -> T:
        return self._value

    def get_signature(self) -> tuple[Any, ...]:
        return self.name, *map(describe_argument, self._arguments)

    def list_inputs(self) -> list[Input]:
        return list_stored_inputs(self._arguments)

    def list_stored_inputs(self) -> list[Input]:
        return self.list_inputs()

    @cached_property
    def _value(self) -> T:
        return self._function(*map(resolve_setting, self._arguments))


class DeferredInput[T](Input[T]):
    """The input that `build_input` returns for the value of `setting`.

    Activations at the tuned layer are one. `sources` are the records that the built input reads.
    """

    def __init__[S](
        self,
        name: str,
        setting: Setting[S],
        build_input: Callable[[S], Input[T]],
        sources: Sequence[Input],
    ) -> None:
        self.name, self._setting, self._sources = name, setting, sources
        self._build_input = build_input

    def get_identity(self) -> dict[str, Any]:
        return self._input.get_identity()

    def load(self) -> T:
        return self._input.load()

    def list_missing_shards(self) -> list[list[int]]:
        return self._input.list_missing_shards()

    def compute_shard(self, shard: list[int]) -> None:
        self._input.compute_shard(shard)

    def list_directories(self) -> list[Path]:
        return self._input.list_directories()

    def get_array_seconds(self) -> dict[str, float]:
        return self._input.get_array_seconds()

    def get_signature(self) -> tuple[Any, ...]:
        return *super().get_signature(), describe_argument(self._setting)

    def list_inputs(self) -> list[Input]:
        return list_stored_inputs([self._setting, *self._sources])

    @cached_property
    def _input(self) -> Input[T]:
        return self._build_input(resolve_setting(self._setting))


def derive_setting[T](function: Callable[..., T], *arguments: Any) -> Setting[T]:
    """Return `function(*arguments)`, deferred if any argument is a result or is deferred itself."""
    if any(isinstance(argument, Input) for argument in arguments):
        return DeferredSetting(function, arguments)
    return function(*arguments)


def resolve_setting[T](setting: Setting[T]) -> T:
    """Return the value of `setting`, loading the results that it depends on."""
    if isinstance(setting, Input):
        return setting.load()
    return setting


def resolve_distinct_settings[T](settings: Sequence[Setting[T]]) -> list[T]:
    """Return the distinct values of `settings`, in order."""
    return list(dict.fromkeys(resolve_setting(setting) for setting in settings))


def describe_argument(argument: Any) -> Any:
    """Return the signature of an input, or any other `argument` as it is. Nothing is loaded."""
    if isinstance(argument, Input):
        return argument.get_signature()
    return argument


def list_stored_inputs(arguments: Sequence[Any]) -> list[Input]:
    """Return the distinct stored inputs that `arguments` consist of or are computed from."""
    stored_inputs: dict[Input, None] = {}
    for argument in arguments:
        if isinstance(argument, Input):
            stored_inputs |= dict.fromkeys(argument.list_stored_inputs())
    return list(stored_inputs)
