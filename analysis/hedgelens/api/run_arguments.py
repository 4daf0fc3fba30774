"""Convert and validate the arguments of `capture` and `ModelRun.fork`."""

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import (
    AfterValidator,
    BeforeValidator,
    GetPydanticSchema,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WrapValidator,
)

from hedgelens.arguments import Text, build_tuple_schema, describe_validation_error
from hedgelens.backend.requests import Ablation, AnyEdit, Edit, Steering
from hedgelens.errors import InputError


def _normalize_forced(forced: Any) -> Any:
    """Join pieces, such as a slice of `tokens["piece"]`, to text, and wrap a single token id."""
    if isinstance(forced, bytes | bytearray):
        return forced.decode()
    if isinstance(forced, int | np.integer):
        return [forced]
    if not pd.api.types.is_list_like(forced):
        return forced
    items = list(forced)
    if not any(isinstance(item, str | bytes) for item in items):
        return items
    if not all(isinstance(item, str | bytes) for item in items):
        raise ValueError("give text or token ids, not both")
    return b"".join(item.encode() if isinstance(item, str) else item for item in items).decode()


def _convert_vector(values: Any) -> np.ndarray:
    vector = np.asarray(values)
    if vector.dtype.kind not in "biuf" or not (np.abs(vector) <= np.finfo(np.float32).max).all():
        raise ValueError("a vector must hold finite numbers")
    return vector.astype(np.float32)


def _convert_direction(values: Any) -> np.ndarray:
    direction = _convert_vector(values)
    if not direction.any():
        raise ValueError("a direction must not be zero")
    return direction


def _normalize_anchors(anchors: tuple[int, ...]) -> tuple[int, ...]:
    if not anchors:
        raise ValueError("expected at least one anchor, or None for the whole response")
    return tuple(sorted(set(anchors)))


Layers = Annotated[Iterable[int], build_tuple_schema(int, int, np.integer)]
ResponseId = Annotated[str | int, AfterValidator(str)]
Forced = Annotated[Text | tuple[int, ...], BeforeValidator(_normalize_forced)]
_Anchors = Annotated[
    Iterable[int], build_tuple_schema(int, int, np.integer), AfterValidator(_normalize_anchors)
]
_EDIT_FIELD_TYPES: dict[str, Any] = {
    "anchor": int,
    "anchors": _Anchors | None,
    "layer": int,
    "vector": Annotated[Any, AfterValidator(_convert_vector)],
    "direction": Annotated[Any, AfterValidator(_convert_direction)],
    "replaces": bool,
}


@functools.cache
def _get_field_adapter(name: str) -> TypeAdapter:
    return TypeAdapter(_EDIT_FIELD_TYPES[name])


def _convert_edit(edit: Any) -> AnyEdit:
    """Return a copy of `edit` with validated fields and a float32 vector."""
    if not isinstance(edit, AnyEdit):
        raise ValueError(
            f"expected an instance of Edit, Steering or Ablation, not of {type(edit).__name__}"
        )
    values = {}
    for field in fields(edit):
        try:
            values[field.name] = _get_field_adapter(field.name).validate_python(
                getattr(edit, field.name)
            )
        except ValidationError as error:
            problem = describe_validation_error(error.errors()[0])
            raise ValueError(f"`{type(edit).__name__}.{field.name}`: {problem}") from None
    return type(edit)(**values)


Edits = Annotated[
    Iterable[AnyEdit],
    build_tuple_schema(Annotated[Any, AfterValidator(_convert_edit)], Edit, Steering, Ablation),
]


def _convert_to_dict(edits: Any) -> Any:
    """Return a mapping with its ids as text, or else `edits` under the key None."""
    if isinstance(edits, Mapping):
        return {str(prompt_id): item for prompt_id, item in edits.items()}
    return {None: edits}


# The edits of each prompt id, or those of all prompts under the key None.
EditsById = Annotated[
    Any,
    GetPydanticSchema(
        lambda _, handler: handler(
            Annotated[dict[str | None, Edits], BeforeValidator(_convert_to_dict)]
        )
    ),
]


def list_prompt_edits(
    edits: EditsById | None, prompt_ids: Sequence[str]
) -> list[Sequence[AnyEdit]]:
    """Return the edits of each of `prompt_ids`, or raise `InputError` for an unknown id."""
    edits_by_id = edits or {}
    if unknown_ids := edits_by_id.keys() - {None, *prompt_ids}:
        raise InputError(f"capture: edits: there is no prompt with the id {min(unknown_ids)!r}.")
    shared_edits = edits_by_id.get(None, ())
    return [edits_by_id.get(prompt_id, shared_edits) for prompt_id in prompt_ids]


def _accept_all(layers: Any, handler: ValidatorFunctionWrapHandler) -> Any:
    return layers if isinstance(layers, str) and layers == "all" else handler(layers)


LayersOrAll = Annotated[
    Iterable[int] | Literal["all"],
    build_tuple_schema(int, int, np.integer),
    WrapValidator(_accept_all),
]
