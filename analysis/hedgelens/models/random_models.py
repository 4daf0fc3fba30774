"""Small random models of each family that the converter supports, identical on every machine."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from hedgelens.models.families import read_layout

WIDTH = 64
_TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ m.content }}</s>{% endfor %}<s>assistant\n"
    "{{ '<think>' if enable_thinking else '<think></think>' }}"
)
_LLAMA_CONFIG = {"hidden_size": WIDTH, "intermediate_size": 96, "num_hidden_layers": 3}
_LLAMA_CONFIG |= {"num_attention_heads": 4, "num_key_value_heads": 2}
_ROPE_SCALING = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
_CONFIGS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA_CONFIG
    | {"rope_scaling": _ROPE_SCALING | {"original_max_position_embeddings": 64}},
    "qwen2": _LLAMA_CONFIG | {"tie_word_embeddings": True},
    "qwen3": _LLAMA_CONFIG | {"head_dim": 32},
    "smollm3": _LLAMA_CONFIG | {"num_hidden_layers": 4},
    "mistral": _LLAMA_CONFIG,
    "gpt2": {"n_embd": WIDTH, "n_layer": 3, "n_head": 4, "n_positions": 512},
}
FAMILIES = tuple(_CONFIGS)


def write_random_model(
    family: str, directory: Path, overrides: Mapping[str, Mapping[str, Any]] | None = None
) -> Path:
    """Write a model of `family`, one of FAMILIES, into the new `directory`, and return that.

    `overrides` maps the name of a JSON file to the keys to set in it.
    """
    base_tokens = [*sorted(bytes_to_unicode().values()), "Ġa", "Ġb", "may", "Ġmay", "ĠMay"]
    special_tokens = ["<s>", "</s>"]
    added_tokens = [*special_tokens, "<think>", "</think>"]
    ids = {text: token_id for token_id, text in enumerate(base_tokens + added_tokens)}
    files: dict[str, dict[str, Any]] = {
        "config.json": {
            "model_type": family,
            **_CONFIGS[family],
            "vocab_size": len(ids),
            "bos_token_id": ids["<s>"],
            "eos_token_id": ids["</s>"],
        },
        "tokenizer.json": {
            "model": {"vocab": {text: ids[text] for text in base_tokens}, "merges": ["Ġ a", "Ġ b"]},
            "added_tokens": [
                {"id": ids[text], "content": text, "special": text in special_tokens}
                for text in added_tokens
            ],
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config.json": {"chat_template": None if family == "gpt2" else _TEMPLATE},
    }
    for filename, fields in (overrides or {}).items():
        files[filename] = {**files.get(filename, {}), **fields}
    directory.mkdir(parents=True)
    for filename, content in files.items():
        (directory / filename).write_text(json.dumps(content), encoding="utf-8")
    tensors = {}
    for spec in read_layout(directory).list_required_tensors():
        random_bits = np.random.PCG64(list(spec.source_name.encode())).random_raw(spec.source_shape)
        values = ((random_bits % 255).astype(np.float32) - 127) / 512
        is_norm_weight = len(spec.shape) == 1 and spec.gguf_name.endswith("weight")
        tensors[spec.source_name] = values + 1 if is_norm_weight else values
    save_file(tensors, directory / "model.safetensors")
    return directory
