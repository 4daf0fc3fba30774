"""How the package's converter and inference code enter cache keys.

`behaviour.json` has a key for each part of the job in `hedgelens.inference.behaviour`. A result's
key holds the keys of the parts that it uses. Nothing here loads a model or imports `llama_cpp`.
"""

import enum
import functools
import json
from collections.abc import Iterable

from hedgelens.cache.hashing import hash_json
from hedgelens.cache.native_source import fingerprint_native_source
from hedgelens.cache.source import SourceIndex
from hedgelens.locations import PACKAGE_DIRECTORY, get_native_directory
from hedgelens.models.shapes import Conversion

INERT_MODULES = ("errors", "locations", "progress")
SOURCE_INDEX = SourceIndex(PACKAGE_DIRECTORY, inert=INERT_MODULES)
BEHAVIOUR_FILE = PACKAGE_DIRECTORY / "inference" / "behaviour.json"
# These modules transfer files, manage memory, compute keys or define the job, and no result.
UNKEYED_MODULES = (
    *INERT_MODULES,
    "inference.behaviour",
    "inference.code_keys",
    "inference.resident_models",
    "models.hub_cache",
    "models.hub_client",
    "models.random_models",
)
EXACT_WEIGHTS = "q8_0"
_INFERENCE_INDEX = SourceIndex(
    PACKAGE_DIRECTORY, inert=UNKEYED_MODULES, local_name_readers=["datasets.sandbox"]
)


class Part(enum.StrEnum):
    """The parts of the job, other than those of one architecture or weight type."""

    DECODER = "decoder"
    GENERATION = "request/generation"
    GIVEN_RESPONSES = "request/given-responses"
    REASONING = "request/reasoning"
    SCORES = "request/scores"
    TEACHER_FORCING = "request/teacher-forcing"
    PROMPTS = "request/prompts"
    ROLLOUTS = "request/rollouts"
    BRANCHES = "request/branches"
    EDITS = "request/edits"
    PATCHING = "request/patching"
    STEERING = "request/steering"
    POSITION_PATCHING = "request/position-patching"
    TOP_TOKENS = "request/top-tokens"
    IMPORTED = "request/imported"
    CONVERTED_TOKENIZER = "tokenizer/converted"
    GGUF_TOKENIZER = "tokenizer/gguf"
    NATIVE_SOURCE = "source/native"
    OTHER_SOURCE = "source/other"


def list_model_parts(conversion: Conversion | None) -> list[str]:
    """Return the parts that every run of a model uses.

    `conversion` is None for a GGUF file from another converter. Such a file may need kernels that
    the job never executes, and only the kernels of `EXACT_WEIGHTS` have a reproducible digest. All
    other models are therefore also keyed by the native source.
    """
    if conversion is None:
        return [Part.DECODER, Part.GGUF_TOKENIZER, Part.NATIVE_SOURCE]
    parts = [
        Part.DECODER,
        Part.CONVERTED_TOKENIZER,
        f"architecture/{conversion.architecture}",
        f"weights/{conversion.weights}",
    ]
    return parts if conversion.weights == EXACT_WEIGHTS else [*parts, Part.NATIVE_SOURCE]


def get_sublayer_part(conversion: Conversion | None) -> str:
    """Return the part that a model's sublayer activations use in addition."""
    return f"sublayers/{conversion.architecture if conversion else 'gguf'}"


def get_part_keys(parts: Iterable[str]) -> dict[str, str]:
    """Return the key of each of `parts`.

    If `behaviour.json` was written for other source, or lacks a part, that key is the fingerprint
    of all inference source instead.
    """
    checked_keys = _read_checked_keys()
    unchecked_key = f"unchecked-{fingerprint_inference_source()}"
    return {str(part): checked_keys.get(part, unchecked_key) for part in sorted(parts)}


def get_behaviour_key() -> str:
    """Return one key for all parts, which any change of behaviour changes."""
    if checked_keys := _read_checked_keys():
        return hash_json(checked_keys)
    return f"unchecked-{fingerprint_inference_source()}"


@functools.cache
def fingerprint_converter() -> str:
    """Return the fingerprint of the code that converts a checkpoint to GGUF."""
    return _INFERENCE_INDEX.fingerprint(("hedgelens.models.convert", "convert_to_gguf"))


@functools.cache
def fingerprint_inference_source() -> str:
    """Return the fingerprint of all Python and native code between a model file and a stage."""
    python_fingerprint = _INFERENCE_INDEX.fingerprint(*list_inference_definitions())
    return hash_json([python_fingerprint, fingerprint_native_source(get_native_directory())])


def list_inference_definitions() -> list[tuple[str, str]]:
    """Return a `(module, name)` pair for each public function and class of the inference code."""
    definitions = _INFERENCE_INDEX.list_definitions("models", "backend", "inference")
    return [
        (module, name)
        for module, name in definitions
        if module.removeprefix("hedgelens.") not in UNKEYED_MODULES
        and name[0].isalpha()
        and not name.isupper()
    ]


@functools.cache
def _read_checked_keys() -> dict[str, str]:
    """Return the key of each part, or none if `behaviour.json` was written for other source."""
    table = json.loads(BEHAVIOUR_FILE.read_bytes())
    if table.get("source") != fingerprint_inference_source():
        return {}
    return {part: hash_json(digests) for part, digests in table["parts"].items()}
