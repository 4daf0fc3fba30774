"""The study keys of activation patching, and its design file of cues and forced prefixes."""

from pathlib import Path
from typing import Annotated, ClassVar, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from hedgelens.config.sections import (
    FALSE_AS_NONE,
    ExperimentSettings,
    Identifier,
    Probability,
    SampleCount,
)
from hedgelens.config.settings import Settings, Weights, validate_settings
from hedgelens.config.study_files import read_toml
from hedgelens.pipeline.context import StudyContext

DEFAULT_CHOICE = "hedge"  # the word choice that every design has

_Text = Annotated[str, Field(min_length=1)]


class PatchingSettings(ExperimentSettings):
    """The design file, the offsets that are patched, and the number of prompt pairs."""

    section: ClassVar[str] = "grounding.transplant"

    design: str
    offsets: Annotated[tuple[Annotated[int, Field(ge=2)], ...], Field(min_length=1)]
    own_lead_ins: Annotated[NonNegativeInt, SampleCount()]
    cues_per_lead_in: Annotated[PositiveInt, SampleCount()]
    smallest_share: Probability = 0.1
    check_weights: Annotated[Weights | None, FALSE_AS_NONE] = None


class ChoiceDesign(Settings):
    """One word choice. Each of its prompts is a question followed by a cue.

    Attributes:
        word: The word that is chosen, or None for any of the study's event words.
        against: The alternative to `word`, or None for any other token.
        cues: Pairs of cues. The first of each pair should favour `word`.
        lead_ins: Pairs of a question and a forced prefix of its response.
    """

    word: _Text | None = None
    against: _Text | None = None
    cues: Annotated[tuple[tuple[_Text, _Text], ...], Field(min_length=1)]
    lead_ins: tuple[tuple[_Text, _Text], ...] = ()


class _DesignFile(Settings):
    choices: dict[Identifier, ChoiceDesign]

    @model_validator(mode="after")
    def _validate_choice_words(self) -> Self:
        if DEFAULT_CHOICE not in self.choices or self.choices[DEFAULT_CHOICE].word:
            raise ValueError(f"one choice must be {DEFAULT_CHOICE}, with no word")
        for name, choice in self.choices.items():
            if bool(choice.word) != bool(choice.against):
                raise ValueError(
                    f"choices.{name} needs both word and against, or neither; got "
                    f"word={choice.word!r} and against={choice.against!r}"
                )
        return self


def read_design(path: Path) -> dict[str, ChoiceDesign]:
    """Return the word choices in `path`. One with no `lead_ins` gets those of `DEFAULT_CHOICE`.

    Raises:
        InputError: The file is missing or invalid.
    """
    choices = validate_settings(_DesignFile, read_toml(path), str(path)).choices
    default_prefixes = choices[DEFAULT_CHOICE].lead_ins
    return {
        name: choice.model_copy(update={"lead_ins": choice.lead_ins or default_prefixes})
        for name, choice in choices.items()
    }


def load_design(context: StudyContext) -> dict[str, ChoiceDesign]:
    """Return the word choices of the study's design file, which is read once."""
    path = context.datasets.resolve_path(context.config.get_settings(PatchingSettings).design)
    return context.graph.share_input("patching-design", lambda: read_design(path))


def list_event_choices(context: StudyContext) -> list[str]:
    """Return the names of the choices of the study's event words. The others are controls."""
    return [name for name, choice in load_design(context).items() if not choice.word]
