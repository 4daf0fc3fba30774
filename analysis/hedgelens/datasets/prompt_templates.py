"""Prompts rendered from each record's fields by sandboxed Jinja. Fields are never evaluated."""

import re
from collections.abc import Mapping
from typing import Any

import jinja2
import pandas as pd

from hedgelens.datasets.sandbox import BoundedTemplate, TemplateLimitError, check_value_size
from hedgelens.datasets.tables.rows import normalize_column_name
from hedgelens.errors import InputError

MAX_RENDERED_CHARACTERS = 1_000_000_000  # over all records
_PLACEHOLDER = re.compile(r"{(\w+)}")
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")
_RECORD_VARIABLE = "record"  # holds all fields, including those whose names contain spaces


class PromptTemplate:
    """A compiled template. `fields` has the lowercase names of the fields that it reads."""

    def __init__(self, source: str) -> None:
        try:
            self._template = BoundedTemplate(
                source, filters={"fill": _fill_placeholders}, undefined=jinja2.StrictUndefined
            )
        except TemplateLimitError as error:
            raise InputError(f"The template cannot be compiled: {error}.") from None
        except jinja2.TemplateError as error:
            raise InputError(f"The template is not valid Jinja: {error}") from None
        self._variables = sorted(self._template.find_variables() - {_RECORD_VARIABLE})
        record_keys = re.findall(rf"""{_RECORD_VARIABLE}\[["'](.+?)["']\]""", source)
        self.fields = tuple(
            normalize_column_name(name) for name in (*self._variables, *record_keys)
        )
        if not self.fields:
            raise InputError("The template names no field. Write one as {{ question }}.")

    def render_prompts(
        self, table: pd.DataFrame, shared_fields: Mapping[str, Any], source: str
    ) -> pd.Series:
        """Return the prompt of each row of `table`, with the same index.

        `shared_fields` are added to every record, and a missing value is an empty string.
        `source` names the table in error messages.
        """
        self._check_fields(table, shared_fields, source)
        prompts, character_count = {}, 0
        for row, cells in zip(table.index, table.to_numpy(), strict=True):
            values = map(_convert_cell, cells)
            record = _Record({**shared_fields, **dict(zip(table, values, strict=True))})
            variables = {name: record[name] for name in self._variables}
            try:
                prompts[row] = self._template.render(
                    variables | {_RECORD_VARIABLE: record, "_fields": record}
                )
            except Exception as error:  # a template is a program, and can raise anything
                raise InputError(f"{source}, row {row}: the template failed: {error}") from None
            character_count += len(prompts[row])
            if character_count > MAX_RENDERED_CHARACTERS:
                raise InputError(
                    f"{source}, row {row}: the rendered prompts exceed the limit of "
                    f"{MAX_RENDERED_CHARACTERS:,} characters in total."
                )
        return pd.Series(prompts, dtype=object)

    def _check_fields(
        self, table: pd.DataFrame, shared_fields: Mapping[str, Any], source: str
    ) -> None:
        available_fields = [name for name in (*table, *shared_fields) if name]
        for name in self.fields:
            if name not in available_fields:
                raise InputError(
                    f"{source}: the template's field {name} is unknown. "
                    f"There are: {', '.join(available_fields)}."
                )
            if list(table).count(name) > 1:
                raise InputError(f"{source}: two columns are named {name}.")


class _Record(dict[str, Any]):
    """A record whose keys are case-insensitive, as column names are."""

    def __getitem__(self, name: str) -> Any:
        return super().__getitem__(normalize_column_name(name))


class _NumericText(str):
    """Text that equals the number that it spells, so that `label == 1` also works for a CSV."""

    def __eq__(self, other: object) -> bool:
        if isinstance(other, int | float):
            return float(self) == other
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__


def _convert_cell(cell: Any) -> Any:
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, str) and _NUMBER.fullmatch(cell):
        return _NumericText(cell)
    return cell


@jinja2.pass_context
def _fill_placeholders(context: jinja2.runtime.Context, text: Any, **overrides: Any) -> str:
    """Replace each `{name}` in `text` with that override or field. Other braces are kept."""
    values = {**context["_fields"], **overrides}
    inserted_size = 0

    def get_replacement(match: re.Match[str]) -> str:
        nonlocal inserted_size
        replacement = str(values.get(match[1], match[0]))
        inserted_size += len(replacement)
        check_value_size(inserted_size)
        return replacement

    return _PLACEHOLDER.sub(get_replacement, str(text))
