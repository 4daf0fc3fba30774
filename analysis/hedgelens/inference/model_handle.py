"""A handle to a model: described from the cache's records where possible, loaded only to run."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from hedgelens.cache import model_identities
from hedgelens.cache.entries import RESPONSES_NAMESPACE, Cache, CacheEntry, StaleError
from hedgelens.cache.hashing import hash_json
from hedgelens.config.settings import ModelSettings
from hedgelens.errors import HedgelensError, InputError
from hedgelens.inference.code_keys import (
    Part,
    fingerprint_converter,
    get_part_keys,
    get_sublayer_part,
    list_model_parts,
)
from hedgelens.inference.model_file_check import (
    SOURCE_VERSION,
    SOURCE_VERSION_FIELD,
    find_unverified_entries,
    require_matching_file,
)
from hedgelens.inference.resident_models import use_resident_model
from hedgelens.models.hub import HubSource, ModelIdentity
from hedgelens.models.hub_client import HubUnavailableError
from hedgelens.models.shapes import Conversion
from hedgelens.models.sources import find_source, hash_file
from hedgelens.models.weights import Footprint, estimate_footprint, fetch_gguf_file
from hedgelens.progress import log_once
lazy from hedgelens.backend.build_info import describe_build
lazy from hedgelens.backend.loaded_model import Model


class AmbiguousModelError(InputError):
    def __init__(self, name: str, candidates: list[ModelIdentity]) -> None:
        super().__init__(
            f"This cache has run {len(candidates)} models named {name}, and does not record which "
            "one this study uses. Run it once with the model's file present, or set its revision."
        )
        self.candidates = candidates


class ModelHandle:
    """The model that `settings` names, with local paths relative to `base_directory`.

    The cache stores the last identity used for each `study_id`. `before_load` is called before
    each load, and may raise to prevent it.
    """

    def __init__(
        self,
        settings: ModelSettings,
        base_directory: Path,
        cache: Cache,
        study_id: str = "",
        before_load: Callable[[], None] = lambda: None,
    ) -> None:
        self._source = find_source(
            settings.name, settings.revision, settings.weights, base_directory
        )
        self._settings_hash = hash_json(settings.model_dump())  # a manifest must hold no local path
        self._last_used_key = f"{self._settings_hash}-{hash_json(study_id)}"
        self._cache = cache
        self.name = self._source.name
        self._before_load = before_load
        self._gguf_sha256: str | None = None  # set once the cache's entries are checked against it

    @cached_property
    def identity(self) -> ModelIdentity:
        """An unpinned repo stays at the revision first run, and an absent file at its last hash."""
        if identity := self._source.get_offline_identity() or self._read_last_identity():
            return identity
        candidates = self._find_recorded_identities()
        if len(candidates) > 1:
            raise AmbiguousModelError(self.name, candidates)
        if candidates:
            return candidates[0]
        return self._source.resolve_identity()

    def has_been_run(self) -> bool:
        """Return whether the cache holds responses of this model. The hub is not contacted."""
        is_identity_known = bool(
            self._source.get_offline_identity()
            or self._read_last_identity()
            or self._find_recorded_identities()
        )
        return is_identity_known and self._find_recorded_metadata() is not None

    def is_on_disk(self) -> bool:
        """Return whether `load` would find this model's weights without a download."""
        if isinstance(self._source, HubSource):
            return self._source.has_downloaded_weights(self.identity)
        return self._source.get_offline_identity() == self.identity

    def check_and_record_identity(self) -> None:
        """Check the cache's entries for this model, and store `identity` as the last one used.

        The stored identity is needed when the model's file is absent, as it is in a clone.
        """
        last_identity = self._read_last_identity()
        if not self._cache.may_compute:
            return
        self._check_entries_if_downloaded()
        if not self._source.is_pinned and last_identity != self.identity:
            try:
                model_identities.write_model_identity(
                    self._cache, self._last_used_key, self.identity
                )
            except HedgelensError:  # a read-only cache is usable if the identity is unambiguous
                if last_identity or self._find_recorded_identities() != [self.identity]:
                    raise

    @cached_property
    def metadata(self) -> dict[str, Any]:
        """The `model` field of a manifest: from the cache, or else from the loaded model."""
        if metadata := self._find_recorded_metadata():
            return metadata
        if not self._cache.may_compute:
            raise StaleError(f"a first run of {self.name}")
        with self.load() as model:
            return self.build_manifest(model)["model"]

    @cached_property
    def layer_count(self) -> int:
        """The number of layers, determined without the weights."""
        if metadata := self._find_recorded_metadata():
            return metadata["layers"]
        return self.footprint.shape.layer_count

    @cached_property
    def architecture(self) -> str:
        """The GGUF architecture name, determined without the weights."""
        if metadata := self._find_recorded_metadata():
            return metadata["architecture"]
        return self.footprint.shape.architecture

    def get_run_keys(self, parts: Iterable[str], *, has_sublayers: bool = False) -> dict[str, str]:
        """Return the keys of `parts`, and of this model's architecture, weights and tokenizer.

        Those three are read from the model's header once, and then from the cache's record. If
        neither is available, no run of the model is stored, and all inference source is the key.
        """
        identity_hash = hash_json(self.identity)
        conversions = model_identities.read_conversions(self._cache)
        may_download = self._cache.may_compute and isinstance(self._source, HubSource)
        if identity_hash in conversions:
            fields = conversions[identity_hash]
            conversion = Conversion(**fields) if fields else None
        elif may_download or self.is_on_disk():
            conversion = self.footprint.shape.conversion
            self._record_conversion(conversion)
        else:
            return get_part_keys([*parts, Part.DECODER, "unknown-model"])
        sublayer_parts = [get_sublayer_part(conversion)] if has_sublayers else []
        return get_part_keys([*parts, *list_model_parts(conversion), *sublayer_parts])

    @contextmanager
    def load(self) -> Iterator[Model]:
        """Download, convert and load the model, unless it is still loaded from an earlier call."""
        self._before_load()
        path = self._fetch_gguf_file()
        with use_resident_model(path, Model) as model:
            self._check_entries(path)
            self._fetch_gguf_file()  # raises if a local file changed during the load
            log_once(f"Running {self.name} on {model.placement}.")
            yield model

    @cached_property
    def footprint(self) -> Footprint:
        return estimate_footprint(self._source, self.identity, self._conversion_key)

    def build_manifest(self, model: Model) -> dict[str, Any]:
        """Return the manifest fields that describe the loaded `model` and the llama.cpp build."""
        metadata = {
            "name": self.name,
            "reference": self._settings_hash,
            "identity": self.identity,
            "gguf_sha256": self._gguf_sha256,
            SOURCE_VERSION_FIELD: SOURCE_VERSION,
            "architecture": model.architecture,
            "layers": model.layer_count,
            "width": model.width,
        }
        return {"model": metadata, "build": describe_build(model)}

    @property
    def _conversion_key(self) -> str:
        return hash_json([self.identity, fingerprint_converter(), SOURCE_VERSION])

    def _record_conversion(self, conversion: Conversion | None) -> None:
        fields = conversion._asdict() if conversion else {}
        if self._cache.may_compute:
            with suppress(HedgelensError):  # on a read-only disk, the header is read each time
                model_identities.write_conversion(self._cache, hash_json(self.identity), fields)

    def _fetch_gguf_file(self) -> Path:
        return fetch_gguf_file(self._source, self.identity, self._conversion_key)

    def _find_unverified_entries(self) -> list[CacheEntry]:
        if "repo" not in self.identity:  # a local model's identity is the hash of its files
            return []
        return find_unverified_entries(self._cache, self.identity)

    def _check_entries(self, gguf_path: Path) -> None:
        sha256 = hash_file(gguf_path)
        require_matching_file(self._find_unverified_entries(), self.name, sha256)
        self._gguf_sha256 = sha256

    def _check_entries_if_downloaded(self) -> None:
        """Check the entries of a run that loaded no model, unless its weights are absent."""
        if self._gguf_sha256 or not isinstance(self._source, HubSource):
            return
        if self._find_unverified_entries() and self._source.has_downloaded_weights(self.identity):
            try:
                self._check_entries(self._fetch_gguf_file())
            except HubUnavailableError as error:
                log_once(
                    f"The cached responses of {self.name} may come from an incomplete download, "
                    f"and cannot be checked now. {error}"
                )

    def _read_last_identity(self) -> ModelIdentity | None:
        return model_identities.read_model_identities(self._cache).get(self._last_used_key)

    def _list_recorded_metadata(self) -> list[dict[str, Any]]:
        return [entry.manifest["model"] for entry in self._cache.list_entries(RESPONSES_NAMESPACE)]

    def _find_recorded_metadata(self) -> dict[str, Any] | None:
        for metadata in self._list_recorded_metadata():
            if metadata["identity"] == self.identity:
                return metadata
        return None

    def _find_recorded_identities(self) -> list[ModelIdentity]:
        """Return the distinct identities that any study has run with these settings."""
        identities = [
            metadata["identity"]
            for metadata in self._list_recorded_metadata()
            if metadata["reference"] == self._settings_hash
        ]
        for key, identity in model_identities.read_model_identities(self._cache).items():
            if key.startswith(self._settings_hash):
                identities.append(identity)
        return list({hash_json(identity): identity for identity in identities}.values())
