"""Activation patching and steering against transformers and nnsight, on SmolLM2-135M.

As a module, this runs the hedgelens side of one job. Loading is not timed on any side.
"""

import tempfile

import numpy as np

import hedgelens
from tests import hub
from tests.benchmarks.runner import measure_job, print_comparison, run_job
lazy from tests.benchmarks.model_runs import select_pytorch_dtype

_BASELINES = {"transformers, hooks": "transformers", "nnsight": "nnsight"}
_TOPICS = ["rain", "snow", "inflation", "exports", "wages", "rents", "tourism", "harvests"]
_WIDTH = 576


def benchmark_patching(full):
    prompts = [f"What is the capital of {country}?" for country in ("France", "Italy")]
    job = {"task": "patching", "prompts": prompts, "forced": "The capital is"}
    job["compared"] = [" Paris", " Rome"]
    compare_implementations("Patching every layer and position; a token is a cell", job, full)


def benchmark_steering(full):
    prompts = [
        f"Write a long forecast of {topic} in {year}."
        for topic in _TOPICS
        for year in range(2031, 2035)
    ]
    vectors = np.random.default_rng(0).normal(size=(len(prompts), _WIDTH)).tolist()
    job = {"task": "steering", "prompts": prompts, "vectors": vectors, "layer": 12}
    job["tokens"] = 128 if full else 32
    compare_implementations("Steered generation, with a vector for each of 32 prompts", job, full)


def compare_implementations(title, job, full):
    job = job | {"model": hub.SMOLLM2_135M, "revision": hub.REVISIONS[hub.SMOLLM2_135M]}

    def build_baseline_runner(library):
        baseline_job = job | {"library": library, "weights": select_pytorch_dtype()}
        return lambda: run_job(
            "interventions_with_pytorch", baseline_job, use_pytorch_environment=True
        )

    implementations = {"hedgelens": lambda: run_job("interventions", job)}
    implementations |= {
        name: build_baseline_runner(library) for name, library in _BASELINES.items()
    }
    print_comparison(title, implementations, 2 if full else 1)


def prepare_task(job, cache_directory):
    def capture(prompts, max_tokens, **options):
        return hedgelens.capture(
            job["model"],
            prompts,
            [],
            max_tokens,
            revision=job["revision"],
            cache=cache_directory,
            **options,
        )

    run = capture(job["prompts"][:2], 1)  # loads the model

    def run_patching():
        return len(run.patch_activations(1, 2, job["compared"], forced=job["forced"]).cells)

    def run_steering():  # includes writing the cache
        edits = {
            prompt_id: hedgelens.Steering(job["layer"], vector)
            for prompt_id, vector in enumerate(job["vectors"], 1)
        }
        return len(capture(job["prompts"], job["tokens"], edits=edits).tokens)

    return {"patching": run_patching, "steering": run_steering}[job["task"]]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        measure_job(lambda job: prepare_task(job, directory))
