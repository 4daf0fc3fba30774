"""Model sources: a GGUF file, a directory of safetensors, or the Hugging Face hub."""

import contextlib
import hashlib
import json
import re
from dataclasses import dataclass
from pathlib import Path

from hedgelens.errors import InputError
from hedgelens.locations import get_user_cache_directory, write_text_atomically
from hedgelens.models import model_directory
from hedgelens.models.families import read_layout
from hedgelens.models.gguf_names import list_split_files
from hedgelens.models.hub import HubSource, ModelIdentity
from hedgelens.models.shapes import ModelShape, read_gguf_shape

_HUB_NAME_PATTERN = re.compile(r"(?P<repo>\w[\w.-]*/\w[\w.-]*)(:(?P<quant>[\w./-]+))?")
# Part of the cache format: the hashes of these files are a directory's identity.
_IDENTITY_GLOBS = (
    "config.json",
    "*token*.json",
    "tokenizer.model",
    "*.jinja",
    "model*.safetensors",
)


@dataclass(frozen=True)
class LocalSource:
    """A GGUF file, or a directory of safetensors to convert to the type `weights`."""

    path: Path
    weights: str
    is_pinned = False

    @property
    def name(self) -> str:
        return self.path.name

    def get_offline_identity(self) -> ModelIdentity | None:
        """Return the identity from the files' hashes, or None if `path` does not exist."""
        if self.path.is_dir():
            files = sorted({file for glob in _IDENTITY_GLOBS for file in self.path.glob(glob)})
            identity = {"sha256": _hash_files(files), "weights": self.weights}
            return identity | self._get_identity_overrides()
        if self.path.exists():
            return {"sha256": _hash_files(list_split_files(self.path))}
        return None

    def resolve_identity(self) -> ModelIdentity:
        if identity := self.get_offline_identity():
            return identity
        raise InputError(f"Model not found: there is no file or directory {self.path}.")

    def fetch_model(self, identity: ModelIdentity) -> Path:
        """Return `path`, after checking that its contents still have `identity`."""
        if self.resolve_identity() != identity:
            raise InputError(
                f"{self.path} has changed since this run began, and is now another model. Restore "
                "the original files, or restart the run."
            )
        return self.path

    def read_shape(self, identity: ModelIdentity) -> ModelShape:
        path = self.fetch_model(identity)
        return (
            read_layout(path).estimate_shape(self.weights)
            if path.is_dir()
            else read_file_shape(path)
        )

    def get_pending_downloads(self, identity: ModelIdentity) -> dict[Path, int]:
        return {}

    def needs_conversion(self, identity: ModelIdentity) -> bool:
        return self.path.is_dir()

    def _get_identity_overrides(self) -> ModelIdentity:
        """Return identity fields for the files outside `_IDENTITY_GLOBS` that change the model."""
        directory = self.path
        config = model_directory.read_json(directory / model_directory.CONFIG_FILE)
        read_layout(directory)
        weight_files = model_directory.list_weight_files(
            directory, (directory / model_directory.WEIGHTS_FILE).exists()
        )
        hashed_files = sorted(file.name for file in directory.glob("model*.safetensors"))
        defaults = {
            "ends": model_directory.parse_token_ids(config.get("eos_token_id")),
            "suppressed": [],
        }
        overrides = {}
        generation_settings = model_directory.read_generation_settings(directory)
        if generation_settings != defaults:
            overrides["generation"] = json.dumps(generation_settings)
        if weight_files != hashed_files:
            paths = [directory / filename for filename in weight_files]
            overrides["chosen"] = _hash_files([path for path in paths if path.exists()])
        return overrides


Source = LocalSource | HubSource


def find_source(name: str, revision: str | None, weights: str, base_directory: Path) -> Source:
    """Interpret `name` as a path relative to `base_directory` if that exists, else as a repo."""
    path = base_directory / Path(name).expanduser()
    match = _HUB_NAME_PATTERN.fullmatch(name)
    if not match or path.exists() or (name.lower().endswith(".gguf") and not match["quant"]):
        return LocalSource(path, weights)
    quant = match["quant"]
    return HubSource(match["repo"], revision, (quant or weights).lower(), bool(quant))


def read_file_shape(path: Path) -> ModelShape:
    """Return the shape of the model in the GGUF file at `path`."""
    try:
        with path.open("rb") as file:
            return read_gguf_shape(
                file.read, sum(part.stat().st_size for part in list_split_files(path))
            )
    except ValueError as error:
        raise InputError(
            f"Cannot load {path}: it is truncated, or no GGUF model ({error})."
        ) from None


def hash_file(path: Path) -> str:
    """Return the SHA-256 of `path`, memoized on disk until the file changes."""
    stat = path.stat()
    signature = (path.resolve(), stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
    memo_path = (
        get_user_cache_directory("hashes") / hashlib.sha256(repr(signature).encode()).hexdigest()
    )
    if memo_path.exists() and len(memoized_hash := memo_path.read_text()) == 64:
        return memoized_hash
    with path.open("rb") as file:
        sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    with contextlib.suppress(OSError):  # on a full disk, the file is hashed again next time
        write_text_atomically(memo_path, sha256)
    return sha256


def _hash_files(paths: list[Path]) -> str:
    hashes = [hash_file(path) for path in paths]
    return hashes[0] if len(hashes) == 1 else hashlib.sha256("".join(hashes).encode()).hexdigest()
