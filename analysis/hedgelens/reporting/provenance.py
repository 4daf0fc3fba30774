"""The model, software and time that produced a study's records."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from hedgelens.cache.hashing import hash_json
from hedgelens.cache.stages import Record
from hedgelens.datasets.prompts import read_prompts
from hedgelens.inference.code_keys import get_behaviour_key
from hedgelens.inference.generation_records import GenerationRecord
from hedgelens.locations import get_template_directory
from hedgelens.reporting.markdown import Markdown
from hedgelens.reporting.numbers import format_count
from hedgelens.reporting.results import Results

_IDENTITY_KEYS = ("weights", "quant", "revision")


def describe_provenance(results: Results) -> dict[str, str]:
    """Return the rows of the report's provenance table: each item's text by its title."""
    records, metadata = results.records.values(), results.context.datasets.model.metadata
    manifests, shards = _list_manifests(records), _list_generation_manifests(records)
    items = {"Model": metadata["name"]}
    for key, value in metadata["identity"].items():
        if key in _IDENTITY_KEYS:
            items[key.capitalize()] = _format_identifier(value)
    if shards:
        exact_count = sum(shard.get("exact", False) for shard in shards)
        items["GGUF SHA-256"] = _format_identifier(metadata["gguf_sha256"])
        items["llama-cpp-python"] = _join_distinct(shard["build"]["llama_cpp"] for shard in shards)
        items["Backend"] = _join_distinct(
            f"{shard['build']['backend']}, {shard['machine']}" for shard in shards
        )
        items["Exact runs"] = f"{exact_count} of {len(shards)} shards"
    minutes = format_count(sum_computing_minutes(results), "minute")
    return items | {
        "Behaviour of the inference code": _format_identifier(get_behaviour_key()),
        "Libraries": _join_distinct(
            f"{name} {version}"
            for manifest in manifests
            for name, version in manifest["libraries"].items()
        ),
        "Seed": str(results.study.seed),
        "Computed on": _join_distinct(map(_get_creation_date, manifests)),
        "Computing time": f"{minutes}, {len(records)} results",
        "Hash of all results": _format_identifier(hash_results(results)),
    }


def uses_bundled_prompts(results: Results) -> bool:
    """Return whether any generated corpus has a prompt that comes with the package."""
    paths = (get_template_directory() / "paper" / "prompts").glob("*.csv")
    prompts = {prompt for corpus in results.pipeline.corpora for prompt in corpus.prompts["prompt"]}
    return any(not prompts.isdisjoint(read_prompts(path)["prompt"]) for path in paths)


def are_runs_exact(results: Results) -> bool:
    """Return whether the study has model runs, and all of them used the exact kernels."""
    shards = _list_generation_manifests(results.records.values())
    return bool(shards) and all(shard.get("exact") for shard in shards)


def list_processors(records: Iterable[Record]) -> set[str]:
    """Return llama.cpp's CPU feature string for each kind of processor that wrote `records`."""
    return {shard["build"]["features"] for shard in _list_generation_manifests(records)}


def hash_results(results: Results) -> str:
    """Return a hash of the names and contents of all records."""
    return hash_json(
        {name: record.get_identity()["content"] for name, record in results.records.items()}
    )


def sum_computing_minutes(results: Results) -> float:
    """Return the minutes that computing all records took. A shared input counts once."""
    seconds_by_entry: dict[str, float] = {}
    for record in results.records.values():
        seconds_by_entry.update(record.get_status().seconds)
    return sum(seconds_by_entry.values()) / 60


def find_last_computed_date(results: Results) -> str:
    """Return the ISO date of the newest record."""
    return max(map(_get_creation_date, _list_manifests(results.records.values())))


def _list_manifests(records: Iterable[Record]) -> list[Mapping[str, Any]]:
    return [entry.manifest for record in records for _, entry in record.list_entries()]


def _list_generation_manifests(records: Iterable[Record]) -> list[Mapping[str, Any]]:
    """Return the manifest of each shard of responses or rollouts in `records`."""
    return _list_manifests(record for record in records if isinstance(record, GenerationRecord))


def _get_creation_date(manifest: Mapping[str, Any]) -> str:
    return manifest["created"][:10]


def _join_distinct(values: Iterable[object]) -> str:
    return ", ".join(map(str, dict.fromkeys(values)))


def _format_identifier(text: str) -> str:
    """Return `text` as inline code, or as plain text if it has any punctuation."""
    return Markdown(f"`{text}`") if re.fullmatch(r"[\w-]+", text) else text
