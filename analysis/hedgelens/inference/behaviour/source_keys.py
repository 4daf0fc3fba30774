"""The inference code that the job does not fully execute, and that is therefore keyed by source."""

import ast
from fnmatch import fnmatchcase
from typing import NamedTuple

from hedgelens.cache.source_coverage import Coverage
from hedgelens.cache.source_modules import Symbol
from hedgelens.cache.source_units import Unit, UnitIndex
from hedgelens.inference.behaviour.parts import JOB_PARTS
from hedgelens.inference.code_keys import UNKEYED_MODULES, Part, list_inference_definitions
from hedgelens.locations import PACKAGE_DIRECTORY

# Code that is never keyed by source, by the reason that it cannot change a number. What the job
# executes of it still enters the output digests. Private names must not be listed.
EXCLUSIONS = {
    "It downloads a model, or determines its identity, which is in the key by value": (
        "inference.model_handle.ModelHandle.check_and_record_identity",
        "inference.model_handle.ModelHandle.footprint",
        "inference.model_handle.ModelHandle.has_been_run",
        "inference.model_handle.ModelHandle.identity",
        "inference.model_handle.ModelHandle.is_on_disk",
        "inference.model_handle.ModelHandle.load",
        "models.hub.*",
        "models.model_directory.list_optional_files",
        "models.sources.*",
    ),
    "It chooses devices, threads or memory, or describes the build": (
        "backend.bindings.*",
        "backend.build_info.*",
        "backend.devices.*",
        "backend.exactness.*",
        "backend.installer.*",
        "backend.loaded_model.pop_logged_error",
        "backend.native.*",
        "memory.*",
        "models.shapes.*",
        "models.families.Layout.estimate_shape",
        "models.weights.estimate_footprint",
        "threads.*",
    ),
    "It only refuses input": (
        "arguments.*",
        "backend.vocabulary.Vocabulary.has_token",
        "datasets.activations.alignment.check_alignment",
        "datasets.tables.limits.*",
        "datasets.template_sizes.*",
        "inference.corpus.Corpus.check_prompt_tokens",
        "inference.model_file_check.*",
        "inference.replay_audits.*",
        "inference.target_tokens.describe_unscorable_words",
    ),
    "It stores or copies files, whose checksums or content hashes are verified": (
        "cache.entries.*",
        "cache.hashing.compute_checksum",
        "cache.model_identities.*",
        "cache.response_store.*",
        "inference.format_1.*",
    ),
    "It describes a result to the scheduler or computes its key, and reads no rows": (
        "cache.stages.*",
        "cache.deferred.list_stored_inputs",
        "inference.model_handle.ModelHandle.architecture",
        "inference.model_handle.ModelHandle.layer_count",
        "*.compute_fingerprint",
        "*.find_exact_indices",
        "*.get_array_seconds",
        "*.get_identity",
        "*.get_run_keys",
        "*.get_signature",
        "*.get_source_inputs",
        "*.get_status",
        "*.list_directories",
        "*.list_entries",
        "*.list_inputs",
        "*.list_parts",
        "*.list_stored_inputs",
    ),
}


class SourceKeyedUnit(NamedTuple):
    """A function, a method or a regular expression that is keyed by its source."""

    name: str
    fingerprint: str
    gap_lines: list[int]


def find_source_keyed_units(coverage: Coverage) -> dict[str, list[SourceKeyedUnit]]:
    """Return, by part, the units that its roots reach and that have a gap in `coverage`.

    A part does not reach through the roots of another: a result that runs both holds both keys.
    """
    index = UnitIndex(PACKAGE_DIRECTORY, UNKEYED_MODULES)
    roots_by_part = {
        name: [_parse_root(root) for root in part.roots] for name, part in JOB_PARTS.items()
    }
    barriers = {root for roots in roots_by_part.values() for root in roots}
    roots_by_part[Part.OTHER_SOURCE] = [Symbol(*root) for root in list_inference_definitions()]
    units_by_part = {}
    for name, roots in roots_by_part.items():
        units = index.list_reachable_units(roots, barriers, is_excluded)
        units_by_part[name] = [
            SourceKeyedUnit(unit.name, index.fingerprint_unit(unit), gap_lines)
            for unit in units
            if (gap_lines := unit.find_gaps(coverage))
        ]
    return units_by_part


def is_excluded(unit: Unit) -> bool:
    """Return whether `unit` is in `EXCLUSIONS`, or only builds an exception."""
    if unit.symbol.name.endswith("Error"):
        return True
    return_annotation = getattr(unit.node, "returns", None)
    if return_annotation and ast.unparse(return_annotation).endswith("Error"):
        return True
    patterns = (pattern for patterns in EXCLUSIONS.values() for pattern in patterns)
    return any(fnmatchcase(unit.name, pattern) for pattern in patterns)


def _parse_root(dotted_name: str) -> Symbol:
    module, _, name = dotted_name.rpartition(".")
    return Symbol(f"{PACKAGE_DIRECTORY.name}.{module}", name)
