"""The architectures that the converter supports: their GGUF metadata and their tensors."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hedgelens.errors import InputError
from hedgelens.models.model_directory import CONFIG_FILE, Config, build_unsupported_error, read_json
from hedgelens.models.shapes import ModelShape

# The defaults of transformers for each Llama-like `model_type`, where they differ among them.
_LLAMA_LIKE_DEFAULTS: dict[str, Config] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {
        "max_position_embeddings": 131_072,
        "sliding_window": 4096,
        "num_key_value_heads": 8,
    },
    "qwen2": {"max_position_embeddings": 32_768, "sliding_window": 4096},
    "qwen3": {"max_position_embeddings": 32_768, "sliding_window": 4096, "head_dim": 128},
    "smollm3": {
        "max_position_embeddings": 32_768,
        "sliding_window": None,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    },
}
_SMOLLM3_NO_ROPE_INTERVAL = 4  # llama.cpp hard-codes no rotary embedding in every fourth layer
_BYTES_PER_WEIGHT = {"q8_0": 34 / 32, "bf16": 2, "f16": 2, "f32": 4}


class TensorSpec(NamedTuple):
    source_name: str  # in transformers, without the base model's prefix
    gguf_name: str
    shape: tuple[int, ...]  # in the GGUF file
    transposed: bool = False
    # If nonzero, the head width: transformers rotates a head's halves, llama.cpp adjacent pairs.
    rotary_width: int = 0

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.shape[::-1] if self.transposed else self.shape


@dataclass(frozen=True)
class Layout:
    architecture: str
    metadata: dict[str, Any]  # GGUF metadata, without the architecture prefix
    tensors: list[TensorSpec]  # the token embedding first, and without the output matrix
    has_tied_embeddings: bool
    constants: dict[str, np.ndarray]  # tensors that are computed from the config

    @property
    def vocabulary_size(self) -> int:
        return self.tensors[0].shape[0]

    @property
    def output_tensor(self) -> TensorSpec:
        return TensorSpec("lm_head.weight", "output.weight", self.tensors[0].shape)

    def list_required_tensors(self) -> list[TensorSpec]:
        """Return `tensors`, and the output matrix unless it is tied to the embedding."""
        if self.has_tied_embeddings:
            return self.tensors
        return [*self.tensors, self.output_tensor]

    def estimate_shape(self, weights: str) -> ModelShape:
        """Return the model's shape after conversion to the weight type `weights`."""
        weight_count = sum(int(np.prod(tensor.shape)) for tensor in self.list_required_tensors())
        return ModelShape.from_metadata(
            self.architecture,
            self.metadata,
            int(weight_count * _BYTES_PER_WEIGHT[weights]),
            weights,
        )


def read_layout(directory: Path) -> Layout:
    """Return the layout from config.json alone, so a model is rejected before its download."""
    if (directory / "adapter_config.json").exists():
        raise build_unsupported_error("an adapter that is not merged into its weights")
    config = read_json(directory / CONFIG_FILE, required=True)
    model_type = config.get("model_type")
    supported_types = (*_LLAMA_LIKE_DEFAULTS, "gpt2")
    if model_type not in supported_types:
        raise build_unsupported_error(
            f"the architecture {model_type}, which is not one of {', '.join(supported_types)}"
        )
    if config.get("quantization_config"):
        raise build_unsupported_error("a quantization_config")
    try:
        if model_type == "gpt2":
            return _build_gpt2_layout(config)
        return _build_llama_like_layout(model_type, _LLAMA_LIKE_DEFAULTS[model_type] | config)
    except (KeyError, TypeError, ZeroDivisionError) as error:
        raise InputError(
            f"{directory / CONFIG_FILE} has a missing or invalid setting: {error}"
        ) from None


def _require_values(config: Config, **supported_values: object) -> None:
    """Reject a `config` that sets a key of `supported_values` to another value."""
    for key, supported_value in supported_values.items():
        if config.get(key, supported_value) != supported_value:
            raise build_unsupported_error(f"{key} = {config[key]} (expected {supported_value})")


def _build_linear_specs(
    source_name: str, gguf_name: str, shape: tuple[int, int], has_bias: bool, **options: Any
) -> list[TensorSpec]:
    weight = TensorSpec(f"{source_name}.weight", f"{gguf_name}.weight", shape, **options)
    bias = TensorSpec(
        f"{source_name}.bias", f"{gguf_name}.bias", shape[:1], rotary_width=weight.rotary_width
    )
    return [weight, bias] if has_bias else [weight]


