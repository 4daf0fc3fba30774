"""Paths that belong to no study, and file system helpers."""

import os
import tempfile
from pathlib import Path

import platformdirs

from hedgelens.errors import InputError

PACKAGE_DIRECTORY = Path(__file__).parent


def get_native_directory() -> Path:
    """Return `native/`, which is beside `analysis/` in a checkout and inside an installed wheel."""
    packaged_directory = PACKAGE_DIRECTORY / "native"
    return (
        packaged_directory
        if packaged_directory.is_dir()
        else PACKAGE_DIRECTORY.parents[1] / "native"
    )


def get_template_directory() -> Path:
    """Return the directory that contains `paper/`: the checkout, or the copy in a wheel."""
    packaged_directory = PACKAGE_DIRECTORY / "template"
    return packaged_directory if packaged_directory.is_dir() else PACKAGE_DIRECTORY.parents[1]


def get_user_cache_directory(name: str) -> Path:
    """Create and return the subdirectory `name` of the cache that all of a user's studies share."""
    root = Path(os.environ.get("HEDGELENS_HOME") or platformdirs.user_cache_dir("hedgelens"))
    directory = root / name
    directory.mkdir(parents=True, exist_ok=True)
    return directory


def write_text_atomically(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, so that no other process reads a partial file."""
    with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False, encoding="utf-8") as file:
        file.write(text)
    Path(file.name).replace(path)


def check_directory_is_empty(directory: Path | None) -> None:
    """Raise `InputError` if `directory` is a file or has any entry. `None` passes."""
    if directory and directory.exists() and (directory.is_file() or any(directory.iterdir())):
        raise InputError(f"{directory} is not empty.")
