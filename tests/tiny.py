"""Small random models. Needs only NumPy and safetensors, since the reference script uses it too."""

import json

import numpy as np
from safetensors.numpy import save_file

WIDTH, LAYER_COUNT = 64, 3
MLP_WIDTH = 96
SPECIAL_TOKENS = ["<s>", "<|im_start|>", "<|im_end|>"]
REASONING_TOKENS = ["<think>", "</think>"]
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "<|im_start|>assistant{{ '\n' }}"
)
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def build_byte_alphabet():
    """Return GPT-2's printable character for each of the 256 bytes, in byte order."""
    printable_bytes = {*range(33, 127), *range(161, 173), *range(174, 256)}
    substitutes = iter(range(256, 512))
    return [chr(byte if byte in printable_bytes else next(substitutes)) for byte in range(256)]


def write_tiny_model(
    directory,
    *,
    template=TEMPLATE,
    has_reasoning_tokens=False,
    seed=0,
    edit_weights=None,
    **overrides,
):
    """Write a model in which token id n < 256 is byte n, and return `directory`.

    `edit` may modify the weights before they are saved. `overrides` go into config.json.
    """
    directory.mkdir(parents=True, exist_ok=True)
    added_tokens = SPECIAL_TOKENS + REASONING_TOKENS if has_reasoning_tokens else SPECIAL_TOKENS
    base_tokens = [*build_byte_alphabet(), "Ġa"]
    ids = {text: token_id for token_id, text in enumerate(base_tokens + added_tokens)}
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": MLP_WIDTH,
        "num_hidden_layers": LAYER_COUNT,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 10000.0,
        "vocab_size": len(ids),
        "bos_token_id": ids["<s>"],
        "eos_token_id": ids["<|im_end|>"],
        **overrides,
    }
    files = {
        "config.json": config,
        "tokenizer.json": {
            "model": {"vocab": {text: ids[text] for text in base_tokens}, "merges": ["Ġ a"]},
            "added_tokens": [
                {"id": ids[text], "content": text, "special": text in SPECIAL_TOKENS}
                for text in added_tokens
            ],
            "normalizer": None,
            "pre_tokenizer": {"type": "ByteLevel"},
        },
        "tokenizer_config.json": {"chat_template": template, "add_bos_token": not template},
    }
    for filename, content in files.items():
        (directory / filename).write_text(json.dumps(content))
    tensors = _generate_tensors(config, len(ids), seed, edit_weights)
    save_file(tensors, directory / "model.safetensors", {"format": "pt"})
    return directory


def _generate_tensors(config, vocabulary_size, seed, edit):
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary_size, WIDTH))
    norm_names, vector_sizes = ["model.norm"], {}
    biased_projections = "qkvo" if config.get("attention_bias") else ""
    if config["model_type"] == "qwen2":
        biased_projections = "qkv"
    for layer in range(config["num_hidden_layers"]):
        prefix = f"model.layers.{layer}"
        norm_names += [f"{prefix}.input_layernorm", f"{prefix}.post_attention_layernorm"]
        row_counts = {"q": WIDTH, "k": WIDTH // 2, "v": WIDTH // 2, "o": WIDTH}
        for projection, row_count in row_counts.items():
            shapes[f"{prefix}.self_attn.{projection}_proj"] = row_count, WIDTH
        shapes[f"{prefix}.mlp.gate_proj"] = MLP_WIDTH, WIDTH
        shapes[f"{prefix}.mlp.up_proj"] = MLP_WIDTH, WIDTH
        shapes[f"{prefix}.mlp.down_proj"] = WIDTH, MLP_WIDTH
        if config["model_type"] == "qwen3":
            for projection in "qk":
                vector_sizes[f"{prefix}.self_attn.{projection}_norm.weight"] = WIDTH // 4
        for projection in biased_projections:
            vector_sizes[f"{prefix}.self_attn.{projection}_proj.bias"] = row_counts[projection]
    rng = np.random.default_rng(seed)
    weights = {name: rng.normal(0, 0.15, shape) for name, shape in shapes.items()}
    weights |= {name: np.ones(WIDTH) for name in norm_names}
    if edit:
        edit(weights)
    tensors = {f"{name}.weight": values for name, values in weights.items()}
    tensors |= {name: rng.normal(0.5, 0.5, size) for name, size in vector_sizes.items()}
    return {name: values.astype(np.float32) for name, values in tensors.items()}


def build_successor_edit(successors):
    """Return an `edit` after which token id t is always followed by `successors[t]`."""

    def edit_weights(weights):
        for name in weights:
            if name.endswith(("o_proj", "down_proj", "embed_tokens", "lm_head")):
                weights[name][:] = 0
        for dimension, (token_id, successor_id) in enumerate(successors.items()):
            weights["model.embed_tokens"][token_id, dimension] = 1
            weights["lm_head"][successor_id, dimension] = 1

    return edit_weights
