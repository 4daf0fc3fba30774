"""hedgelens, on whichever llama.cpp is first on the path.

The stock llama.cpp baseline runs through it too, with its prefix sharing and its activation hook.
"""

import tempfile
from pathlib import Path

from hedgelens import capture
from hedgelens.backend import limits
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.recorder import record_capture_targets
from hedgelens.backend.requests import Request
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.model_handle import ModelHandle
from tests.benchmarks.runner import measure_job


def prepare_task(job):
    source = {key: job[key] for key in ("revision", "weights")}
    model_handle = ModelHandle(
        ModelSettings(name=job["model"], **source), work_directory, Cache(work_directory)
    )
    if job["batch"] == 1:
        limits.MAX_CELLS = 0

    def run_generation():  # includes loading, decoding and writing the cache
        options = {"cache": work_directory, **source}
        return len(
            capture(job["model"], job["prompts"], job["layers"], job["tokens"], **options).tokens
        )

    def run_replay():
        requests = [
            Request("", prompt, forced_tokens=tokens) for prompt, tokens in job["sequences"]
        ]
        with model_handle.load() as model:
            recorded = record_capture_targets(
                model,
                requests,
                job["layers"],
                work_directory,
                lambda count: None,
                needs_logits=False,
            )
        return sum(len(output.tokens) for output, _ in recorded)

    def run_rollouts():
        requests = [
            Request("", prefix, (), job["tokens"], temperature, seed)
            for prefix in job["prefixes"]
            for seed, temperature in enumerate(job["temperatures"])
        ]
        with model_handle.load() as model:
            return sum(len(output.tokens) for output in decode_requests(model, requests))

    assert model_handle.metadata  # downloads and converts, outside the timing
    return {"generate": run_generation, "replay": run_replay, "rollouts": run_rollouts}[job["task"]]


with tempfile.TemporaryDirectory() as temporary_directory:
    work_directory = Path(temporary_directory)
    measure_job(prepare_task)
