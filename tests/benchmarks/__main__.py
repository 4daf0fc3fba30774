"""`make bench`: hedgelens against each baseline, with ratios and peak memory."""

import argparse

from tests.benchmarks import (
    cli_commands,
    gpu_runs,
    interventions,
    model_runs,
    probe_fits,
    rollout_calls,
    scale,
    workflows,
)

BENCHMARKS = {
    "headline": model_runs.benchmark_main_model,
    "large": model_runs.benchmark_large_model,
    "generate": model_runs.benchmark_generation,
    "replay": model_runs.benchmark_replay,
    "rollouts": model_runs.benchmark_rollouts,
    "heatmap": rollout_calls.benchmark_heatmap,
    "latency": rollout_calls.benchmark_second_call,
    "patching": interventions.benchmark_patching,
    "steering": interventions.benchmark_steering,
    "overhead": model_runs.benchmark_capture_overhead,
    "probes": probe_fits.benchmark_probe_fits,
    "routes": workflows.benchmark_workflows,
    "scale": scale.benchmark_scale,
    "interfaces": cli_commands.benchmark_commands,
    "sampling": gpu_runs.benchmark_sampling,
    "gpu": gpu_runs.benchmark_gpu_generation,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument(
    "parts", nargs="*", metavar="PART", help=f"of {', '.join(BENCHMARKS)}; all by default"
)
parser.add_argument(
    "--full", action="store_true", help="run whole jobs, at every batch size, twice"
)
options = parser.parse_args()
for name in options.parts or BENCHMARKS:
    BENCHMARKS[name](options.full)
