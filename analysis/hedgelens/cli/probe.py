"""The `hedgelens probe` command."""

from pathlib import Path
from typing import Annotated

import typer

from hedgelens.cli.options import ThreadsOption
from hedgelens.errors import InputError
from hedgelens.locations import check_directory_is_empty
from hedgelens.threads import limit_threads
lazy import hedgelens
lazy from hedgelens.datasets.csv_output import format_csv
lazy from hedgelens.datasets.textfiles import read_words


def probe_directory(
    directory: Annotated[
        Path, typer.Argument(help="Activations, as `capture --output` writes them.")
    ],
    layer: Annotated[int | None, typer.Option(help="Needed if the directory has several.")] = None,
    words: Annotated[Path | None, typer.Option(help="A word list. By default the hedges.")] = None,
    pattern: Annotated[str | None, typer.Option(help="A regular expression.")] = None,
    spans: Annotated[
        Path | None,
        typer.Option(help="A table of id, start and end, or records with lists of spans."),
    ] = None,
    offsets: int = 30,
    apply: Annotated[
        str | None, typer.Option(help="Apply this saved probe, or `paper`, instead of fitting one.")
    ] = None,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="A new directory for the probe and its tables."),
    ] = None,
    threads: ThreadsOption = None,
) -> None:
    """Fit probes to an activation directory, and print their and the baseline's held-out AUC."""
    check_directory_is_empty(output)
    if apply and (words or pattern or layer is not None):
        raise InputError(
            "A saved probe has its own layer and labels, so --apply cannot be combined with "
            "--layer, --words or --pattern."
        )
    run = hedgelens.Run.from_folder(directory)
    with limit_threads(threads):
        if apply:
            result = hedgelens.load_probe(apply).apply(run, spans=spans)
        else:
            target_words = read_words(words) if words else None
            result = hedgelens.probe(
                run, layer, words=target_words, pattern=pattern, spans=spans, offsets=offsets
            )
    if output:
        output.mkdir(parents=True, exist_ok=True)
        result.save(output / "probe.npz")
        for name in ("curve", "diagonals", "events"):
            (output / f"{name}.csv").write_bytes(format_csv(getattr(result, name)).encode())
    print(result.curve.round(3).to_string(index=False))
