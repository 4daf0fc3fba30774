"""Validation of the arguments of public functions."""

import functools
import inspect
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any

import regex
from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    GetPydanticSchema,
    ValidationError,
    validate_call,
)

from hedgelens.errors import InputError

_CONFIG = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False, defer_build=True)


def validate_arguments[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Wrap `function` to convert each argument to its annotated type, or raise `InputError`."""
    validated_function = validate_call(config=_CONFIG)(function)
    signature = inspect.signature(function, annotation_format=Format.FORWARDREF)

    @functools.wraps(function)
    def call_validated(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return validated_function(*args, **kwargs)
        except ValidationError as error:
            signature.bind(*args, **kwargs)  # a call that does not bind raises TypeError
            details = error.errors()[0]
        parameter = details["loc"][0]
        if isinstance(parameter, int):
            parameter = list(signature.parameters)[parameter]
        raise InputError(f"{function.__name__}: {parameter}: {describe_validation_error(details)}.")

    return call_validated


def describe_validation_error(details: Mapping[str, Any]) -> str:
    """Return the message of one of pydantic's errors, with the actual value if it is a scalar."""
    problem = details["msg"].removeprefix("Value error, ")
    if isinstance(details["input"], str | int | float | None):
        return f"{problem}; got {details['input']!r:.100}"
    return problem


def build_tuple_schema(item_type: Any, *scalar_types: type) -> GetPydanticSchema:
    """Return a schema for a tuple of `item_type`, which also accepts one of `scalar_types`."""
    wrap = BeforeValidator(lambda value: [value] if isinstance(value, scalar_types) else value)
    return GetPydanticSchema(lambda _, handler: handler(Annotated[tuple[item_type, ...], wrap]))


def _reject_lone_surrogates(text: Any) -> Any:
    if isinstance(text, str) and re.search("[\\ud800-\\udfff]", text):
        raise ValueError("it holds half of a Unicode character")
    return text


def _validate_pattern(pattern: str) -> str:
    try:
        regex.compile(pattern)
    except (regex.error, RecursionError) as error:
        raise ValueError(f"it is not a regular expression ({error})") from None
    return pattern


Text = Annotated[str, BeforeValidator(_reject_lone_surrogates)]
Pattern = Annotated[Text, Field(min_length=1), AfterValidator(_validate_pattern)]
Words = Annotated[Iterable[str], build_tuple_schema(Text, str, bytes)]
