"""A model's architecture, dimensions and memory size, read without its weights."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hedgelens.models.control_tokens import SPECIAL_TOKENS_KEY

# The `struct` format of each scalar GGUF value type.
_SCALAR_FORMATS = dict(zip([0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12], "BbHhIif?Qqd", strict=True))
_STRING_TYPE, _ARRAY_TYPE = 8, 9
_MAX_VALUE_LENGTH = 2**28
_WEIGHTS_BY_FILE_TYPE = {0: "f32", 1: "f16", 7: "q8_0", 32: "bf16"}  # enum llama_ftype


class Conversion(NamedTuple):
    """The GGUF architecture and the weight type of a model that this package converts."""

    architecture: str
    weights: str


@dataclass(frozen=True)
class ModelShape:
    layer_count: int
    width: int
    kv_bytes_per_token: int  # of the KV cache, per token
    weight_bytes: int
    architecture: str  # its name in GGUF, such as "llama"
    converted_weights: str | None = field(default=None, compare=False)

    @property
    def conversion(self) -> Conversion | None:
        """What this package converted the model to, or None for a file from another converter."""
        if self.converted_weights is None:
            return None
        return Conversion(self.architecture, self.converted_weights)

    @classmethod
    def from_metadata(
        cls,
        architecture: str,
        metadata: Mapping[str, Any],
        weight_bytes: int,
        converted_weights: str | None,
    ) -> ModelShape:
        """Build from GGUF `metadata` without the architecture prefix. Values may be per layer."""
        layer_count, width = metadata["block_count"], metadata["embedding_length"]
        head_counts = np.asarray(metadata.get("attention.head_count", 0))
        default_head_width = width // max(head_counts.max(), 1)
        head_widths = np.asarray(metadata.get("attention.key_length", default_head_width))
        is_sliding = metadata.get("attention.sliding_window_pattern")
        if isinstance(is_sliding, list):
            sliding_head_width = metadata.get("attention.key_length_swa", head_widths)
            head_widths = np.where(is_sliding, sliding_head_width, head_widths)
        key_widths = np.asarray(metadata.get("attention.head_count_kv", head_counts)) * head_widths
        kv_bytes_per_token = int(4 * layer_count * key_widths.mean())
        return cls(
            layer_count, width, kv_bytes_per_token, weight_bytes, architecture, converted_weights
        )


def read_gguf_shape(read_bytes: Callable[[int], bytes], weight_bytes: int) -> ModelShape:
    """Return the shape in a GGUF header. Raise a ValueError if it is not a model's header.

    The gguf package is not used, since it needs the whole file and parses the vocabulary.
    """

    def read_scalar(format_code: str) -> Any:
        return struct.unpack(f"<{format_code}", read_bytes(struct.calcsize(format_code)))[0]

    def read_length() -> int:
        length = read_scalar("Q")
        if length > _MAX_VALUE_LENGTH:
            raise ValueError(f"its header has a value of length {length}")
        return length

    def read_value(value_type: int) -> Any:
        if value_type in _SCALAR_FORMATS:
            return read_scalar(_SCALAR_FORMATS[value_type])
        if value_type == _STRING_TYPE:
            return read_bytes(read_length()).decode(errors="replace")
        if value_type != _ARRAY_TYPE:
            raise ValueError(f"its header has the unknown value type {value_type}")
        element_type = read_scalar("I")
        if element_type == _ARRAY_TYPE:
            raise ValueError("its header has a nested array")
        return [read_value(element_type) for _ in range(read_length())]

    metadata: dict[str, Any] = {}
    try:
        if read_bytes(4) != b"GGUF":
            raise ValueError("it does not start with the magic bytes GGUF")
        _, _, field_count = map(read_scalar, "IQQ")
        for _ in range(field_count):
            key = read_value(_STRING_TYPE)
            has_dimensions = any(name.endswith(".block_count") for name in metadata)
            if key == "tokenizer.ggml.tokens" and has_dimensions:
                break
            metadata[key] = read_value(read_scalar("I"))
        architecture = metadata["general.architecture"]
        prefix = f"{architecture}."
        unprefixed = {key.removeprefix(prefix): value for key, value in metadata.items()}
        weights = None
        if SPECIAL_TOKENS_KEY in metadata:
            weights = _WEIGHTS_BY_FILE_TYPE.get(metadata.get("general.file_type", -1))
        return ModelShape.from_metadata(architecture, unprefixed, weight_bytes, weights)
    except struct.error:
        raise ValueError("it ends inside its header") from None
    except KeyError as error:
        raise ValueError(f"its header has no {error}") from None
