"""transformers on a GPU, with random bfloat16 weights of Gemma-4-26B-A4B's shape, in one batch.

Activations stay on the GPU until the end, and are then copied to main memory. Nothing is written.
"""

import torch
from transformers import AutoModelForCausalLM, DynamicCache, Gemma4TextConfig

from tests.benchmarks.runner import measure_job
from tests.gemma_shapes import GemmaShape


def build_model(shape, device):
    config = Gemma4TextConfig(
        vocab_size=shape.vocabulary_size,
        hidden_size=shape.width,
        intermediate_size=shape.feed_forward_width,
        num_hidden_layers=shape.layer_count,
        num_attention_heads=shape.head_count,
        num_key_value_heads=shape.kv_head_count,
        head_dim=shape.head_width,
        num_global_key_value_heads=shape.full_kv_head_count,
        global_head_dim=shape.full_head_width,
        attention_k_eq_v=True,
        sliding_window=shape.sliding_window,
        hidden_size_per_layer_input=0,
        enable_moe_block=True,
        num_experts=shape.expert_count,
        top_k_experts=shape.used_expert_count,
        moe_intermediate_size=shape.expert_width,
        final_logit_softcapping=30.0,
        tie_word_embeddings=False,
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(
            config, dtype=torch.bfloat16, experts_implementation="grouped_mm"
        )
    return model.eval()


class FixedCache:
    """A KV cache at fixed addresses, which a CUDA graph needs. It writes at `positions`."""

    def __init__(self, length):
        self.length, self.positions, self.buffers = length, None, {}

    def update(self, keys, values, layer, *_, **__):
        if layer not in self.buffers:
            shape = *keys.shape[:2], self.length, keys.shape[3]
            self.buffers[layer] = keys.new_zeros(shape), values.new_zeros(shape)
        for buffer, rows in zip(self.buffers[layer], (keys, values), strict=True):
            buffer.index_copy_(2, self.positions, rows)
        return self.buffers[layer]


def prepare_task(job, model=None):
    model = model or build_model(GemmaShape(), "cuda")
    shape = job["prompt_count"], job["prompt_length"]
    prompts = torch.randint(model.config.vocab_size, shape, device=model.device)
    rows_by_layer = {}
    for layer in job["layers"]:
        model.model.layers[layer].register_forward_hook(
            lambda module, inputs, output, layer=layer: rows_by_layer.update({layer: output[:, -1]})
        )

    def run_step(tokens, **options):
        """Return the greedy tokens and the activations of the last position."""
        logits = model(tokens, logits_to_keep=1, **options).logits
        return logits.argmax(-1), torch.stack(list(rows_by_layer.values()))

    def run_loop(token_count=job["tokens"]):
        cache, tokens, activations = DynamicCache(config=model.config), prompts, []
        for _ in range(token_count):
            tokens, rows = run_step(tokens, past_key_values=cache)
            activations.append(rows)
        return len(torch.stack(activations).cpu()) * len(prompts)

    if job["method"] == "loop":
        run_loop(4)
        return run_loop

    # The sequences are shorter than the sliding window, so one mask serves every layer.
    cache = FixedCache(job["prompt_length"] + job["tokens"])
    cell_positions = torch.arange(cache.length, device=model.device)

    def run_fixed_step(tokens, positions):
        cache.positions = positions
        mask = (cell_positions <= positions[:, None])[None, None]
        masks = dict.fromkeys(("full_attention", "sliding_attention"), mask)
        return run_step(
            tokens, past_key_values=cache, position_ids=positions[None], attention_mask=masks
        )

    prompt_positions = cell_positions[: job["prompt_length"]]
    tokens, _ = run_fixed_step(prompts, prompt_positions)
    position = prompt_positions[-1:] + 1
    run_fixed_step(tokens, position)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        next_tokens, next_rows = run_fixed_step(tokens, position)

    def run_graph():
        first_tokens, first_rows = run_fixed_step(prompts, prompt_positions)
        tokens.copy_(first_tokens)
        activations = [first_rows]
        for index in range(job["prompt_length"], cache.length - 1):
            position.fill_(index)
            graph.replay()
            tokens.copy_(next_tokens)
            activations.append(next_rows.clone())
        return len(torch.stack(activations).cpu()) * len(prompts)

    return run_graph


if __name__ == "__main__":
    with torch.inference_mode():
        measure_job(prepare_task)
