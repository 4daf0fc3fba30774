"""Random-weight GGUFs of architectures that the converter does not write."""

import gguf
import numpy as np

SLIDING_WINDOW = 16  # of the sliding attention, shorter than every response


def _initialize_norms(name, values):
    if "q_norm" in name:
        return np.full_like(values, 0.3)  # Gemma does not scale its attention scores
    return np.ones_like(values) if values.ndim == 1 else values


def write_gguf(path, architecture, vocabulary_path, metadata, shapes, initialize=_initialize_norms):
    """Write random tensors of `shapes`, in NumPy order, where None is the vocabulary size."""
    writer = gguf.GGUFWriter(path, architecture)
    fields = gguf.GGUFReader(vocabulary_path).fields
    for name, field in fields.items():
        if name.startswith("tokenizer."):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    add_by_type = {int: writer.add_uint32, float: writer.add_float32, list: writer.add_array}
    add_by_type[bool] = writer.add_bool
    for key, value in metadata.items():
        add_by_type[type(value)](f"{architecture}.{key}", value)
    rng, vocabulary_size = np.random.default_rng(0), len(fields["tokenizer.ggml.tokens"].data)
    for name, shape in shapes.items():
        shape = [size or vocabulary_size for size in shape]
        values = rng.standard_normal(shape, np.float32) * 1.2 / shape[-1] ** 0.5
        writer.add_tensor(name, initialize(name, values).astype(np.float32))
    return _write_and_close(writer, path)


def quantize_to_q8_0(path):
    """Quantise as llama.cpp does: every matrix but the routers and `per_layer_model_proj`."""
    reader, output_path = gguf.GGUFReader(path), path.with_stem(f"{path.stem}-q8_0")
    writer = gguf.GGUFWriter(output_path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "general.")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])
    types = gguf.GGMLQuantizationType
    for tensor in reader.tensors:
        tensor_type = (
            types.F32 if tensor.data.ndim == 1 or "gate_inp" in tensor.name else types.Q8_0
        )
        tensor_type = types.BF16 if "per_layer_model_proj" in tensor.name else tensor_type
        writer.add_tensor(
            tensor.name, gguf.quantize(tensor.data, tensor_type), raw_dtype=tensor_type
        )
    return _write_and_close(writer, output_path)


def _write_and_close(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def _build_base_spec(layers, width):
    metadata = {"block_count": layers, "context_length": 2048, "embedding_length": width}
    metadata |= {"feed_forward_length": 64, "attention.head_count": 4}
    metadata |= {"attention.layer_norm_rms_epsilon": 1e-6, "rope.freq_base": 1e6}
    shapes = {"token_embd.weight": (None, width), "output.weight": (None, width)}
    return metadata, shapes | {"output_norm.weight": (width,)}


def _build_block_shapes(width, head, kv_head_count):
    return {
        "attn_norm": (width,),
        "attn_q": (4 * head, width),
        "attn_k": (kv_head_count * head, width),
        "attn_v": (kv_head_count * head, width),
        "attn_output": (width, 4 * head),
        "attn_q_norm": (head,),
        "attn_k_norm": (head,),
        "ffn_norm": (width,),
        "ffn_gate": (64, width),
        "ffn_up": (64, width),
        "ffn_down": (width, 64),
    }


def write_qwen3(path, vocabulary_path, **overrides):
    metadata, shapes = _build_base_spec(3, 64)
    metadata |= {"attention.head_count_kv": 2}
    metadata |= {"attention.key_length": 32, "attention.value_length": 32}
    for layer in range(3):
        shapes |= {
            f"blk.{layer}.{name}.weight": shape
            for name, shape in _build_block_shapes(64, 32, 2).items()
        }
    return write_gguf(path, "qwen3", vocabulary_path, metadata | overrides, shapes)


def write_gemma4(
    path,
    vocabulary_path,
    layer_count=3,
    width=64,
    head_width=32,
    shared_kv_layers=0,
    per_layer_input_width=0,
):
    """Write a 26B-A4B-like model: experts, and full-attention layers with wider heads and no V."""
    metadata, shapes = _build_base_spec(layer_count, width)
    sliding_pattern = [layer % 2 == 0 for layer in range(layer_count)]
    metadata |= {
        "attention.head_count_kv": [2 if is_sliding else 1 for is_sliding in sliding_pattern],
        "attention.sliding_window": SLIDING_WINDOW,
        "attention.sliding_window_pattern": sliding_pattern,
        "attention.shared_kv_layers": shared_kv_layers,
        "embedding_length_per_layer_input": per_layer_input_width,
        "expert_count": 4,
        "expert_used_count": 2,
        "expert_feed_forward_length": 32,
        "final_logit_softcapping": 30.0,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        metadata |= {key: 2 * head_width, f"{key}_swa": head_width}
    shapes["rope_freqs.weight"] = (head_width,)
    if per_layer_input_width:
        shapes["per_layer_token_embd.weight"] = (None, layer_count * per_layer_input_width)
        shapes["per_layer_model_proj.weight"] = (layer_count * per_layer_input_width, width)
        shapes["per_layer_proj_norm.weight"] = (per_layer_input_width,)
    norm_names = ["post_attention_norm", "post_ffw_norm", "pre_ffw_norm_2"]
    for layer, is_sliding in enumerate(sliding_pattern):
        block = (
            _build_block_shapes(width, head_width, 2)
            if is_sliding
            else _build_block_shapes(width, 2 * head_width, 1)
        )
        if not is_sliding:
            del block["attn_v"]
        block |= dict.fromkeys([*norm_names, "post_ffw_norm_1", "post_ffw_norm_2"], (width,))
        block |= {"ffn_gate_inp": (4, width), "layer_output_scale": (1,)}
        block |= {"ffn_gate_up_exps": (4, 64, width), "ffn_down_exps": (4, width, 32)}
        if per_layer_input_width:
            block |= {
                "inp_gate": (per_layer_input_width, width),
                "proj": (width, per_layer_input_width),
                "post_norm": (width,),
            }
        shapes |= {f"blk.{layer}.{name}.weight": shape for name, shape in block.items()}
        shapes[f"blk.{layer}.ffn_gate_inp.scale"] = (width,)
    return write_gguf(path, "gemma4", vocabulary_path, metadata, shapes)


def write_mamba(path, vocabulary_path):
    metadata = {"block_count": 3, "context_length": 512, "embedding_length": 64}
    metadata |= {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 16}
    metadata |= {"ssm.time_step_rank": 4, "attention.layer_norm_rms_epsilon": 1e-5}
    block = {"attn_norm.weight": (64,), "ssm_in.weight": (256, 64), "ssm_conv1d.weight": (128, 4)}
    block |= {"ssm_conv1d.bias": (128,), "ssm_x.weight": (36, 128), "ssm_dt.weight": (128, 4)}
    block |= {"ssm_dt.bias": (128,), "ssm_a": (128, 16), "ssm_d": (128,)}
    block |= {"ssm_out.weight": (64, 128)}
    shapes = {f"blk.{layer}.{name}": block[name] for layer in range(3) for name in block}
    shapes |= {"token_embd.weight": (None, 64), "output_norm.weight": (64,)}

    def initialize_tensor(name, values):
        return -np.abs(values) if name.endswith("ssm_a") else _initialize_norms(name, values)

    return write_gguf(path, "mamba", vocabulary_path, metadata, shapes, initialize_tensor)
