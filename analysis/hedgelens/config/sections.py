"""The base class and the field markers with which an experiment declares its study-file keys."""

from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field, PositiveFloat

from hedgelens.config.settings import Settings


class Capability(Enum):
    """What a part of a study requires of the study's model, responses and events."""

    RUNNABLE_MODEL = auto()  # the model is not a directory of activations
    GENERATION = auto()  # the model also generates the responses, and the events are not spans
    ROLLOUTS = auto()  # the model generates the responses, and the events are words of a list
    TARGET_PROBABILITY = auto()  # the events are words that are one token each in a runnable model


@dataclass(frozen=True)
class Requires:
    """Marks a field that is reset to `disabled_value` in a study that lacks `capability`."""

    capability: Capability
    disabled_value: Any = None


@dataclass(frozen=True)
class SampleCount:
    """Marks a count of sampled positions, which `hedgelens run --limit` reduces."""


@dataclass(frozen=True)
class ConditionReference:
    """Marks a field that names one or more conditions with another model of the same family.

    An inherited value is dropped when a study replaces the model or removes that condition.
    """


class ExperimentSettings(Settings):
    """Keys that one experiment adds to a table of the study file.

    Several experiments may add keys to the same table. The table is optional: an experiment is
    disabled in a study that omits it or sets it to `false`.

    Attributes:
        section: The table's dotted path, such as "grounding.steering", or "" for the top level.
        required_sections: Top-level tables without which this one cannot be used.
        required_capabilities: The whole table is omitted from a study that lacks one of these.
    """

    section: ClassVar[str]
    required_sections: ClassVar[tuple[str, ...]] = ()
    required_capabilities: ClassVar[tuple[Capability, ...]] = ()

    def validate_in_study(self, study: Any) -> None:
        """Raise ValueError if these settings conflict with the rest of `study`, a StudyConfig."""


def drop_false_values(table: Any) -> Any:
    """Return `table` without the entries set to `false`. Any other value is returned as it is."""
    if not isinstance(table, dict):
        return table
    return {key: value for key, value in table.items() if value is not False}


FALSE_AS_NONE = BeforeValidator(lambda value: value or None)
PenaltyGrid = Annotated[tuple[PositiveFloat, ...], Field(min_length=1)]
Probability = Annotated[float, Field(gt=0, lt=1)]
Identifier = Annotated[str, Field(pattern=r"^[a-z0-9_-]+$")]  # part of a directory name
