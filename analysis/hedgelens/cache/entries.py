"""The cache on disk. An entry is a directory with a manifest, published by an atomic rename."""

import datetime
import errno
import functools
import json
import os
import platform
import re
import shutil
import tempfile
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock

from hedgelens.cache.hashing import compute_checksum, hash_json
from hedgelens.errors import HedgelensError
from hedgelens.progress import log_message

FORMAT_VERSION = 2
RESPONSES_NAMESPACE = "records/transcripts"
ROLLOUTS_NAMESPACE = "records/forks"
FORMAT_1_ROLLOUTS_NAMESPACE = "records/rollouts"  # written only in format 1
TOKEN_NAMESPACES = RESPONSES_NAMESPACE, FORMAT_1_ROLLOUTS_NAMESPACE, ROLLOUTS_NAMESPACE
ACTIVATIONS_NAMESPACE = "arrays/activations"
_KEY_PATTERN = re.compile("[0-9a-f]{20}")
_MANIFEST_FILE = "manifest.json"
_DATA_SUFFIXES = (".parquet", ".npy", ".f32")
_UNWRITABLE_ERRNOS = (
    *(errno.ENOSPC, errno.EDQUOT, errno.EFBIG),
    *(errno.EROFS, errno.EACCES, errno.ENOTDIR),
)
_RECORDED_LIBRARIES = ("numpy", "scipy", "scikit-learn", "pandas", "pyarrow")


class StaleError(HedgelensError):
    """The result `name` is missing, and the cache is not allowed to compute it."""

    def __init__(self, name: str) -> None:
        super().__init__(f"The result {name} is stale. Compute it with `hedgelens run`.")
        self.name = name


@dataclass
class CacheEntry:
    """A published cache entry: its directory and its parsed manifest."""

    path: Path
    manifest: dict[str, Any]

    def list_files(self) -> list[Path]:
        """Return the paths of the files that the manifest lists, and of the manifest."""
        names = [*self.manifest["checksums"], _MANIFEST_FILE]
        return [self.path / Path(name).name for name in names]

    def is_valid_in_namespace(self, namespace: str) -> bool:
        """Return whether the cache would write this entry to `namespace`, unlike a user's copy."""
        if "recipe" in self.manifest:
            return namespace.partition("/")[2] == self.manifest["recipe"]["name"]
        return namespace in (*TOKEN_NAMESPACES, ACTIVATIONS_NAMESPACE)

    def is_intact(self, files: Iterable[str] | None = None) -> bool:
        """Return whether the named `files`, by default all, exist and match their checksums."""
        checksums = self.manifest["checksums"]
        paths = (self.path / name for name in (checksums if files is None else files))
        return all(
            path.is_file() and compute_checksum(path) == checksums.get(path.name) for path in paths
        )


@dataclass
class PendingEntry:
    """An entry being written in the directory `path`. The writer sets `key` and `manifest`."""

    path: Path
    key: str = ""
    manifest: dict[str, Any] = field(default_factory=dict)


