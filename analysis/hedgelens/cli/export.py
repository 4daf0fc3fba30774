from typing import Annotated

import typer

from hedgelens.cli.options import OutputFileOption, StudyArgument, write_output
lazy from hedgelens.api.studies import open_study
lazy from hedgelens.datasets.csv_output import format_csv
lazy from hedgelens.pipeline.export import export_table


def export_result(
    result: Annotated[str, typer.Argument(help="A name that `status` lists, or NAME/TABLE.")],
    study: StudyArgument = "main",
    output: OutputFileOption = None,
) -> None:
    """Write a result as CSV."""
    table = export_table(open_study(study, may_compute=False), result)
    write_output(format_csv(table).encode(), output)
