"""Arguments, options and output handling that several commands share."""

import sys
from pathlib import Path
from typing import Annotated

import typer

StudyArgument = Annotated[
    str, typer.Argument(envvar="QUARTO_PROFILE", help="A name in paper/studies, or a TOML file.")
]
OutputFileOption = Annotated[Path | None, typer.Option("--output", "-o", help="A new file.")]
ThreadsOption = Annotated[
    int | None, typer.Option(help="CPU threads. By default HEDGELENS_THREADS, or all usable cores.")
]


def write_output(data: bytes, output: Path | None) -> None:
    """Write `data` to the file `output`, which must not exist, or to standard output if None."""
    if output is None:
        sys.stdout.buffer.write(data)
    else:
        with output.open("xb") as file:
            file.write(data)
