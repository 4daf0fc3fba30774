"""The GGUF file of a model, downloaded and converted once per user."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from hedgelens.errors import HedgelensError
from hedgelens.locations import get_user_cache_directory
from hedgelens.models.hub import ModelIdentity
from hedgelens.models.shapes import ModelShape
from hedgelens.models.sources import Source, read_file_shape
lazy from hedgelens.models.convert import convert_to_gguf


@dataclass(frozen=True)
class Footprint:
    """A model's shape, and the bytes still to download or convert, by destination path."""

    shape: ModelShape
    downloads: Mapping[Path, int] = field(default_factory=dict)
    conversions: Mapping[Path, int] = field(default_factory=dict)


def estimate_footprint(source: Source, identity: ModelIdentity, conversion_key: str) -> Footprint:
    """Return what `fetch_gguf_file` would download and write, without downloading weights."""
    converted_path = _get_converted_path(conversion_key)
    if converted_path.exists():
        return Footprint(read_file_shape(converted_path))
    shape = source.read_shape(identity)
    conversions = {converted_path: shape.weight_bytes} if source.needs_conversion(identity) else {}
    return Footprint(shape, source.get_pending_downloads(identity), conversions)


def fetch_gguf_file(source: Source, identity: ModelIdentity, conversion_key: str) -> Path:
    """Return the path of the model's GGUF file, downloading and converting it if necessary.

    `conversion_key` names the converted file, and must cover `identity` and the converter's source.
    """
    converted_path = _get_converted_path(conversion_key)
    with FileLock(converted_path.with_suffix(".lock")):
        if converted_path.exists():
            return converted_path
        model_path = source.fetch_model(identity)
        if model_path.is_file():
            return model_path
        try:
            with tempfile.TemporaryDirectory(dir=converted_path.parent) as temporary_directory:
                temporary_path = Path(temporary_directory, converted_path.name)
                convert_to_gguf(model_path, temporary_path, source.weights)
                source.fetch_model(identity)  # raises if the files changed during the conversion
                return temporary_path.replace(converted_path)
        except OSError as error:
            raise HedgelensError(
                f"Cannot convert {source.name} into {converted_path.parent}: {error}. Free disk "
                "space there, or set HEDGELENS_HOME to another directory."
            ) from None


def _get_converted_path(conversion_key: str) -> Path:
    return get_user_cache_directory("models") / f"{conversion_key}.gguf"
