"""A random model of Gemma-4-26B-A4B's shape on a GPU, and the host's sampling time per token."""

import functools
import statistics
import tempfile
import time
from ctypes import c_int64
from pathlib import Path

import numpy as np

from hedgelens.backend.devices import find_gpus
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.recorder import record_capture_targets
from hedgelens.backend.requests import Request
from hedgelens.backend.sampling import BatchSoftmax
from hedgelens.threads import get_thread_count
from tests.benchmarks.runner import measure_job, print_comparison, run_job
from tests.gemma_shapes import GemmaShape
from tests.quantized_gemma import write_quantized_gemma

MIN_GPU_BYTES = 75e9  # transformers holds the model in bfloat16
JOB = {"prompt_count": 240, "prompt_length": 56, "tokens": 200, "layers": [5, 10, 15, 20, 25, 28]}


def benchmark_sampling(is_full):
    """Print the median microseconds per token to sample and score 240 rows of Gemma's logits."""
    rng = np.random.default_rng(0)
    logits = 3 * rng.standard_normal((240, GemmaShape.vocabulary_size), np.float32)
    target_ids = (c_int64 * 32)(*range(32))

    def time_batch(softmax, temperature, has_scores):
        start_time = time.perf_counter()
        temperatures = [{temperature, 1} if has_scores else {temperature}] * len(logits)
        for distribution in softmax.compute_distributions(logits, temperatures):
            token = distribution.sample_token(temperature, rng)
            distribution.compute_logit_gap(token)
            if has_scores:
                distribution.compute_log_probability(token)
                distribution.compute_entropy()
                distribution.sum_probabilities(target_ids)
        return 1e6 * (time.perf_counter() - start_time) / len(logits)

    print("\nSampling from 262,144 logits, in microseconds per token")
    for temperature, has_scores in ((0, False), (0, True), (0.8, False), (0.8, True)):
        line = f"  temperature {temperature:<3} {'with' if has_scores else 'no':<4} scores"
        for thread_count in sorted({1, get_thread_count()}):
            with BatchSoftmax(thread_count) as softmax:
                times = [time_batch(softmax, temperature, has_scores) for _ in range(15)]
            line += f" {statistics.median(times):6.1f} ({thread_count} threads)"
        print(line, flush=True)


def benchmark_gpu_generation(is_full):
    """Compare generation with capture, on random weights, if there is a large enough GPU."""
    if not any(gpu.free_bytes >= MIN_GPU_BYTES for gpu in find_gpus()):
        print(f"\nThe gpu part is skipped: it needs a GPU with {MIN_GPU_BYTES / 1e9:.0f} GB free.")
        return
    with tempfile.TemporaryDirectory() as directory:
        path = write_quantized_gemma(Path(directory, "m.gguf"), GemmaShape())
        implementations = {
            "hedgelens, Q4_K_M": functools.partial(run_job, "gpu_runs", JOB | {"model": str(path)})
        }
        for method in ("loop", "cuda_graph"):
            implementations[f"transformers, bf16, {method}"] = functools.partial(
                run_job,
                "with_transformers_gpu",
                JOB | {"method": method},
                use_pytorch_environment=True,
            )
        title = "Gemma-4-26B-A4B's shape on a GPU, 240 prompts x 200 tokens"
        print_comparison(title, implementations, 2 if is_full else 1)


def prepare_task(job):
    """Load the model and warm it up. The task includes hashing and writing the activations."""
    model = Model(Path(job["model"]))
    shape = job["prompt_count"], job["prompt_length"]
    prompts = np.random.default_rng(0).integers(0, model.vocabulary_size, shape).tolist()

    def run_generation(max_tokens=job["tokens"]):
        requests = [Request("", prompt, max_tokens=max_tokens) for prompt in prompts]
        with tempfile.TemporaryDirectory() as directory:
            recorded = record_capture_targets(
                model, requests, job["layers"], Path(directory), lambda count: None
            )
        return sum(len(output.tokens) for output, _ in recorded)

    run_generation(4)
    return run_generation


if __name__ == "__main__":
    measure_job(prepare_task)
