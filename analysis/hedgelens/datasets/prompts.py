"""Prompts from a file or a Python object, as one validated table."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import pandas as pd

from hedgelens.arguments import Text, validate_arguments
from hedgelens.datasets import benchmarks
from hedgelens.datasets.cells import convert_number_to_text, format_identifier
from hedgelens.datasets.frames import convert_prompts_to_frame, normalize_frame
from hedgelens.datasets.prompt_columns import (
    CHAT_COLUMNS,
    RESPONSE_COLUMN,
    TEXT_COLUMNS,
    choose_text_names,
    find_chat_columns,
    parse_conversations,
    select_prompt_columns,
    validate_prompts,
)
from hedgelens.datasets.prompt_templates import PromptTemplate
from hedgelens.datasets.responses import pair_responses
from hedgelens.datasets.tables.files import read_table
from hedgelens.datasets.tables.records import read_shared_fields
from hedgelens.datasets.tables.rows import (
    METADATA_COLUMNS,
    ColumnNames,
    check_valid_cells,
    normalize_column_name,
)
from hedgelens.datasets.textfiles import normalize_text
from hedgelens.errors import InputError
from hedgelens.progress import log_message


@validate_arguments
def read_prompts(
    path: str | Path,
    column: str | None = None,
    *,
    template: Text | None = None,
    responses: str | None = None,
) -> pd.DataFrame:
    """Read a prompt file into the columns id, prompt and group, and messages and response if any.

    `column` names the column with the prompts, if it is not the only prompt, question or text.
    `template` renders each prompt from a record's fields, which are then all kept as columns.
    `responses` names one more column to keep. Responses and kept fields are exactly as stored.
    """
    path = Path(path).expanduser()
    source = str(path)
    if template is not None and column:
        raise InputError("Give a column or a template, and not both.")
    prompt_template = None if template is None else PromptTemplate(template)
    text_names: ColumnNames = (
        (normalize_column_name(column),) if column else TEXT_COLUMNS + CHAT_COLUMNS
    )
    verbatim, table = read_table(path, prompt_template.fields if prompt_template else text_names)
    table = benchmarks.convert_forecast_bench(table, path.name)
    verbatim = verbatim.loc[table.index]
    response_name = normalize_column_name(responses or RESPONSE_COLUMN)
    if responses:
        check_valid_cells(verbatim, (response_name,), path)
    is_response = verbatim.columns.isin([RESPONSE_COLUMN, response_name])
    verbatim.loc[:, is_response] = _map_cells(
        verbatim.loc[:, is_response], convert_number_to_text
    ).to_numpy()
    fields = verbatim if prompt_template else verbatim.loc[:, is_response]

    if prompt_template:
        texts = prompt_template.render_prompts(table, read_shared_fields(path), source)
        table = table.loc[:, table.columns.isin(METADATA_COLUMNS)].assign(prompt=texts)
        text_names = ("prompt",)
    else:
        if not column:
            if response_name not in ("prompt", "messages", *METADATA_COLUMNS):
                table = table.drop(columns=response_name, errors="ignore")
            text_names = choose_text_names(table)
        turns_name = text_names[0] if column else "turns"
        if turns_name in text_names and list(table).count(turns_name) == 1:
            table = benchmarks.convert_mt_bench(table, turns_name, path.name)

    table = _map_cells(select_prompt_columns(table, source, text_names), _normalize_cell)
    prompts = validate_prompts(table, source, text_names)
    if RESPONSE_COLUMN in prompts:
        [chat_name] = find_chat_columns(table, text_names)
        conversations = parse_conversations(verbatim[chat_name], source)
        prompts[RESPONSE_COLUMN] = conversations[RESPONSE_COLUMN].reset_index(drop=True)
    benchmarks.warn_unfilled_placeholders(prompts["prompt"], path.name)
    return _join_fields(prompts, fields.loc[:, fields.columns != ""], source, response_name)


def convert_prompts(prompts: Any, responses: str | None = None) -> pd.DataFrame:
    """Convert `prompts` to a table like that of `read_prompts`, and keep its other columns.

    `responses` names a column that is never taken for the prompt.
    """
    source = "The prompts"
    table = normalize_frame(convert_prompts_to_frame(prompts))
    response_name = normalize_column_name(responses or RESPONSE_COLUMN)
    candidates = table.drop(columns=response_name, errors="ignore")
    if list(candidates)[:3] == ["id", "prompt", "group"]:
        # The table is from `read_prompts`, and its other fields may have any name.
        text_names: ColumnNames = ("prompt", "messages")
    else:
        text_names = choose_text_names(candidates)
    columns = select_prompt_columns(candidates, source, text_names)
    fields = table.loc[:, ~table.columns.isin(columns.columns)]
    return _join_fields(
        validate_prompts(columns, source, text_names), fields, source, response_name
    )


def resolve_given_responses(prompts: pd.DataFrame, responses: Any, option: str) -> list[str] | None:
    """Return the given response to each row of `prompts`, or None if the model is to generate them.

    `responses` is as in `pair_responses`. `option` names it in the note about unused responses.
    """
    if responses is not None:
        return pair_responses(prompts, responses)
    if RESPONSE_COLUMN in prompts:
        unused_count = prompts[RESPONSE_COLUMN].map(format_identifier).ne("").sum()
        if unused_count:
            log_message(
                f"{unused_count} of the prompts come with a response, which is not used: the model "
                f'generates its own. To use them, set {option} to "{RESPONSE_COLUMN}".'
            )
    return None


def _normalize_cell(cell: Any) -> Any:
    return normalize_text(cell) if isinstance(cell, str) else convert_number_to_text(cell)


def _map_cells(table: pd.DataFrame, function: Callable[[Any], Any]) -> pd.DataFrame:
    """Apply `function` to each cell, without the type inference of `DataFrame.map`."""
    rows = [[function(cell) for cell in cells] for cells in table.to_numpy()]
    return pd.DataFrame(rows, table.index, table.columns, dtype=object)


def _join_fields(
    prompts: pd.DataFrame, fields: pd.DataFrame, source: str, response_name: str
) -> pd.DataFrame:
    """Append the columns of `fields` that `prompts` lacks, matching rows by position."""
    for name in (RESPONSE_COLUMN, response_name):
        if list(fields).count(name) > 1:
            raise InputError(f"{source}: two columns are named {name}.")
    is_new = ~fields.columns.isin([*prompts, "messages"]) & ~fields.columns.duplicated()
    return prompts.join(fields.loc[:, is_new].reset_index(drop=True))
