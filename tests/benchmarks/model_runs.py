"""Generation, replay and rollouts against transformers, nnsight and stock llama.cpp.

A baseline's batches are independent, so unless `full` it runs only one batch, at the same rate.
"""

import functools
import statistics
import time
from pathlib import Path

from hedgelens.api.project_experiments import load_registry
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.requests import Request
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.pipeline.layers import select_layers
from hedgelens.pipeline.pipeline import load_pipeline
from tests import hub
from tests.benchmarks.runner import ROOT, print_comparison, run_job

LAYER_COUNTS = {hub.SMOLLM2_135M: 30, hub.SMOLLM2_360M: 32, hub.SMOLLM2_1_7B: 24}
LAYERS = {model: select_layers(depth, None).probed for model, depth in LAYER_COUNTS.items()}


@functools.cache
def load_responses():
    study_path = ROOT / "paper/studies/main.toml"
    cache = Cache(ROOT / "cache", may_compute=False)
    pipeline = load_pipeline(study_path, cache, load_registry(ROOT))
    return pipeline.context.datasets.load_condition_corpus("smollm2-360m").load()


def build_prompts(count, long=False):
    """Return `count` prompts. With `long`, about 250 unshared tokens precede each question."""
    if not long:
        return load_responses()["prompt"][:count].tolist()
    texts = [b"".join(pieces).decode(errors="ignore") for pieces in load_responses()["pieces"]]
    questions = enumerate(build_prompts(count))
    return [
        f"{(texts[i] + texts[i - 1] + texts[i - 2])[:1100]}\n\n{question}"
        for i, question in questions
    ]


def build_job(model, task, **options):
    source = {"model": model, "revision": hub.REVISIONS[model], "layers": LAYERS[model]}
    return {**source, "task": task, "weights": "q8_0", "batch": None, **options}


def build_hedgelens_runner(job):
    return lambda: run_job("with_llama_cpp", job)


def build_stock_runner(job, **overrides):
    return lambda: run_job("with_llama_cpp", job | overrides, use_stock_build=True)


def build_pytorch_runner(job, module="with_transformers", **overrides):
    return lambda: run_job(
        module, job | {"weights": select_pytorch_dtype()} | overrides, use_pytorch_environment=True
    )


def select_fastest(label, choices, build_runner):
    rates = {choice: build_runner(choice)()["rate"] for choice in choices}
    print(
        f"\nPilot, {label}: " + ", ".join(f"{key} {rate:.1f} tok/s" for key, rate in rates.items())
    )
    return max(rates, key=rates.get)


@functools.cache
def select_pytorch_dtype():
    job = build_job(hub.SMOLLM2_135M, "generate", prompts=build_prompts(4), tokens=4, batch=4)

    def build_runner(dtype):
        return lambda: run_job(
            "with_transformers", job | {"weights": dtype}, use_pytorch_environment=True
        )

    return select_fastest("transformers", ["bfloat16", "float32"], build_runner)


@functools.cache
def select_stock_weights():
    job = build_job(hub.SMOLLM2_135M, "generate", prompts=build_prompts(32), tokens=8)
    return select_fastest(
        "stock llama.cpp",
        ["q8_0", "bf16", "f16", "f32"],
        lambda weights: build_stock_runner(job, weights=weights),
    )


def compare_generation(model, count, tokens, full, long=False):
    job = build_job(model, "generate", prompts=build_prompts(count, long), tokens=tokens)

    def slice_job(batch):
        return {"prompts": job["prompts"][: None if full else batch], "batch": batch}

    implementations = {"hedgelens": build_hedgelens_runner(job)}
    if count > 1:
        weights = select_stock_weights()
        name = f"stock llama.cpp, batched, {weights}"
        implementations[name] = build_stock_runner(job, weights=weights, **slice_job(60))
    if full or count < 120:
        implementations["stock llama.cpp, one at a time, q8_0"] = build_stock_runner(
            job, **slice_job(2) | {"batch": 1}
        )
    for batch in sorted({min(count, size) for size in ((30, 60, 120, 240) if full else (60,))}):
        implementations[f"transformers, {select_pytorch_dtype()}, batch {batch}"] = (
            build_pytorch_runner(job, **slice_job(batch))
        )
    if full or count < 120:  # it adds work to transformers, so it cannot be the fastest
        implementations[f"nnsight, {select_pytorch_dtype()}"] = build_pytorch_runner(
            job, "with_nnsight", **slice_job(60)
        )
    title = (
        f"Generate and capture: {model}, {count} {'long' if long else 'short'} x {tokens} tokens"
    )
    print_comparison(title, implementations, 2 if full else 1)


