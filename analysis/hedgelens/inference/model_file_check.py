"""Detection of cache entries that were generated from another file under a hub model's identity.

Version 0.3.0 took a partial snapshot for the whole repository when the hub's listing failed. It
could then convert a model without some of its files, or choose the wrong GGUF file. The identity
in the manifest is the same either way, but `gguf_sha256` is not.
"""

from hedgelens.cache.entries import ACTIVATIONS_NAMESPACE, TOKEN_NAMESPACES, Cache, CacheEntry
from hedgelens.errors import HedgelensError
from hedgelens.models.hub import ModelIdentity

# A field of a manifest's `model`, and part of a converted file's key. Absent up to 0.3.0.
SOURCE_VERSION_FIELD, SOURCE_VERSION = "source_version", 2


def find_unverified_entries(cache: Cache, identity: ModelIdentity) -> list[CacheEntry]:
    """Return the entries of the model `identity` whose file may come from a partial snapshot."""
    entries = [
        entry
        for namespace in (*TOKEN_NAMESPACES, ACTIVATIONS_NAMESPACE)
        for entry in cache.list_entries(namespace)
        if entry.manifest.get("model", {}).get("identity") == identity
    ]
    # Format 1 predates that fault, and its converters wrote other bytes for the same model.
    format_1_hashes = {_get_hash(entry) for entry in entries if entry.manifest["format"] == 1}
    return [
        entry
        for entry in entries
        if SOURCE_VERSION_FIELD not in entry.manifest["model"]
        and _get_hash(entry) not in format_1_hashes
    ]


def require_matching_file(entries: list[CacheEntry], model_name: str, expected_sha256: str) -> None:
    """Raise a HedgelensError that lists the `entries` whose file had another SHA-256."""
    mismatched = [entry for entry in entries if _get_hash(entry) != expected_sha256]
    if mismatched:
        directories = "".join(f"\n  {entry.path}" for entry in mismatched)
        raise HedgelensError(
            f"An earlier version generated cache entries for {model_name} from a GGUF file with "
            f"SHA-256 {_get_hash(mismatched[0])[:12]}; expected {expected_sha256[:12]}. It "
            "probably read an incomplete download, such as one without the chat template. Nothing "
            "was deleted. To generate them again, use another cache, or move these directories "
            f"out of this one:{directories}"
        )


def _get_hash(entry: CacheEntry) -> str:
    return entry.manifest["model"]["gguf_sha256"]
