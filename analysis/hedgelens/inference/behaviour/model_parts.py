"""The parts of the job for an architecture, its sublayers, and a weight type."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file

from hedgelens.backend.capture_targets import SUBLAYER_PARTS, SUBLAYER_TENSORS, Sublayer
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.inference.behaviour.workspace import PROMPTS, Workspace, list_outputs
from hedgelens.inference.code_keys import EXACT_WEIGHTS
from hedgelens.models.model_directory import INDEX_FILE, WEIGHTS_FILE

# With this base, every rotary wavelength is an exact power of 2, so libm cannot affect it.
_LLAMA_3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 65_536.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
_WINDOW = {"use_sliding_window": True, "sliding_window": 300}
# The model families and config.json overrides that convert to each GGUF architecture.
VARIANTS_BY_ARCHITECTURE: dict[str, list[tuple[str, dict[str, Any]]]] = {
    "llama": [
        ("llama", {"rope_scaling": None}),
        ("llama", {"rope_scaling": _LLAMA_3_ROPE, "attention_bias": True, **_WINDOW}),
        (
            "llama",
            {"rope_scaling": None, "rope_parameters": {"rope_theta": 500.0}, "mlp_bias": True},
        ),
        (
            "llama",
            {
                "rope_scaling": {"type": "default"},
                "rope_theta": 900,
                "rms_norm_eps": 0.01,
                "num_key_value_heads": None,
                "tie_word_embeddings": True,
            },
        ),
        ("mistral", {}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
    ],
    "qwen2": [("qwen2", {}), ("qwen2", {"tie_word_embeddings": False, **_WINDOW})],
    "qwen3": [("qwen3", {}), ("qwen3", {"head_dim": None, "use_sliding_window": True})],
    "smollm3": [("smollm3", {}), ("smollm3", {"no_rope_layers": [1, 1, 1, 0], **_WINDOW})],
    "gpt2": [
        ("gpt2", {}),
        ("gpt2", {"n_inner": 96, "layer_norm_epsilon": 0.01, "tie_word_embeddings": False}),
    ],
}
_MAX_RELATIVE_ERROR = 0.2  # quantisation gives about 0.02, and a wrong weight about 1
_REQUESTS = (
    Request("long", list(range(20, 91)), [4, 5, 6], 3),
    Request("short", [7], [], 4, 1.0, 1),
)


def run_architecture(architecture: str, workspace: Workspace) -> Iterator[Any]:
    """Convert and run each variant of `architecture`."""
    for family, config in VARIANTS_BY_ARCHITECTURE[architecture]:
        directory = workspace.write_model(family, {"config.json": config})
        yield from _run_model(workspace.convert_model(directory))


def run_sublayers(architecture: str, workspace: Workspace) -> Iterator[Any]:
    """Capture the attention and feed-forward outputs of two layers of `architecture`."""
    family, config = VARIANTS_BY_ARCHITECTURE[architecture][0]
    sublayers = [Sublayer(layer, part) for layer in (1, 2) for part in SUBLAYER_PARTS]
    corpus = workspace.create_corpus(
        workspace.create_cache(),
        PROMPTS[:2],
        model_path=workspace.write_model(family, {"config.json": config}),
        targets=sublayers[3:],
        temperature=1.0,
    )
    yield corpus.get_activations(*sublayers, 0).load()


def run_gguf_sublayers(workspace: Workspace) -> Iterator[Any]:
    """Add the tensor names of all architectures, since the job cannot run most of them."""
    yield from run_sublayers("llama", workspace)
    yield sorted(SUBLAYER_TENSORS.items())


def run_weights(weights: str, workspace: Workspace) -> Iterator[Any]:
    """Convert checkpoints of several file layouts to `weights`, and run them."""
    # A width of 72 is not a multiple of the block size of q8_0.
    config: dict[str, Any] = {"rope_scaling": None, "intermediate_size": 72}
    directory = workspace.write_model("llama", {"config.json": config})
    yield from _check_weights(directory, weights, workspace)

    tensors = load_file(directory / WEIGHTS_FILE)
    (directory / WEIGHTS_FILE).unlink()
    weight_map = {f"model.{name}": f"{len(name) % 2}.safetensors" for name in sorted(tensors)}
    for filename in set(weight_map.values()):
        shard = {
            name: (tensors[name.removeprefix("model.")] * 1.25).astype(ml_dtypes.bfloat16)
            for name in weight_map
            if weight_map[name] == filename
        }
        save_file(shard, directory / filename)
    (directory / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}), encoding="utf-8")
    yield from _check_weights(directory, weights, workspace)

    config = {
        "rope_scaling": None,
        "tie_word_embeddings": True,
        "transformers_weights": "tied.safetensors",
    }
    directory = workspace.write_model("llama", {"config.json": config})
    tensors = load_file(directory / WEIGHTS_FILE)
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"][::-1].copy()
    save_file(tensors, directory / "tied.safetensors")
    yield from _check_weights(directory, weights, workspace)
    tensors["lm_head.weight"] = tensors["embed_tokens.weight"].copy()
    save_file(tensors, directory / "tied.safetensors")
    yield from _check_weights(directory, weights, workspace)
    del tensors["embed_tokens.weight"]
    save_file(tensors, directory / "tied.safetensors")
    yield from _check_weights(directory, weights, workspace)


def _check_weights(directory: Path, weights: str, workspace: Workspace) -> Iterator[Any]:
    """Yield the outputs of exact weights. For others, yield the tensors and a coarse comparison."""
    exact_path = workspace.convert_model(directory, EXACT_WEIGHTS)
    if weights == EXACT_WEIGHTS:
        yield from _run_model(exact_path)
        return
    path = workspace.convert_model(directory, weights)
    for tensor in sorted(gguf.GGUFReader(path).tensors, key=lambda tensor: tensor.name):
        yield tensor.name, tensor.tensor_type.name, tensor.data
    activations = []
    for model_path in (exact_path, path):
        with Model(model_path) as model:
            yield model.shape.conversion
            [output] = decode_requests(model, [Request("replay", [1, 2], range(3, 20))], [2])
            activations.append(output.activations[2])
    expected, actual = activations
    yield bool(np.abs(actual - expected).mean() < _MAX_RELATIVE_ERROR * np.abs(expected).mean())


def _run_model(path: Path) -> Iterator[Any]:
    with Model(path) as model:
        yield model.architecture, model.context_length, model.shape.conversion
        yield from list_outputs(model, _REQUESTS, range(model.layer_count), target_token_ids=[5])
        yield from list_outputs(model, [Request("replay", [1, 2], [3, 4])], [1], stop_layer=1)
