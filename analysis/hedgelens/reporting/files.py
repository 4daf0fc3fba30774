"""The directory of the site's generated files, and writing them."""

import os
from pathlib import Path

FIGURES_DIRECTORY = "figures"  # relative to `paper/`; ignored by git


def write_file(path: Path, content: bytes) -> None:
    """Write `content` to `path` atomically, since another render may be reading it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}")
    temporary_path.write_bytes(content)
    temporary_path.replace(path)
