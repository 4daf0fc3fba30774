from pathlib import Path
from typing import Annotated

import typer

from hedgelens.cli.options import StudyArgument
from hedgelens.errors import InputError
lazy from hedgelens.api.studies import load_results
lazy from hedgelens.reporting.contents import list_figures
lazy from hedgelens.reporting.pictures import render_picture, specify_chart


def draw_figure(
    name: Annotated[str | None, typer.Argument(help="With none, they are listed.")] = None,
    study: StudyArgument = "main",
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="SVG, PDF or PNG. By default NAME.svg.")
    ] = None,
) -> None:
    """Redraw one figure from the records, without Quarto."""
    results = load_results(study)
    figures = list_figures(results)
    if name is None:
        for exhibit in figures.values():
            title, _ = exhibit.format_caption(results)
            print(f"{exhibit.name:<14} {title}")
        return
    figure_name = name.removeprefix("fig-")
    if figure_name not in figures:
        raise InputError(f"This study has no figure {name!r}. `hedgelens figure` lists them.")
    output = output or Path(f"{figure_name}.svg")
    _, chart = figures[figure_name].build(results)
    output.write_bytes(render_picture(specify_chart(chart), output.suffix.lower()))
    print(output)