def _build_norm_specs(
    source_name: str, gguf_name: str, width: int, has_bias: bool = False
) -> list[TensorSpec]:
    suffixes = ("weight", "bias") if has_bias else ("weight",)
    return [
        TensorSpec(f"{source_name}.{suffix}", f"{gguf_name}.{suffix}", (width,))
        for suffix in suffixes
    ]


def _build_llama_like_layout(model_type: str, config: Config) -> Layout:
    architecture = "llama" if model_type == "mistral" else model_type
    width, head_count = config["hidden_size"], config["num_attention_heads"]
    head_width = config.get("head_dim") or width // head_count
    rope = _get_rope_parameters(config)
    rope_type = rope.get("rope_type") or rope.get("type") or "default"
    _require_values(config, hidden_act="silu")
    _require_values(rope, partial_rotary_factor=1)
    constants = {}
    if architecture == "llama" and rope_type == "llama3":
        constants["rope_freqs.weight"] = _compute_llama3_rope_divisors(rope, head_width)
    else:
        _require_values({"rope_type": rope_type}, rope_type="default")
    if model_type == "qwen2":
        _require_values({"head_dim": head_width}, head_dim=width // head_count)
    if model_type == "qwen3":
        _require_values(config, attention_bias=False)
    if model_type == "smollm3":
        _require_values(config, attention_bias=False, mlp_bias=False)
        _require_smollm3_rope_pattern(config)

    metadata = {
        "block_count": config["num_hidden_layers"],
        "context_length": _get_context_length(model_type, config),
        "embedding_length": width,
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": head_count,
        "attention.head_count_kv": config.get("num_key_value_heads") or head_count,
        "attention.key_length": head_width,
        "attention.value_length": head_width,
        "attention.layer_norm_rms_epsilon": float(config.get("rms_norm_eps", 1e-6)),
        "rope.dimension_count": head_width,
        "rope.freq_base": float(rope["rope_theta"]),
        "vocab_size": config["vocab_size"],
    }
    embedding_shape = config["vocab_size"], width
    tensors = _build_linear_specs("embed_tokens", "token_embd", embedding_shape, has_bias=False)
    for layer in range(config["num_hidden_layers"]):
        tensors += _build_llama_like_block(model_type, config, metadata, layer)
    tensors += _build_norm_specs("norm", "output_norm", width)
    is_tied = config.get("tie_word_embeddings", False)
    return Layout(architecture, metadata, tensors, is_tied, constants)


def _require_smollm3_rope_pattern(config: Config) -> None:
    """Reject a `config` whose layers without rotary embeddings differ from llama.cpp's."""
    layer_numbers = range(1, config["num_hidden_layers"] + 1)
    expected = [int(number % _SMOLLM3_NO_ROPE_INTERVAL != 0) for number in layer_numbers]
    if config.get("no_rope_layers") is None:
        _require_values(config, no_rope_layer_interval=_SMOLLM3_NO_ROPE_INTERVAL)
    else:
        actual = config["no_rope_layers"][: len(expected)]
        _require_values({"no_rope_layers": actual}, no_rope_layers=expected)


def _get_rope_parameters(config: Config) -> Config:
    parameters: Config = {"rope_theta": 1e4}
    for key in ("rope_theta", "partial_rotary_factor"):
        if config.get(key):
            parameters[key] = config[key]
    return parameters | (config.get("rope_scaling") or config.get("rope_parameters") or {})


def _get_context_length(model_type: str, config: Config) -> int:
    """Cap the context at the sliding window, which llama.cpp ignores for these architectures."""
    context_length = config["max_position_embeddings"]
    uses_window = model_type == "mistral" or config.get("use_sliding_window")
    if model_type != "llama" and uses_window and config["sliding_window"]:
        return min(context_length, config["sliding_window"])
    return context_length


def _build_llama_like_block(
    model_type: str, config: Config, metadata: Config, layer: int
) -> Iterator[TensorSpec]:
    """Yield the tensors of the transformer block with index `layer`."""
    source, target = f"layers.{layer}", f"blk.{layer}"
    width, mlp_width = metadata["embedding_length"], metadata["feed_forward_length"]
    head_width = metadata["attention.key_length"]
    query_width = metadata["attention.head_count"] * head_width
    kv_width = metadata["attention.head_count_kv"] * head_width
    has_attention_bias = model_type == "llama" and config.get("attention_bias", False)
    has_mlp_bias = model_type == "llama" and config.get("mlp_bias", False)
    has_qkv_bias = has_attention_bias or model_type == "qwen2"
    rotates_pairs = model_type in ("llama", "mistral", "smollm3")

    yield from _build_norm_specs(f"{source}.input_layernorm", f"{target}.attn_norm", width)
    yield from _build_norm_specs(f"{source}.post_attention_layernorm", f"{target}.ffn_norm", width)
    for projection, row_count in (("q", query_width), ("k", kv_width), ("v", kv_width)):
        source_name, gguf_name = f"{source}.self_attn.{projection}", f"{target}.attn_{projection}"
        rotary_width = head_width if rotates_pairs and projection != "v" else 0
        shape = row_count, width
        yield from _build_linear_specs(
            f"{source_name}_proj", gguf_name, shape, has_qkv_bias, rotary_width=rotary_width
        )
        if model_type == "qwen3" and projection != "v":
            yield from _build_norm_specs(f"{source_name}_norm", f"{gguf_name}_norm", head_width)
    for source_name, gguf_name, shape, has_bias in (
        ("self_attn.o_proj", "attn_output", (width, query_width), has_attention_bias),
        ("mlp.gate_proj", "ffn_gate", (mlp_width, width), has_mlp_bias),
        ("mlp.up_proj", "ffn_up", (mlp_width, width), has_mlp_bias),
        ("mlp.down_proj", "ffn_down", (width, mlp_width), has_mlp_bias),
    ):
        names = f"{source}.{source_name}", f"{target}.{gguf_name}"
        yield from _build_linear_specs(*names, shape, has_bias)


def _compute_llama3_rope_divisors(rope: Config, head_width: int) -> np.ndarray:
    """Return the divisor of each rotary frequency, shape `(head_width // 2,)`.

    It is `factor` for low frequencies, 1 for high ones, and interpolated in between.
    """
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, head_width, 2) / head_width)
    rotation_counts = rope["original_max_position_embeddings"] / wavelengths
    bounds = rope["low_freq_factor"], rope["high_freq_factor"]
    return (1 / np.interp(rotation_counts, bounds, (1 / rope["factor"], 1))).astype(np.float32)