class Cache:
    """The entries under `root`, grouped in namespaces such as `records/transcripts`.

    If `may_compute` is false, a request for a missing result raises `StaleError`.
    """

    def __init__(self, root: Path, *, may_compute: bool = True) -> None:
        self.root = root
        self.may_compute = may_compute
        # Replaced, never cleared, so that a listing in another thread cannot put stale ones back.
        self._entries_by_namespace: dict[str, list[CacheEntry]] = {}
        self._parsed_entries: dict[str, tuple[tuple[int, ...], CacheEntry | None]] = {}
        self._lock_directory = root / "arrays" / ".locks"
        self._pending_directory = root / "arrays" / ".drafts"
        # By thread id: one for each lock that the thread holds, innermost last.
        self._scratch_directories: dict[int, list[Path]] = {}

    def list_namespaces(self) -> list[str]:
        """Return the names of the namespaces on disk, sorted."""
        directories = (
            path for kind in ("arrays", "records") for path in self.root.glob(f"{kind}/[!.]*/")
        )
        return sorted(path.relative_to(self.root).as_posix() for path in directories)

    def list_entries(self, namespace: str) -> list[CacheEntry]:
        """Return the entries of `namespace` that have a valid manifest, newest first."""
        entries_by_namespace = self._entries_by_namespace
        if namespace not in entries_by_namespace:
            candidates = map(self._read_entry, self._list_entry_directories(namespace))
            entries = [
                entry for entry in candidates if entry and entry.is_valid_in_namespace(namespace)
            ]
            entries.sort(key=lambda entry: entry.manifest["created"], reverse=True)
            entries_by_namespace[namespace] = entries
        return entries_by_namespace[namespace]

    def list_unreadable_entries(self, namespace: str) -> list[Path]:
        """Return the entry directories of `namespace` whose manifest is damaged or missing."""

        def has_cache_files(directory: Path) -> bool:
            return any(
                path.name == _MANIFEST_FILE or path.suffix in _DATA_SUFFIXES
                for path in directory.iterdir()
            )

        directories = self._list_entry_directories(namespace)
        unreadable_paths = (Path(path) for path in directories if not self._read_entry(path))
        return list(filter(has_cache_files, unreadable_paths))

    def _list_entry_directories(self, namespace: str) -> list[str]:
        """Return the paths as strings, which cost far less than a `Path` in a large cache."""
        try:
            with os.scandir(self.root / namespace) as items:
                return sorted(
                    item.path
                    for item in items
                    if _KEY_PATTERN.fullmatch(item.name) and item.is_dir()
                )
        except OSError:
            return []

    def _read_entry(self, directory: str) -> CacheEntry | None:
        """Return `read_entry(directory)`, memoized until the manifest's metadata changes."""
        try:
            stat = os.stat(f"{directory}/{_MANIFEST_FILE}")  # noqa: PTH116
        except OSError:
            return None
        signature = stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
        parsed_signature, entry = self._parsed_entries.get(directory, (None, None))
        if parsed_signature != signature or entry is None:
            entry = read_entry(Path(directory))
            self._parsed_entries[directory] = signature, entry
        return entry

    def find_entry(self, namespace: str, key: str) -> CacheEntry | None:
        """Return the entry `key` of `namespace`, or None if it is missing or damaged."""
        for entry in self.list_entries(namespace):
            if entry.path.name == key and entry.is_intact():
                return entry
        return None

    @contextmanager
    def acquire_compute_lock(self, name: str) -> Iterator[Path]:
        """Hold the interprocess lock of the result `name`, and yield an empty scratch directory.

        Look the result up again inside the block, since another process may have computed it.
        A result is always locked before its inputs, so two runs cannot deadlock.

        Raises:
            StaleError: If `may_compute` is false.
            HedgelensError: If the disk is full or read-only.
        """
        if not self.may_compute:
            raise StaleError(name)
        lock = FileLock(self._lock_directory / hash_json(name))
        scratch_directory = self._pending_directory / hash_json(name)
        held_directories = self._scratch_directories.setdefault(threading.get_ident(), [])
        held_directories.append(scratch_directory)
        try:
            try:
                lock.acquire(timeout=0)
            except TimeoutError:
                log_message(f"Waiting for another run that is computing {name}.")
                lock.acquire()
            self._entries_by_namespace = {}
            shutil.rmtree(scratch_directory, ignore_errors=True)  # left by a killed process
            scratch_directory.mkdir(parents=True)
            yield scratch_directory
            with suppress(OSError):  # the caller may have left files in it
                scratch_directory.rmdir()
        except OSError as error:
            if error.errno not in _UNWRITABLE_ERRNOS:
                raise
            raise HedgelensError(
                f"Cannot write {name} to the cache in {self.root}: {error.strerror}. What was "
                "finished is kept."
            ) from None
        finally:
            held_directories.pop()
            lock.release()

    @contextmanager
    def disable_computing(self) -> Iterator[None]:
        """Set `may_compute` to false within the block."""
        previous_value = self.may_compute
        self.may_compute = False
        try:
            yield
        finally:
            self.may_compute = previous_value

    def is_busy(self) -> bool:
        """Return whether any process holds a compute lock."""
        for path in self._lock_directory.glob("*"):
            try:
                with FileLock(path, timeout=0):
                    pass
            except TimeoutError:
                return True
        return False

    def list_pending_entries(self) -> list[Path]:
        """Return the paths of unpublished entries. Unless `is_busy()`, killed runs left them."""
        return sorted(self._pending_directory.glob("*/*"))

    @contextmanager
    def publish_entry(self, namespace: str) -> Iterator[PendingEntry]:
        """Yield an entry to fill, and publish it in `namespace` if the block completes.

        The caller must hold a compute lock.
        """
        start_time = time.perf_counter()
        lock_directory = self._scratch_directories[threading.get_ident()][-1]
        with tempfile.TemporaryDirectory(dir=lock_directory) as scratch_directory:
            pending = PendingEntry(Path(scratch_directory, "new"))
            pending.path.mkdir()
            yield pending
            _write_manifest(pending, time.perf_counter() - start_time)
            destination = self.root / namespace / pending.key
            destination.parent.mkdir(parents=True, exist_ok=True)
            replaced_files = []
            if destination.exists():
                replaced_directory = destination.rename(Path(scratch_directory, "replaced"))
                replaced_files = list(replaced_directory.iterdir())
            pending.path.rename(destination)
            for path in replaced_files:
                if not (destination / path.name).exists():  # the user added this file
                    path.rename(destination / path.name)
        self._entries_by_namespace = {}

    def remove_entry(self, namespace: str, entry: CacheEntry) -> None:
        """Delete the files that the manifest of `entry` lists, atomically if it has no others."""
        if set(entry.path.iterdir()) <= set(entry.list_files()):
            with self.acquire_compute_lock(f"removal from {namespace}") as scratch_directory:
                shutil.rmtree(entry.path.rename(scratch_directory / entry.path.name))
        else:
            for path in entry.list_files():
                path.unlink(missing_ok=True)
        self._entries_by_namespace = {}

    def import_entry(self, namespace: str, entry: CacheEntry) -> None:
        """Copy `entry` from another cache into `namespace`, replacing any entry with its key."""
        with self.acquire_compute_lock(namespace), self.publish_entry(namespace) as pending:
            pending.key, pending.manifest = entry.path.name, entry.manifest
            for name in entry.manifest["checksums"]:
                shutil.copyfile(entry.path / name, pending.path / name)


