"""Random GGUFs of Gemma-4-26B-A4B's shape, with the weight types of a Q4_K_M file.

Quantised blocks are drawn directly, since quantising 26 billion weights would take hours. The
models have no tokenizer, and so no end-of-turn token.
"""

import functools

import gguf
import numpy as np
from gguf import GGMLQuantizationType as WeightType

from tests.architectures import _write_and_close
from tests.gemma_shapes import GemmaShape

# By type: the byte offset of a block's float16 scale, and the standard deviation of its integers.
_SCALE_LAYOUTS = {
    WeightType.Q4_K: (0, 4.61),
    WeightType.Q5_0: (0, 9.23),
    WeightType.Q6_K: (208, 18.5),
    WeightType.Q8_0: (0, 73.9),
}


def sample_blocks(rng, shape, weight_type):
    """Return the bytes of a matrix of `shape` whose rows have mean 0 and a norm of about 1."""
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[weight_type]
    block_count = np.prod(shape) // block_size
    words = rng.bit_generator.random_raw(block_count * block_bytes // 8 + 1)
    blocks = words.view(np.uint8)[: block_count * block_bytes].reshape(block_count, block_bytes)
    offset, deviation = _SCALE_LAYOUTS[weight_type]
    scales = rng.choice([-1, 1], (block_count, 1)) / (deviation * shape[-1] ** 0.5)
    blocks[:, offset : offset + 2] = scales.astype(np.float16).view(np.uint8)
    if weight_type == WeightType.Q4_K:
        blocks[:, 2:4] = (7.5 * scales).astype(np.float16).view(np.uint8)
        blocks[:, 4:16] = [1] * 8 + [0x11] * 4  # each sub-block's scale and minimum are 1
    if weight_type == WeightType.Q6_K:
        blocks[:, 192:208] = 1  # each sub-block's scale
    return blocks.reshape(*shape[:-1], -1)


def write_quantized_gemma(path, shape: GemmaShape):
    """Write a model of `shape` to `path`. Layers repeat their matrices, but not their routers."""
    writer = gguf.GGUFWriter(path, "gemma4")
    _add_metadata(writer, shape)
    rng = np.random.default_rng(0)

    @functools.cache
    def get_blocks(name, dimensions, weight_type):
        return sample_blocks(rng, dimensions, weight_type)

    def add_matrix(name, dimensions, weight_type):
        blocks = get_blocks(name.split(".")[-1], dimensions, weight_type)
        writer.add_tensor(f"{name}.weight", blocks, raw_dtype=weight_type)

    def add_vector(name, size, value=1):
        writer.add_tensor(name, np.full(size, value, np.float32))

    width, expert_count = shape.width, shape.expert_count
    add_matrix("token_embd", (shape.vocabulary_size, width), WeightType.Q6_K)
    add_matrix("output", (shape.vocabulary_size, width), WeightType.Q6_K)
    add_vector("output_norm.weight", width, 3)
    add_vector("rope_freqs.weight", shape.full_head_width // 2)
    for layer, is_sliding in enumerate(shape.sliding_pattern):
        head_width = shape.head_width if is_sliding else shape.full_head_width
        query_width = head_width * shape.head_count
        key_width = head_width * (shape.kv_head_count if is_sliding else shape.full_kv_head_count)
        down_type = WeightType.Q8_0 if layer % 2 else WeightType.Q5_0
        matrices = {
            "attn_q": ((query_width, width), WeightType.Q4_K),
            "attn_k": ((key_width, width), WeightType.Q4_K),
            "attn_output": ((width, query_width), WeightType.Q4_K),
            "ffn_gate": ((shape.feed_forward_width, width), WeightType.Q4_K),
            "ffn_up": ((shape.feed_forward_width, width), WeightType.Q4_K),
            "ffn_down": ((width, shape.feed_forward_width), down_type),
            "ffn_gate_up_exps": ((expert_count, 2 * shape.expert_width, width), WeightType.Q4_K),
            "ffn_down_exps": ((expert_count, width, shape.expert_width), down_type),
        }
        if is_sliding:
            matrices["attn_v"] = (key_width, width), WeightType.Q6_K
        for name, (dimensions, weight_type) in matrices.items():
            add_matrix(f"blk.{layer}.{name}", dimensions, weight_type)
        norms = ["attn_norm", "post_attention_norm", "ffn_norm", "pre_ffw_norm_2", "post_ffw_norm"]
        for name in (*norms, "post_ffw_norm_1", "post_ffw_norm_2"):
            # Smaller attention outputs keep the rows of different positions distinct.
            value = 0.3 if name == "post_attention_norm" else 1
            add_vector(f"blk.{layer}.{name}.weight", width, value)
        # Gemma does not scale its attention scores.
        add_vector(f"blk.{layer}.attn_q_norm.weight", head_width, head_width**-0.5)
        add_vector(f"blk.{layer}.attn_k_norm.weight", head_width)
        add_vector(f"blk.{layer}.layer_output_scale.weight", 1)
        add_vector(f"blk.{layer}.ffn_gate_inp.scale", width)
        router = rng.standard_normal((expert_count, width), np.float32)
        writer.add_tensor(f"blk.{layer}.ffn_gate_inp.weight", router)
    return _write_and_close(writer, path)


def _add_metadata(writer, shape):
    writer.add_tokenizer_model("none")
    integers = {
        "vocab_size": shape.vocabulary_size,
        "block_count": shape.layer_count,
        "context_length": 262_144,
        "embedding_length": shape.width,
        "embedding_length_per_layer_input": 0,
        "feed_forward_length": shape.feed_forward_width,
        "expert_count": shape.expert_count,
        "expert_used_count": shape.used_expert_count,
        "expert_feed_forward_length": shape.expert_width,
        "attention.head_count": shape.head_count,
        "attention.sliding_window": shape.sliding_window,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        integers |= {key: shape.full_head_width, f"{key}_swa": shape.head_width}
    for key, value in integers.items():
        writer.add_uint32(f"gemma4.{key}", value)
    writer.add_head_count_kv(
        [
            shape.kv_head_count if is_sliding else shape.full_kv_head_count
            for is_sliding in shape.sliding_pattern
        ]
    )
    writer.add_array("gemma4.attention.sliding_window_pattern", shape.sliding_pattern)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_rope_freq_base(1e6)
    writer.add_float32("gemma4.rope.freq_base_swa", 1e4)
    writer.add_final_logit_softcapping(30.0)