def benchmark_main_model(full):
    compare_generation(hub.SMOLLM2_360M, 240, 200, full)


def benchmark_large_model(full):
    compare_generation(hub.SMOLLM2_1_7B, 240 if full else 120, 200, full)


def benchmark_generation(full):
    for count in (1, 16):
        compare_generation(hub.SMOLLM2_360M, count, 48, full)
    compare_generation(hub.SMOLLM2_360M, 1, 48, full, long=True)
    compare_generation(hub.SMOLLM2_135M, 16, 48, full, long=True)
    compare_generation(hub.SMOLLM2_135M, 240, 48, full)


def load_token_sequences(count):
    rows = load_responses()[:count].itertuples()
    return [[row.prompt_tokens.tolist(), row.tokens.tolist()] for row in rows]


def benchmark_replay(full):
    for model, count in ((hub.SMOLLM2_360M, 120), (hub.SMOLLM2_1_7B, 32), (hub.SMOLLM2_135M, 120)):
        job = build_job(model, "replay", sequences=load_token_sequences(count))
        implementations = {"hedgelens": build_hedgelens_runner(job)}
        for batch in (1, 4, 8, 30) if full else (4, 8):
            sequences = job["sequences"][: None if full else 8]
            name = f"transformers, {select_pytorch_dtype()}, batch {batch}"
            implementations[name] = build_pytorch_runner(job, batch=batch, sequences=sequences)
        print_comparison(
            f"Replay: {model}, {count} stored responses", implementations, 2 if full else 1
        )


def benchmark_rollouts(full):
    sequences = load_token_sequences(40 if full else 8)
    prefixes = [
        prompt + tokens[: 20 + 37 * i % 160] for i, (prompt, tokens) in enumerate(sequences)
    ]
    temperatures = [0.0] + [0.7] * 5 + [1.5] * 5
    job = build_job(
        hub.SMOLLM2_360M, "rollouts", prefixes=prefixes, tokens=10, temperatures=temperatures
    )
    median_prefixes = sorted(prefixes, key=len)[3:5]
    implementations = {
        "hedgelens": build_hedgelens_runner(job),
        "transformers generate": build_pytorch_runner(
            job, prefixes=prefixes if full else median_prefixes
        ),
        "transformers, prefill shared by hand": build_pytorch_runner(job, share_prefill=True),
    }
    print_comparison(
        f"Rollouts: {hub.SMOLLM2_360M}, {len(prefixes)} anchors x 11 x 10 tokens",
        implementations,
        2 if full else 1,
    )


def benchmark_capture_overhead(full):
    """Alternate short runs, because the effect is smaller than the drift between long ones."""
    source = ModelSettings(name=hub.SMOLLM2_135M, revision=hub.REVISIONS[hub.SMOLLM2_135M])
    requests = [Request("", [1000 + i], max_tokens=6) for i in range(60)]
    with ModelHandle(source, Path(), Cache(ROOT / "cache")).load() as model:

        def time_decoding(layers):
            start_time = time.perf_counter()
            list(decode_requests(model, requests, layers))
            return time.perf_counter() - start_time

        ratios = [
            time_decoding(LAYERS[hub.SMOLLM2_135M]) / time_decoding(()) - 1
            for _ in range(41 if full else 11)
        ]
    low, median, high = statistics.quantiles(ratios)
    print(f"\nCapturing six layers adds {median:.1%} (quartiles {low:.1%} and {high:.1%})")
