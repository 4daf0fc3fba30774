"""Models on the Hugging Face hub. A completely downloaded model needs no network."""

import contextlib
import fnmatch
import io
import re
from collections.abc import Callable
from pathlib import Path

from hedgelens.errors import InputError
from hedgelens.models import model_directory
from hedgelens.models.families import read_layout
from hedgelens.models.gguf_names import choose_gguf, is_model_file, is_unambiguous_choice
from hedgelens.models.hub_cache import RepoCache
from hedgelens.models.hub_client import HubClient, HubUnavailableError, Listing
from hedgelens.models.shapes import ModelShape, read_gguf_shape
from hedgelens.progress import log_message

ModelIdentity = dict[str, str]
_COMMIT_PATTERN = re.compile(r"[0-9a-f]{40}")
_GGUF_HEADER_BYTES = 2**25


class HubSource:
    """A repository's safetensors or, if `requires_gguf`, its GGUF file that `weights` names."""

    def __init__(self, name: str, revision: str | None, weights: str, requires_gguf: bool) -> None:
        self.name, self.revision, self.weights = name, revision, weights
        self._requires_gguf = requires_gguf
        self._client, self._cache = HubClient(name), RepoCache(name)
        self._listings: dict[str, Listing] = {}

    @property
    def is_pinned(self) -> bool:
        return bool(_COMMIT_PATTERN.fullmatch(self.revision or ""))

    def get_offline_identity(self) -> ModelIdentity | None:
        """Return the identity if `revision` is a commit, which needs no request."""
        return self._build_identity(str(self.revision)) if self.is_pinned else None

    def resolve_identity(self) -> ModelIdentity:
        """Resolve `revision` on the hub or, if that is unavailable, to a complete snapshot."""
        if identity := self.get_offline_identity():
            return identity
        try:
            commit, listing = self._client.fetch_listing(self.revision)
        except HubUnavailableError:
            for commit in self._cache.list_candidate_commits(self.revision):
                if local_listing := self._find_listing_of_complete_snapshot(commit):
                    log_message(f"The hub is unavailable. Using {self.name} at commit {commit}.")
                    self._listings[commit] = local_listing
                    return self._build_identity(commit)
            raise
        self._listings[commit] = listing
        self._cache.write_listing(commit, listing)
        self._cache.write_revision(self.revision, commit)
        return self._build_identity(commit)

    def fetch_model(self, identity: ModelIdentity) -> Path:
        """Download the missing files. Return a GGUF file, or a directory of safetensors."""
        commit = self._get_commit(identity)
        filenames = self._list_weight_files(commit)
        for filename in filenames:
            self._download_if_missing(commit, filename)
        directory = self._cache.get_snapshot_directory(commit)
        return directory / filenames[0] if filenames[0].endswith(".gguf") else directory

    def read_shape(self, identity: ModelIdentity) -> ModelShape:
        """Return the model's dimensions, without downloading its weights."""
        commit = self._get_commit(identity)
        if self.needs_conversion(identity):
            return read_layout(self._cache.get_snapshot_directory(commit)).estimate_shape(
                self.weights
            )
        filenames, listing = self._list_weight_files(commit), self._get_listing(commit)
        with self._open_header(commit, filenames[0]) as stream:
            try:
                return read_gguf_shape(stream.read, sum(listing[name] for name in filenames))
            except ValueError as error:
                raise InputError(
                    f"{filenames[0]} in {self.name} is not a GGUF model: {error}."
                ) from None

    def get_pending_downloads(self, identity: ModelIdentity) -> dict[Path, int]:
        """Return the size in bytes of each missing weight file, by its destination path."""
        commit = self._get_commit(identity)
        listing, directory = self._get_listing(commit), self._cache.get_snapshot_directory(commit)
        return {
            directory / filename: listing.get(filename, 0)
            for filename in self._list_weight_files(commit)
            if not (directory / filename).exists()
        }

    def needs_conversion(self, identity: ModelIdentity) -> bool:
        return not self._list_weight_files(self._get_commit(identity))[0].endswith(".gguf")

    def has_downloaded_weights(self, identity: ModelIdentity) -> bool:
        """Return whether the snapshot, complete or not, has weights that match this source."""
        commit = self._get_commit(identity)
        downloaded = self._cache.list_downloaded_files(commit)
        try:
            filenames = self._select_weight_files(commit, downloaded, lambda filename: None)
        except InputError:
            return False
        return downloaded.keys() >= set(filenames)

    def _build_identity(self, commit: str) -> ModelIdentity:
        weights_key = "quant" if self._requires_gguf else "weights"
        return {"repo": self.name, "revision": commit, weights_key: self.weights}

    def _get_commit(self, identity: ModelIdentity) -> str:
        if "revision" not in identity:  # recorded for a local directory named like a repository
            raise InputError(f"Model not found: there is no file or directory {self.name}.")
        return identity["revision"]

    def _list_weight_files(self, commit: str) -> list[str]:
        """Return the names of the weight files, downloading only the metadata files."""
        return self._select_weight_files(
            commit, self._get_listing(commit), lambda name: self._download_if_missing(commit, name)
        )

    def _select_weight_files(
        self, commit: str, listing: Listing, require_file: Callable[[str], None]
    ) -> list[str]:
        """Choose from `listing`, calling `require_file` for each metadata file that is needed."""
        has_safetensors = (
            model_directory.WEIGHTS_FILE in listing or model_directory.INDEX_FILE in listing
        )
        if self._requires_gguf or (not has_safetensors and any(map(is_model_file, listing))):
            return choose_gguf(self.name, self.weights, listing)
        directory = self._cache.get_snapshot_directory(commit)
        for pattern in model_directory.METADATA_GLOBS:
            if "token" in pattern:
                read_layout(directory)  # rejects an architecture before its tokenizer is fetched
            for filename in fnmatch.filter(listing, pattern):
                if "/" not in filename:
                    require_file(filename)
        return model_directory.list_weight_files(directory, model_directory.WEIGHTS_FILE in listing)

    def _get_listing(self, commit: str) -> Listing:
        """Return the listing of `commit`. A commit is immutable, so it is requested once."""
        if commit not in self._listings:
            self._listings[commit] = self._cache.read_listing(commit) or self._fetch_listing(commit)
        return self._listings[commit]

    def _fetch_listing(self, commit: str) -> Listing:
        try:
            _, listing = self._client.fetch_listing(commit)
        except HubUnavailableError as error:
            if local_listing := self._find_listing_of_complete_snapshot(commit):
                return local_listing
            if not self._cache.list_downloaded_files(commit):
                raise
            raise HubUnavailableError(
                f"{error} The snapshot in {self._cache.get_snapshot_directory(commit)} may be "
                "incomplete, so it is not used. If it is complete, pass its path (or that of its "
                "GGUF file) as the model."
            ) from None
        self._cache.write_listing(commit, listing)
        return listing

    def _find_listing_of_complete_snapshot(self, commit: str) -> Listing | None:
        """Return a listing if local evidence shows that no file of the model is missing."""
        downloaded = self._cache.list_downloaded_files(commit)
        stored_listing = self._cache.read_listing(commit)
        listing = stored_listing or downloaded
        required_files: list[str] = []
        with contextlib.suppress(InputError):
            weight_files = self._select_weight_files(commit, listing, required_files.append)
            if not downloaded.keys() >= {*required_files, *weight_files}:
                return None
            if stored_listing or self._is_independent_of_listing(commit, weight_files):
                return listing
        return None

    def _is_independent_of_listing(self, commit: str, weight_files: list[str]) -> bool:
        """Return whether the model is determined without knowing the repository's other files."""
        if weight_files[0].endswith(".gguf"):
            # Without `requires_gguf`, safetensors that are not downloaded would take precedence.
            return self._requires_gguf and is_unambiguous_choice(
                self.name, self.weights, weight_files
            )
        optional_files = model_directory.list_optional_files(
            self._cache.get_snapshot_directory(commit)
        )
        return all(self._cache.is_file_status_known(commit, name) for name in optional_files)

    def _download_if_missing(self, commit: str, filename: str) -> None:
        if not (self._cache.get_snapshot_directory(commit) / filename).exists():
            self._client.download_file(commit, filename)

    def _open_header(self, commit: str, filename: str) -> io.BufferedIOBase:
        """Open the downloaded file or, if it is missing, its first bytes on the hub."""
        path = self._cache.get_snapshot_directory(commit) / filename
        if path.exists():
            return path.open("rb")
        return io.BytesIO(self._client.fetch_file_prefix(commit, filename, _GGUF_HEADER_BYTES))
