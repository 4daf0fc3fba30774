"""The stages of one study, by name. Adding a stage computes and loads nothing."""

from collections.abc import Callable
from typing import Any

from hedgelens.cache.entries import Cache
from hedgelens.cache.source import SourceIndex
from hedgelens.cache.stages import Stage, StorageKind
from hedgelens.errors import HedgelensError


class StageGraph:
    """Creates stages in `cache`, and returns the same object whenever a name is requested again.

    In each `add_` method, `function` is defined at the top level of a module and reads only its
    `arguments`: settings, other inputs, or dicts of them. Its return annotation says how the
    result is stored.
    """

    def __init__(self, cache: Cache, source_index: SourceIndex) -> None:
        self.cache, self.source_index = cache, source_index
        self._stages: dict[str, Stage] = {}
        self._shared_inputs: dict[str, Any] = {}

    def add_record[T](self, name: str, function: Callable[..., T], /, **arguments: Any) -> Stage[T]:
        """Return the stage `name`, whose result is small and is committed."""
        return self._add_function("records", name, function, arguments)

    def add_array[T](self, name: str, function: Callable[..., T], /, **arguments: Any) -> Stage[T]:
        """Return the stage `name`, whose result is large and is ignored by git."""
        return self._add_function("arrays", name, function, arguments)

    def add_view[T](self, name: str, function: Callable[..., T], /, **arguments: Any) -> Stage[T]:
        """Return the stage `name`, whose result is cheap and is never stored."""
        return self._add_function("views", name, function, arguments)

    def add_stage[S: Stage](self, stage: S) -> S:
        """Return the graph's stage of that name, which is `stage` if the name is new.

        Raises:
            HedgelensError: The name belongs to a stage with another function or other arguments.
        """
        existing_stage: Any = self._stages.setdefault(stage.name, stage)
        if existing_stage is not stage and (differences := existing_stage.list_differences(stage)):
            raise HedgelensError(
                f"Two stages are named {stage.name!r} and differ in {', '.join(differences)}; "
                "expected a distinct name for each."
            )
        return existing_stage

    def share_input[T](self, name: str, build_input: Callable[[], T]) -> T:
        """Return the input `name` that is no stage, calling `build_input` on the first request."""
        if name not in self._shared_inputs:
            self._shared_inputs[name] = build_input()
        return self._shared_inputs[name]

    def _add_function[T](
        self, kind: StorageKind, name: str, function: Callable[..., T], arguments: dict[str, Any]
    ) -> Stage[T]:
        return self.add_stage(Stage(self.cache, self.source_index, kind, name, function, arguments))