def read_entry(directory: Path) -> CacheEntry | None:
    """Return the entry in `directory`, or None if its manifest is missing or altered.

    Raises:
        HedgelensError: If the entry has a format newer than `FORMAT_VERSION`.
    """
    try:
        manifest = dict(json.loads((directory / _MANIFEST_FILE).read_bytes()))
        is_newer_format = manifest["format"] > FORMAT_VERSION
    except OSError, ValueError, TypeError, KeyError:
        return None
    if is_newer_format:
        raise HedgelensError(
            f"{directory} has cache format {manifest['format']}; expected at most "
            f"{FORMAT_VERSION}. Upgrade hedgelens."
        )
    stored_hash = manifest.pop("self", None)
    return CacheEntry(directory, manifest) if stored_hash == hash_json(manifest) else None


@functools.cache
def _read_library_versions() -> dict[str, str]:
    return {name: metadata.version(name) for name in _RECORDED_LIBRARIES}


def _write_manifest(pending: PendingEntry, seconds: float) -> None:
    manifest = {
        "format": FORMAT_VERSION,
        "created": datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds"),
        "seconds": round(seconds, 2),
        "machine": f"{platform.system()} {platform.machine()}",
        "libraries": {"python": platform.python_version(), **_read_library_versions()},
        **pending.manifest,
        "checksums": {path.name: compute_checksum(path) for path in sorted(pending.path.iterdir())},
    }
    text = json.dumps({**manifest, "self": hash_json(manifest)}, indent=1)
    (pending.path / _MANIFEST_FILE).write_text(text + "\n", encoding="utf-8")
