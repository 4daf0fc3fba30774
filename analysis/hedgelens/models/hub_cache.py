"""What is stored locally of one hub repository: snapshots, listings and resolved revisions.

A snapshot holds only the files that some program has downloaded, so it is never a listing.
"""

import contextlib
import json
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

lazy from huggingface_hub import constants, errors, get_cached_repo_tree, try_to_load_from_cache

from hedgelens.locations import get_user_cache_directory, write_text_atomically
from hedgelens.models.hub_client import Listing


@dataclass(frozen=True)
class RepoCache:
    repo_id: str

    def get_snapshot_directory(self, commit: str) -> Path:
        return self._repo_directory / "snapshots" / commit

    def list_downloaded_files(self, commit: str) -> Listing:
        """Return the sizes of the files in the snapshot of `commit`, which may be partial."""
        directory = self.get_snapshot_directory(commit)
        paths = (path for path in directory.rglob("*") if path.is_file())
        return {path.relative_to(directory).as_posix(): path.stat().st_size for path in paths}

    def is_file_status_known(self, commit: str, filename: str) -> bool:
        """Return whether `filename` is downloaded, or the hub has said that it does not exist."""
        return try_to_load_from_cache(self.repo_id, filename, revision=commit) is not None

    def read_listing(self, commit: str) -> Listing | None:
        """Return the listing of `commit` that this package or `snapshot_download` stored."""
        if listing := self._read_metadata(commit):
            return listing
        try:
            files = get_cached_repo_tree(self.repo_id, revision=commit)
        except errors.CachedRepoTreeNotFoundError:
            return None
        return {file.path: file.size for file in files}

    def write_listing(self, commit: str, listing: Listing) -> None:
        self._write_metadata(commit, listing)

    def write_revision(self, revision: str | None, commit: str) -> None:
        """Store that the branch or tag `revision` resolved to `commit`."""
        self._write_metadata(f"revision-{revision or 'main'}", {"commit": commit})

    def list_candidate_commits(self, revision: str | None) -> list[str]:
        """Return the commits that `revision` last resolved to; if None, then all, newest first."""
        commits = [*self._read_metadata(f"revision-{revision or 'main'}").values()]
        ref_file = self._repo_directory / "refs" / (revision or "main")
        if ref_file.is_file():
            commits.append(ref_file.read_text(encoding="utf-8").strip())
        if not revision:
            snapshots = self._repo_directory.glob("snapshots/*/")
            commits += [path.name for path in sorted(snapshots, key=lambda p: -p.stat().st_mtime)]
        return commits

    @property
    def _repo_directory(self) -> Path:
        return Path(constants.HF_HUB_CACHE, f"models--{self.repo_id.replace('/', '--')}")

    def _get_metadata_paths(self, key: str) -> list[Path]:
        """Return two copies: the user cache may be deleted, and the hub cache may be read-only."""
        filename = f"{quote(key, safe='')}.json"
        return [
            get_user_cache_directory("listings") / f"{self.repo_id.replace('/', '--')}--{filename}",
            self._repo_directory / "hedgelens" / filename,
        ]

    def _read_metadata(self, key: str) -> dict:
        for path in self._get_metadata_paths(key):
            with contextlib.suppress(OSError, ValueError, TypeError):  # missing or corrupt
                return dict(json.loads(path.read_bytes()))
        return {}

    def _write_metadata(self, key: str, metadata: dict) -> None:
        with contextlib.suppress(OSError):  # `scan_cache_dir` rejects a repository without it
            (self._repo_directory / "snapshots").mkdir(parents=True, exist_ok=True)
        for path in self._get_metadata_paths(key):
            with contextlib.suppress(OSError):  # the hub can be asked again
                path.parent.mkdir(exist_ok=True)
                write_text_atomically(path, json.dumps(metadata))
