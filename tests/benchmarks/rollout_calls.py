"""The rollout heatmap at equal standard error, and the latency of a second one-token call."""

import statistics
import tempfile
import time

import numpy as np

import hedgelens
from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.inference.target_tokens import TargetTokens
from tests import hub
from tests.benchmarks.model_runs import build_job, build_pytorch_runner
from tests.benchmarks.runner import ROOT

WORDS = ("a", "of", "the")  # frequent, so that a few responses give a stable mean variance
OFFSET_COUNT, BRANCH_COUNT, PLAIN_SAMPLE_COUNT = 8, 8, 4


def capture_responses(model, prompt_count, token_count, cache):
    options = {"revision": hub.REVISIONS[model], "cache": cache}
    prompts = hedgelens.read_prompts(ROOT / "paper/prompts/forecasts.csv")[:prompt_count]
    return hedgelens.capture(model, prompts, [], token_count, **options)


def benchmark_heatmap(full):
    if full:
        compare_heatmaps(hub.SMOLLM2_360M, 4, 200)
    else:
        compare_heatmaps(hub.SMOLLM2_135M, 2, 48)


def compare_heatmaps(model, response_count, token_count):
    """Loading is not timed. Only hedgelens writes to disk and computes standard errors."""
    with tempfile.TemporaryDirectory() as cache:
        run = capture_responses(model, response_count, token_count, cache)
        with run._corpus.model_handle.load() as loaded_model:
            vocabulary = ChatTokenizer(loaded_model).vocabulary
            target_ids = TargetTokens(vocabulary, WORDS).select(
                vocabulary.tokenize_continuation("a")
            )
        start_time = time.perf_counter()
        heatmap = run.estimate_heatmap(words=WORDS, offsets=OFFSET_COUNT, branch_count=BRANCH_COUNT)
        variance = np.square(heatmap.cells["standard_error"]).mean()
        seconds = time.perf_counter() - start_time
    hedgelens.release_models()
    sequences = [
        [row.prompt_tokens.tolist(), row.tokens.tolist()] for row in run.responses.itertuples()
    ]
    job = build_job(
        model, "heatmap", sequences=sequences, target_ids=target_ids, tokens=OFFSET_COUNT
    )
    job |= {"branch_count": BRANCH_COUNT, "sample_count": PLAIN_SAMPLE_COUNT}
    rival = build_pytorch_runner(job, "with_transformers_heatmap")()
    scale = rival["plain_variance"] / variance
    plain_name = f"transformers, {scale * PLAIN_SAMPLE_COUNT:.0f} plain rollouts an anchor"
    print(
        f"\nRollout heatmap: {model}, {len(run.tokens)} anchors x {OFFSET_COUNT} offsets, "
        f"root mean square standard error {np.sqrt(variance):.4f}"
    )
    for name, other_seconds in {
        "hedgelens": seconds,
        "transformers, the same branches by hand": rival["branch_seconds"],
        f"{plain_name} (scaled from {PLAIN_SAMPLE_COUNT})": rival["plain_seconds"] * scale,
    }.items():
        print(f"  {name:<60} {other_seconds:7.1f} s {other_seconds / seconds:6.2f}x", flush=True)


def benchmark_second_call(full):
    print("\nA one-token `fork` that is not cached: seconds")
    for model in (hub.SMOLLM2_135M, hub.SMOLLM2_1_7B) if full else (hub.SMOLLM2_135M,):
        with tempfile.TemporaryDirectory() as cache:
            run = capture_responses(model, 2, 12, cache)
            first_id, other_id = run.prompts["id"]
            hedgelens.release_models()
            calls = [(first_id, anchor) for anchor in range(8)] + [(other_id, 8)]
            durations = []
            for prompt_id, anchor in calls:
                start_time = time.perf_counter()
                run.fork(prompt_id, anchor, max_tokens=1)
                durations.append(time.perf_counter() - start_time)
        print(
            f"  {model}: first {durations[0]:.2f}, second {durations[1]:.2f}, later anchors "
            f"{statistics.median(durations[2:-1]):.2f}, another response {durations[-1]:.2f}",
            flush=True,
        )
