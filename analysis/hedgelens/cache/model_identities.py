"""What the cache records about models, so that keys can be computed without their files."""

import json
from typing import Any

from hedgelens.cache.entries import Cache
from hedgelens.errors import HedgelensError

_MODELS_FILE = "records/models.json"
_CONVERSIONS_FILE = "records/conversions.json"


def read_model_identities(cache: Cache) -> dict[str, dict[str, str]]:
    """Return the stored model identities, by study key."""
    return _read_table(cache, _MODELS_FILE)


def write_model_identity(cache: Cache, study_key: str, identity: dict[str, str]) -> None:
    """Store the `identity` of the model that the study `study_key` last ran."""
    _update_table(cache, _MODELS_FILE, study_key, identity)


def read_conversions(cache: Cache) -> dict[str, dict[str, str]]:
    """Return the architecture and weight type of each model, by the hash of its identity.

    The value is empty for a GGUF file from another converter.
    """
    return _read_table(cache, _CONVERSIONS_FILE)


def write_conversion(cache: Cache, identity_hash: str, conversion: dict[str, str]) -> None:
    """Store the `conversion` of the model whose identity has the hash `identity_hash`."""
    _update_table(cache, _CONVERSIONS_FILE, identity_hash, conversion)


def _read_table(cache: Cache, file_name: str) -> dict[str, Any]:
    path = cache.root / file_name
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except ValueError, TypeError:
        raise HedgelensError(
            f"{path} is damaged; expected a JSON object. Restore it, or delete it and run each "
            "study with its model."
        ) from None


def _update_table(cache: Cache, file_name: str, key: str, value: dict[str, str]) -> None:
    """Set `key` in the JSON object in `file_name`, with an atomic rename."""
    with cache.acquire_compute_lock(file_name) as scratch_directory:
        text = json.dumps(_read_table(cache, file_name) | {key: value}, indent=1, sort_keys=True)
        temporary_path = scratch_directory / "table.json"
        temporary_path.write_text(text + "\n", encoding="utf-8")
        (cache.root / file_name).parent.mkdir(exist_ok=True)
        temporary_path.replace(cache.root / file_name)
