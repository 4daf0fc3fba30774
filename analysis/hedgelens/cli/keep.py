from pathlib import Path
from typing import Annotated

import typer

lazy from hedgelens.cache.response_store import resolve_conflicts


def keep_shard(
    directory: Annotated[Path, typer.Argument(help="A cache entry of responses or rollouts.")],
) -> None:
    """Where stored responses or rollouts conflict, keep this directory's and discard the others."""
    print(f"Resolved {resolve_conflicts(directory)} conflicts.")
