"""nnsight, saving each layer's last row at every step. Loading is not timed."""

import nnsight
import torch

from tests.benchmarks.runner import measure_job
from tests.benchmarks.with_transformers import (
    count_generated_tokens,
    iterate_chat_batches,
    load_model,
)


def prepare_task(job):
    tokenizer, weights = load_model(job)
    model = nnsight.LanguageModel(weights, tokenizer=tokenizer)

    def run_generation():
        token_count = 0
        for batch in iterate_chat_batches(tokenizer, job):
            # The trace waits for every step, so no response may end the batch early.
            steps = {"min_new_tokens": job["tokens"], "max_new_tokens": job["tokens"]}
            with model.generate(batch, do_sample=False, **steps) as tracer:
                activations = nnsight.save([])
                for _ in tracer.iter[: job["tokens"]]:
                    for layer in job["layers"]:
                        activations.append(model.model.layers[layer].output[:, -1].float().clone())
                sequences = nnsight.save(tracer.result)
            assert len(activations) == job["tokens"] * len(job["layers"])
            token_count += count_generated_tokens(tokenizer, sequences, batch["input_ids"].shape[1])
        return token_count

    return run_generation


with torch.no_grad():
    measure_job(prepare_task)
