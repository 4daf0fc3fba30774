"""A table's rows as printed cells and as exported data."""

from typing import Any

import pandas as pd

from hedgelens.reporting.exhibits import TableRows
from hedgelens.reporting.markdown import Markdown, Table, format_pipe_table, strip_markdown
from hedgelens.reporting.numbers import format_estimate
from hedgelens.stats.estimates import Estimate

_MAX_PRINTED_ROWS = 100
_EXCERPT_ROWS = 20  # of a longer table


def tabulate(table_rows: TableRows) -> tuple[pd.DataFrame, Table]:
    """Return the exported data and the printed cells of `table_rows`.

    In the data an estimate is unrounded, and has its interval in two more columns.
    """
    rows = list(table_rows) or [{"": "There are none."}]
    header = list(dict.fromkeys(title for row in rows for title in row))
    cells = [[row.get(title, "") for title in header] for row in rows]
    is_text = [all(isinstance(cell, str) for cell in column) for column in zip(*cells, strict=True)]
    printed_cells = [[_format_cell(cell) for cell in row] for row in cells]
    return pd.DataFrame(map(_export_row, rows)), Table(header, printed_cells, is_text)


def format_table(rows: TableRows) -> Markdown:
    """Return all `rows` as a pipe table."""
    return Markdown(format_pipe_table(tabulate(rows)[1]))


def format_excerpt(table: Table) -> str:
    """Return `table` as a pipe table. A long one is cut to its first rows, with a note."""
    if len(table.rows) <= _MAX_PRINTED_ROWS:
        return format_pipe_table(table)
    excerpt = format_pipe_table(table._replace(rows=table.rows[:_EXCERPT_ROWS]))
    return (
        f"{excerpt}\n\nThese are the first {_EXCERPT_ROWS} of {len(table.rows):,} rows. "
        "The site's CSV file has all of them."
    )


def _format_cell(cell: Any) -> str:
    return cell if isinstance(cell, str) else format_estimate(cell)


def _export_row(row: Any) -> dict[str, Any]:
    columns: dict[str, Any] = {}
    for title, cell in row.items():
        if isinstance(cell, Estimate):
            columns |= {title: cell.value, f"{title}, low": cell.low, f"{title}, high": cell.high}
        elif isinstance(cell, Markdown):
            columns[title] = strip_markdown(cell)
        else:
            columns[title] = cell
    return columns
