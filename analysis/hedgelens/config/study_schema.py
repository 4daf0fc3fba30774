"""The keys that every study has. docs/studies.md describes them and those of the experiments."""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self, cast

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    create_model,
    model_validator,
)

from hedgelens.arguments import Pattern
from hedgelens.config.sections import ExperimentSettings
from hedgelens.config.settings import Decoding, ModelSettings, Settings
from hedgelens.errors import InputError

HEATMAP_FLOOR = 0.02  # stored heatmaps omit cells below this probability
PROBE_GRID = (0.00003, 0.000125, 0.0005, 0.002, 0.008)
TEXT_GRID = (0.01, 0.03, 0.1, 0.3, 1.0)
EVENT_KEYS = ("words", "pattern", "spans")

# An empty table stays a table: it selects the default of every key.
_DISABLED_AS_NONE = BeforeValidator(lambda value: None if value is False else value)

Threshold = Annotated[float, Field(ge=HEATMAP_FLOOR, lt=1)]


class PromptFile(Settings):
    """A file of prompts, and the arguments of `read_prompts` for it."""

    prompts: str | None = None
    column: str | None = None
    template: str | None = None
    responses: str | None = None


class CorpusSettings(PromptFile):
    """The first corpus, and the events that are labelled in it."""

    words: str | None = None
    pattern: Pattern | None = None
    spans: str | None = None
    batches: tuple[PositiveInt, ...] = ()

    @model_validator(mode="after")
    def _require_one_event_key(self) -> Self:
        given_keys = [key for key in EVENT_KEYS if getattr(self, key)]
        if len(given_keys) != 1:
            raise ValueError(
                f"expected exactly one of words, pattern and spans; got {given_keys or 'none'}"
            )
        return self


class TargetSettings(Settings):
    """The noun that the pages use for an event."""

    name: str = Field(min_length=1)
    plural: str | None = None
    article: str | None = None


class ProbeSettings(Settings):
    """The untuned probes' penalty, and the folds, offsets and layers of all probes."""

    C: PositiveFloat = 1.0
    folds: int = Field(5, ge=3)
    offsets: int = Field(30, ge=3, le=200)
    layers: Annotated[tuple[NonNegativeInt, ...], Field(min_length=1)] | None = None


class Detector(Settings):
    """The rule that finds diagonals in a heatmap and assigns their categories."""

    threshold: Threshold = 0.15
    min_length: PositiveInt = 3
    peaks_only: bool = True
    max_gaps: NonNegativeInt = 0
    hit_within: NonNegativeInt = 2
    near_within: NonNegativeInt = 20

    @model_validator(mode="after")
    def _require_nested_windows(self) -> Self:
        if self.near_within < self.hit_within:
            raise ValueError(
                f"near_within is {self.near_within}; expected at least hit_within "
                f"({self.hit_within})"
            )
        return self


class StudyConfig(Settings):
    """A validated study file. `build_study_schema` adds the experiments' tables in a subclass."""

    settings_classes: ClassVar[tuple[type[ExperimentSettings], ...]] = ()

    seed: NonNegativeInt = 0
    model: ModelSettings
    decoding: Decoding = Decoding()
    corpus: CorpusSettings
    target: TargetSettings | None = None
    probes: ProbeSettings = ProbeSettings()
    diagonals: Detector = Detector()

    def has_settings(self, settings_class: type[ExperimentSettings]) -> bool:
        """Return whether the study has the table that holds the keys of `settings_class`."""
        return self._get_table(settings_class.section) is not None

    def get_settings[T: ExperimentSettings](self, settings_class: type[T]) -> T:
        """Return the study's values for the keys of `settings_class`.

        Raises:
            InputError: The study omits the table that holds those keys.
        """
        table = self._get_table(settings_class.section)
        if table is None:
            raise InputError(f"This study has no [{settings_class.section}] table.")
        values = {name: getattr(table, name) for name in settings_class.model_fields}
        return cast(T, settings_class.model_construct(**values))

    def _get_table(self, section: str) -> Any:
        table: Any = self
        for key in split_section(section):
            table = getattr(table, key, None)
        return table

    @model_validator(mode="after")
    def _validate_experiment_settings(self) -> Self:
        for settings_class in self.settings_classes:
            if self.has_settings(settings_class):
                self.get_settings(settings_class).validate_in_study(self)
        return self


@functools.cache
def build_study_schema(
    settings_classes: tuple[type[ExperimentSettings], ...],
) -> type[StudyConfig]:
    """Return a subclass of StudyConfig that also has the keys of all `settings_classes`."""
    schema = _build_table_schema((), settings_classes, (StudyConfig,))
    schema.settings_classes = settings_classes
    return schema


def find_marked_fields[M](
    schema: type[StudyConfig], marker_class: type[M]
) -> Iterator[tuple[tuple[str, ...], M]]:
    """Yield the key path and the marker of every experiment key annotated with `marker_class`."""
    for settings_class in schema.settings_classes:
        for name, field in settings_class.model_fields.items():
            for marker in field.metadata:
                if isinstance(marker, marker_class):
                    yield (*split_section(settings_class.section), name), marker


def find_table(values: dict[str, Any], path: tuple[str, ...]) -> dict[str, Any]:
    """Return the table at `path` in the nested `values`, or a new empty dict if there is none."""
    table: Any = values
    for key in path:
        table = table.get(key)
        if not isinstance(table, dict):
            return {}
    return table


def split_section(section: str) -> tuple[str, ...]:
    """Return the keys of the dotted path `section`. The top level, "", has none."""
    if not section:
        return ()
    return tuple(section.split("."))


def _build_table_schema(
    path: tuple[str, ...],
    settings_classes: tuple[type[ExperimentSettings], ...],
    extra_bases: tuple[type[Settings], ...] = (),
) -> Any:
    bases: list[type[Settings]] = list(extra_bases)
    subtables: dict[str, Any] = {}
    for settings_class in settings_classes:
        class_path = split_section(settings_class.section)
        if class_path == path:
            bases.append(settings_class)
        elif class_path[: len(path)] == path and class_path[len(path)] not in subtables:
            key = class_path[len(path)]
            subtable_schema = _build_table_schema((*path, key), settings_classes)
            subtables[key] = (Annotated[subtable_schema | None, _DISABLED_AS_NONE], None)
    name = ".".join(("Study", *path))
    return create_model(name, __base__=tuple(bases) or Settings, **subtables)
