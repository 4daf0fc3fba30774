"""Patching and steering with transformers hooks or nnsight. Loading is not timed.

Patching runs all layers of one position as a batch, on the KV cache of the preceding tokens. Like
hedgelens, it skips the positions before the prompts differ.
"""

import copy
import functools

import torch

from tests.benchmarks.runner import measure_job
from tests.benchmarks.with_transformers import (
    count_generated_tokens,
    iterate_chat_batches,
    load_model,
)


class HookRunner:
    """Applies `edits`, a function by layer that changes its output in place, through hooks."""

    def __init__(self, model, tokenizer):
        self._model = model

    def compute_logits(self, inputs, edits):
        return self._call_with_hooks(self._model, inputs, edits).logits

    def generate_tokens(self, inputs, edits):
        return self._call_with_hooks(self._model.generate, inputs, edits)

    def _call_with_hooks(self, function, inputs, edits):
        handles = [
            self._model.model.layers[layer].register_forward_hook(
                lambda module, arguments, output, edit=edit: edit(output)
            )
            for layer, edit in edits.items()
        ]
        result = function(**inputs)
        for handle in handles:
            handle.remove()
        return result


class NnsightRunner:
    """The same as `HookRunner`, through nnsight."""

    def __init__(self, model, tokenizer):
        import nnsight

        self._model = nnsight.LanguageModel(model, tokenizer=tokenizer)

    def compute_logits(self, inputs, edits):
        model = self._model
        with model.trace(**inputs):
            for layer, edit in edits.items():
                edit(model.model.layers[layer].output)
            logits = model.lm_head.output.save()
        return logits

    def generate_tokens(self, inputs, edits):
        model, step_count = self._model, inputs["max_new_tokens"]
        # The trace waits for every step, so no response may end the batch early.
        with model.generate(**inputs, min_new_tokens=step_count) as tracer:
            for _ in tracer.iter[:step_count]:
                for layer, edit in edits.items():
                    edit(model.model.layers[layer].output)
            sequences = tracer.result.save()
        return sequences


def prepare_task(job):
    tokenizer, model = load_model(job)
    runner = {"transformers": HookRunner, "nnsight": NnsightRunner}[job["library"]](
        model, tokenizer
    )
    [batch] = iterate_chat_batches(tokenizer, job | {"batch": len(job["prompts"])})
    layers = range(len(model.model.layers))

    def run_patching():
        forced_ids = torch.tensor([tokenizer.encode(job["forced"])] * 2)
        token_ids = torch.cat([batch["input_ids"], forced_ids], dim=1)
        [first_id], [second_id] = map(tokenizer.encode, job["compared"])
        source = []
        inputs = {"input_ids": token_ids[:1], "logits_to_keep": 1}
        runner.compute_logits(inputs, dict.fromkeys(layers, source.append))
        target_cache = model.model(token_ids[1:]).past_key_values
        length = token_ids.shape[1]
        differences = torch.zeros(len(layers), length)

        def patch_row(layer, position, output):
            output[layer, 0] = source[layer][0, position]

        for position in range(int((token_ids[0] != token_ids[1]).nonzero()[0]), length):
            cache = copy.deepcopy(target_cache)
            cache.crop(position - length)
            cache.batch_repeat_interleave(len(layers))
            inputs = {
                "input_ids": token_ids[1:, position:].repeat(len(layers), 1),
                "attention_mask": torch.ones(len(layers), length, dtype=torch.long),
                "past_key_values": cache,
                "logits_to_keep": 1,
            }
            edits = {layer: functools.partial(patch_row, layer, position) for layer in layers}
            logits = runner.compute_logits(inputs, edits)[:, -1]
            differences[:, position] = logits[:, first_id] - logits[:, second_id]
        assert differences[-1, -1] > 0 > differences[0, -1]  # the last layer's patch decides
        return differences.numel()

    def run_steering():
        vectors = torch.tensor(job["vectors"], dtype=model.dtype)

        def add_vectors(output):
            output[:, -1] += vectors

        inputs = {**batch, "do_sample": False, "max_new_tokens": job["tokens"]}
        sequences = runner.generate_tokens(inputs, {job["layer"]: add_vectors})
        return count_generated_tokens(tokenizer, sequences, batch["input_ids"].shape[1])

    return {"patching": run_patching, "steering": run_steering}[job["task"]]


with torch.no_grad():
    measure_job(prepare_task)
