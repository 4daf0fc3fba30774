"""Running each implementation in its own process and environment, and printing a comparison."""

import json
import os
import subprocess
import sys
import time
from operator import itemgetter
from pathlib import Path

ROOT = Path(__file__).parents[2]


def run_job(module, job, *, use_pytorch_environment=False, use_stock_build=False):
    python = ROOT / ".build/rivals/bin/python" if use_pytorch_environment else sys.executable
    environment = os.environ | (
        {"PYTHONPATH": str(ROOT / ".build/stock/site")} if use_stock_build else {}
    )
    command = [python, "-m", f"tests.benchmarks.{module}"]
    process = subprocess.run(
        command, input=json.dumps(job), env=environment, cwd=ROOT, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{module} failed:\n{process.stderr[-3000:]}")
    return json.loads(process.stdout.splitlines()[-1])


def measure_job(prepare):
    """Time the job on stdin. `prepare(job)` returns a function that returns its token count."""
    run_task = prepare(json.load(sys.stdin))
    start_time = time.perf_counter()
    token_count = run_task()
    seconds = time.perf_counter() - start_time
    # Linux only. getrusage would report the parent's peak, if that was higher.
    peak_bytes = 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print(
        json.dumps(
            {"rate": token_count / seconds, "seconds": seconds, "gigabytes": peak_bytes / 1e9}
        )
    )


def print_comparison(title, implementations, round_count):
    """Alternate the `implementations`, and print each one's best round against the first's."""
    print(f"\n{title}", flush=True)
    results_by_round = [
        {name: run() for name, run in implementations.items()} for _ in range(round_count)
    ]
    best_results = {
        name: max((results[name] for results in results_by_round), key=itemgetter("rate"))
        for name in implementations
    }
    hedgelens_rate = next(iter(best_results.values()))["rate"]
    for name, result in best_results.items():
        print(
            f"  {name:<44} {result['rate']:7.1f} tok/s {hedgelens_rate / result['rate']:6.2f}x"
            f" {result['gigabytes']:6.2f} GB {result['seconds']:7.1f} s",
            flush=True,
        )
