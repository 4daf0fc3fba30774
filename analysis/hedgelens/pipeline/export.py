"""A result as a table that stands alone: with each row's prompt id and token, not only indices."""

import pandas as pd

from hedgelens.cache.stages import Input, Record, Stage
from hedgelens.errors import InputError
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.imported import ImportedCorpus
from hedgelens.inference.rollouts import Rollouts
from hedgelens.pipeline.pipeline import Pipeline
from hedgelens.pipeline.probe_stages import LabelStage
from hedgelens.pipeline.project_stages import ProjectStage
from hedgelens.pipeline.tables import flatten_result
from hedgelens.probing.tokens import add_token_columns, get_response_texts

_ROLLOUT_SPECS_TABLE = "forks"  # its name on the command line


def export_table(pipeline: Pipeline, name: str) -> pd.DataFrame:
    """Return the table `name`: a record's name, or RECORD/TABLE for a record with several."""
    record_name, _, table_name = name.partition("/")
    record = pipeline.get_record(record_name)
    if isinstance(record, Corpus | ImportedCorpus):
        responses = record.load()
        return responses.assign(response=get_response_texts(responses))
    tables = list_export_tables(record)
    if not tables:
        raise InputError(f"The result {record_name} holds no table or number to export.")
    if not table_name and len(tables) == 1:
        [table_name] = tables
    if table_name not in tables:
        names = ", ".join(f"{record_name}/{key}".rstrip("/") for key in tables)
        raise InputError(f"Name one of its tables: {names}.")
    table = tables[table_name]
    if isinstance(record, ProjectStage):  # its columns mean whatever its author chose
        return table if isinstance(table.index, pd.RangeIndex) else _move_index_to_columns(table)
    return _add_prompt_columns(table, record)


def list_export_tables(record: Record) -> dict[str, pd.DataFrame]:
    """Return the tables of `record` by the names that `export_table` takes."""
    if isinstance(record, Rollouts):
        tables = record.load()
        return {_ROLLOUT_SPECS_TABLE: tables.specs, "tokens": tables.tokens}
    return flatten_result(record.load())


def _move_index_to_columns(table: pd.DataFrame) -> pd.DataFrame:
    is_row_number = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
    return table.reset_index(drop=is_row_number, allow_duplicates=True)


def _add_prompt_columns(table: pd.DataFrame, record: Input) -> pd.DataFrame:
    """The column `sample` of a table that pools data sets names each row's data set."""
    if table.empty:
        return table
    if "sample" in table and (label_stages := _find_pooled_label_stages(record)):
        return pd.concat(
            _add_prompt_columns(table[table["sample"] == name], label_stage)
            for name, label_stage in label_stages.items()
        )
    if isinstance(record, Rollouts) and "fork" in table:
        table = table.join(record.load().specs[["response"]], on="fork")
    if "row" in table:
        labels = _find_nearest_input(record, LabelStage).load()
        rows = table["row"]
        table = table.assign(response=labels.row_responses[rows], anchor=labels.row_anchors[rows])
    if "response" in table:
        return add_token_columns(table, _find_nearest_input(record, Corpus, ImportedCorpus).load())
    return table


def _find_pooled_label_stages(record: Input) -> dict[str, LabelStage]:
    for argument in record.arguments.values() if isinstance(record, Stage) else ():
        if isinstance(argument, dict) and isinstance(next(iter(argument.values()), 0), LabelStage):
            return argument
    return {}


def _find_nearest_input(record: Input, *input_types: type[Input]) -> Input:
    """Search `record` and its inputs breadth first."""
    queue = [record]
    for node in queue:
        if isinstance(node, input_types):
            return node
        queue += node.list_inputs()
    raise LookupError(f"{record.name} has no input of the types {input_types}.")
