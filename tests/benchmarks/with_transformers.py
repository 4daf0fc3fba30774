"""transformers with forward hooks. Loading is not timed, and nothing is written to disk."""

import itertools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.benchmarks.runner import measure_job


def load_model(job):
    source = {"pretrained_model_name_or_path": job["model"], "revision": job["revision"]}
    tokenizer = AutoTokenizer.from_pretrained(**source, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(**source, dtype=job["weights"]).eval()
    model(torch.tensor([[1, 2, 3]]))  # pages the weights in
    return tokenizer, model


def iterate_chat_batches(tokenizer, job):
    for prompts in itertools.batched(job["prompts"], job["batch"], strict=False):
        turns = [[{"role": "user", "content": prompt}] for prompt in prompts]
        yield tokenizer.apply_chat_template(
            turns, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
        )


def count_generated_tokens(tokenizer, sequences, prompt_length):
    return int((sequences[:, prompt_length:] != tokenizer.eos_token_id).sum())


def prepare_task(job):
    tokenizer, model = load_model(job)
    activations = []

    def register_hooks(rows):
        for layer in job["layers"]:
            model.model.layers[layer].register_forward_hook(
                lambda module, inputs, output: activations.append(output[:, rows].float().clone())
            )

    def run_generation():
        register_hooks(-1)
        token_count = 0
        for batch in iterate_chat_batches(tokenizer, job):
            options = {"do_sample": False, "cache_implementation": job.get("cache")}
            sequences = model.generate(**batch, max_new_tokens=job["tokens"], **options)
            token_count += count_generated_tokens(tokenizer, sequences, batch["input_ids"].shape[1])
        return token_count

    def run_replay():  # with no logits
        register_hooks(slice(None))
        for sequences in itertools.batched(job["sequences"], job["batch"], strict=False):
            batch = tokenizer.pad(
                {"input_ids": [prompt + response[:-1] for prompt, response in sequences]},
                return_tensors="pt",
            )
            model.model(**batch, use_cache=False)
        return sum(len(tokens) for _, tokens in job["sequences"])

    def run_rollouts():
        temperatures = torch.tensor(job["temperatures"]).clamp(min=1e-4)[:, None]
        options = {"do_sample": True, "top_k": 0, "max_new_tokens": job["tokens"]}
        options["logits_processor"] = [lambda _, logits: logits / temperatures]
        token_count = 0
        for prefix in job["prefixes"]:
            ids, cache = torch.tensor([prefix] * len(temperatures)), None
            if job.get("share_prefill"):
                cache = model.model(ids[:1, :-1]).past_key_values
                cache.batch_repeat_interleave(len(ids))
            mask = torch.ones_like(ids)
            sequences = model.generate(ids, attention_mask=mask, past_key_values=cache, **options)
            token_count += count_generated_tokens(tokenizer, sequences, len(prefix))
        return token_count

    return {"generate": run_generation, "replay": run_replay, "rollouts": run_rollouts}[job["task"]]


if __name__ == "__main__":
    with torch.inference_mode():
        measure_job(prepare_task)
