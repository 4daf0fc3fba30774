"""The `hedgelens capture` command."""

from pathlib import Path
from typing import Annotated, Any

import typer

from hedgelens.cli.options import ThreadsOption
from hedgelens.locations import check_directory_is_empty
lazy import hedgelens
lazy from hedgelens.api.capturing import resolve_cache_directory


def capture_responses(
    model: Annotated[
        str, typer.Argument(help="A hub repo, REPO:QUANT, a .gguf file or a directory.")
    ],
    prompts: Annotated[Path, typer.Argument(help="Text, CSV, TSV, xlsx, JSON or Parquet.")],
    layer: Annotated[list[int], typer.Option(help="A layer to capture. Repeat it for more.")],
    output: Annotated[
        Path | None,
        typer.Option(
            "--output", "-o", help="A new directory for the responses, tokens and activations."
        ),
    ] = None,
    column: Annotated[str | None, typer.Option(help="The column that holds the prompts.")] = None,
    template: Annotated[
        str | None, typer.Option(help="A Jinja template that renders each prompt from fields.")
    ] = None,
    responses: Annotated[
        str | None, typer.Option(help="A column of responses to use instead of generating.")
    ] = None,
    max_tokens: int = 200,
    weights: str = "q8_0",
    revision: str | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    system: str | None = None,
    thinking: bool = False,
    max_thought_tokens: int = 1024,
    cache: Annotated[
        Path | None, typer.Option(help="By default the project's cache, or ./cache outside one.")
    ] = None,
    threads: ThreadsOption = None,
) -> None:
    """Generate responses to prompts, and cache their activations."""
    check_directory_is_empty(output)
    options: dict[str, Any] = {"weights": weights, "revision": revision, "cache": cache}
    options |= {"temperature": temperature, "seed": seed, "system": system, "thinking": thinking}
    options |= {"max_thought_tokens": max_thought_tokens, "responses": responses}
    table = hedgelens.read_prompts(prompts, column, template=template, responses=responses)
    run = hedgelens.capture(model, table, layer, max_tokens, threads=threads, **options)
    if output:
        run.save(output)
    counts = f"{len(run.prompts)} responses and {len(run.tokens)} tokens"
    print(f"{counts} are in {output or resolve_cache_directory(cache)}.")
