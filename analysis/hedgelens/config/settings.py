"""The settings that `capture` shares with study files, and validation of any settings."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from hedgelens.arguments import Text, describe_validation_error
from hedgelens.datasets.conversations import Messages
from hedgelens.errors import InputError

Weights = Literal["q8_0", "bf16", "f16", "f32"]


class Settings(BaseModel):
    """Base class of immutable settings that reject unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ModelSettings(Settings):
    """A model's name or path, its hub revision, and the weight type to convert it to."""

    name: str = Field(min_length=1)
    revision: Text | None = None
    weights: Annotated[Weights, BeforeValidator(lambda name: str(name).lower())] = "q8_0"


class Turn(Settings):
    """One chat message."""

    role: Literal["system", "user", "assistant"]
    content: str


class Decoding(Settings):
    """How responses are generated. The field names are stored, and enter response keys."""

    max_tokens: int = Field(200, ge=1)
    temperature: float = Field(0.0, ge=0)
    system: Text | None = None
    earlier: tuple[Turn, ...] = ()
    thinking: bool = False
    max_thought_tokens: int = Field(1024, ge=1)

    def prepend_context(self, messages: Messages) -> Messages:
        """Return `messages` with the `system` prompt and the `earlier` turns prepended.

        A system message in `messages` is appended to the `system` prompt.
        """
        system_texts = [self.system]
        if messages[0]["role"] == "system":
            system_texts.append(messages[0]["content"])
            messages = messages[1:]
        system = "\n\n".join(filter(None, system_texts))
        system_messages = [{"role": "system", "content": system}] if system else []
        return [*system_messages, *(turn.model_dump() for turn in self.earlier), *messages]


def validate_settings[T: Settings](
    settings_type: type[T], values: Mapping[str, Any], source: str
) -> T:
    """Return `values` as a `settings_type`, or raise an `InputError` with `source` and the key."""
    try:
        return settings_type.model_validate(values)
    except ValidationError as error:
        # A misspelled key is reported both as unknown and as missing. The first is more useful.
        details = min(error.errors(), key=lambda item: item["type"] != "extra_forbidden")
    location = [str(part) for part in details["loc"]]
    problem = describe_validation_error(details)
    if details["type"] == "extra_forbidden":
        valid_keys = _list_valid_keys(settings_type, location[:-1])
        [nearest_key] = difflib.get_close_matches(location[-1].lower(), valid_keys, n=1, cutoff=0)
        problem = f"unknown setting. The nearest valid one is {nearest_key}"
    raise InputError(": ".join(filter(None, (source, ".".join(location), problem))) + ".")


def _list_valid_keys(settings_type: Any, location: list[str]) -> list[str]:
    """Return the field names of the table at `location` within `settings_type`."""
    for part in location:
        # Any other part is a list index or a dict key.
        if part in settings_type.model_fields:
            annotation = settings_type.model_fields[part].annotation
            settings_type = next(_iter_model_types(annotation), settings_type)
    return list(settings_type.model_fields)


def _iter_model_types(annotation: Any) -> Iterator[Any]:
    if hasattr(annotation, "model_fields"):
        yield annotation
    for argument in get_args(annotation):
        yield from _iter_model_types(argument)