def _build_gpt2_layout(config: Config) -> Layout:
    _require_values(
        config,
        activation_function="gelu_new",
        scale_attn_weights=True,
        scale_attn_by_inverse_layer_idx=False,
    )
    width = config["n_embd"]
    mlp_width = config.get("n_inner") or 4 * width
    metadata = {
        "block_count": config["n_layer"],
        "context_length": config["n_positions"],
        "embedding_length": width,
        "feed_forward_length": mlp_width,
        "attention.head_count": config["n_head"],
        "attention.layer_norm_epsilon": float(config.get("layer_norm_epsilon", 1e-5)),
    }
    tensors = [
        TensorSpec("wte.weight", "token_embd.weight", (config["vocab_size"], width)),
        TensorSpec("wpe.weight", "position_embd.weight", (config["n_positions"], width)),
    ]
    for layer in range(config["n_layer"]):
        for source_name, gguf_name in (("ln_1", "attn_norm"), ("ln_2", "ffn_norm")):
            names = f"h.{layer}.{source_name}", f"blk.{layer}.{gguf_name}"
            tensors += _build_norm_specs(*names, width, has_bias=True)
        for source_name, gguf_name, shape in (
            ("attn.c_attn", "attn_qkv", (3 * width, width)),
            ("attn.c_proj", "attn_output", (width, width)),
            ("mlp.c_fc", "ffn_up", (mlp_width, width)),
            ("mlp.c_proj", "ffn_down", (width, mlp_width)),
        ):
            names = f"h.{layer}.{source_name}", f"blk.{layer}.{gguf_name}"
            tensors += _build_linear_specs(*names, shape, has_bias=True, transposed=True)
    tensors += _build_norm_specs("ln_f", "output_norm", width, has_bias=True)
    return Layout("gpt2", metadata, tensors, config.get("tie_word_embeddings", True), {})
