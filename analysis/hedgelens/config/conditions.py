"""The `[conditions.NAME]` tables: variants of the first corpus that several experiments use."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PositiveInt, model_validator

from hedgelens.config.sections import (
    Capability,
    ConditionReference,
    ExperimentSettings,
    Identifier,
    Requires,
    drop_false_values,
)
from hedgelens.config.settings import ModelSettings, Settings, Turn
from hedgelens.config.study_schema import StudyConfig, find_marked_fields, find_table


class Condition(Settings):
    """The first corpus, with its model, prompts, words or decoding settings replaced."""

    label: str
    kind: Literal["persona", "uptake", "model", "domain"]
    against: str | None = None
    model: ModelSettings | None = None
    prompts: str | None = None
    first: PositiveInt | None = None
    words: str | None = None
    system: str | None = None
    earlier: tuple[Turn, ...] | None = None
    max_tokens: PositiveInt | None = None
    temperature: float | None = Field(None, ge=0)
    reread: bool = False

    @property
    def uses_first_corpus_inputs(self) -> bool:
        """Whether it has the first corpus's prompts and words, and that corpus as its reference."""
        return not (self.prompts or self.words or self.against)

    @model_validator(mode="after")
    def _require_same_text_to_reread(self) -> Self:
        if self.reread and (self.model or not self.uses_first_corpus_inputs):
            raise ValueError("reread cannot be combined with model, prompts, words or against")
        return self


class ConditionSettings(ExperimentSettings):
    """The study's conditions by name. A study with none has an empty dict."""

    section: ClassVar[str] = ""
    required_sections: ClassVar[tuple[str, ...]] = ("controls",)

    conditions: Annotated[
        dict[Identifier, Condition],
        BeforeValidator(drop_false_values),
        Requires(Capability.GENERATION, {}),
    ] = Field({})

    def validate_in_study(self, study: Any) -> None:
        for name, condition in self.conditions.items():
            if condition.against and condition.against not in self.conditions.keys() - {name}:
                raise ValueError(
                    f"conditions.{name}.against must name another condition; got "
                    f"{condition.against!r}"
                )
        for key, reference in _find_references(study).items():
            if isinstance(reference, str):
                self._validate_reference(key, reference, "false")
            else:
                for name in reference:
                    self._validate_reference(key, name, "empty")

    def _validate_reference(self, key: str, name: str, disabled_value: str) -> None:
        condition = self.conditions.get(name)
        if not (condition and condition.model and condition.uses_first_corpus_inputs):
            raise ValueError(
                f"{key} must be {disabled_value}, or name a condition with its own model and the "
                f"study's prompts and words; got {name!r}"
            )


def list_referenced_conditions(study: StudyConfig) -> set[str]:
    """Return the names in all keys of `study` that are marked with `ConditionReference`."""
    names: set[str] = set()
    for reference in _find_references(study).values():
        names.update([reference] if isinstance(reference, str) else reference)
    return names


def _find_references(study: StudyConfig) -> dict[str, str | tuple[str, ...]]:
    """Return the value of each `ConditionReference` key by its dotted path, or () if unset."""
    values = study.model_dump()
    return {
        ".".join(path): find_table(values, path[:-1]).get(path[-1]) or ()
        for path, _ in find_marked_fields(type(study), ConditionReference)
    }
