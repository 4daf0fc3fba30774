"""Hashes of values and files."""

import functools
import hashlib
import json
from pathlib import Path


def hash_json(value: object) -> str:
    """Return the first 20 hex digits of the SHA-256 of the JSON `value`, with its keys sorted."""
    text = json.dumps(value, sort_keys=True, separators=(",", ":"), allow_nan=False)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def derive_seed(*parts: object) -> int:
    """Return a 60-bit random seed that is determined by the JSON values `parts`."""
    return int(hash_json(parts)[:15], 16)


def compute_checksum(path: Path) -> str:
    """Return the SHA-256 of the file `path`. It is memoized until the file's metadata changes."""
    stat = path.stat()
    return _hash_file(path, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@functools.lru_cache(maxsize=8192)
def _hash_file(path: Path, *file_metadata: int) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
