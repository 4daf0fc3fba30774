"""End-to-end workflows through Python and the CLI. Imported activations are synthetic."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pandas as pd

from tests.benchmarks.runner import ROOT

WIDTH, TOKENS_PER_RESPONSE = 2048, 200
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEMPLATE = "Forecast this: {{ topic }}"


def benchmark_workflows(full):
    print("\nWorkflows: seconds and peak GB, including process startup")
    (ROOT / "cache/arrays").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "cache/arrays") as directory:
        for response_count in (8, 240):
            benchmark_supplied_responses(Path(directory), response_count)
        for response_count in (40, 240):
            benchmark_imported_activations(Path(directory), response_count)
        benchmark_imported_activations(Path(directory), 2400, full)


def benchmark_supplied_responses(directory, response_count):
    texts = [
        f"Case {i} " + "is likely to go on as it has so far, " * 10 for i in range(response_count)
    ]
    pd.DataFrame({"topic": range(response_count), "text": texts}).to_csv(
        directory / "p.csv", index=False
    )
    python_source = (
        f"p = h.read_prompts('p.csv', template={TEMPLATE!r}, responses='text');"
        f"h.capture({MODEL!r}, p, [20], responses='text', cache='a{response_count}')"
        f".save('c{response_count}')"
    )
    options = f"--layer 20 --responses text --cache b{response_count} -o d{response_count}".split()
    command = ["capture", MODEL, "p.csv", "--template", TEMPLATE, *options]
    print_python_and_cli_timings(
        f"{response_count} supplied responses, from a template", directory, python_source, command
    )


def benchmark_imported_activations(directory, response_count, in_python=True):
    name = f"activations-{response_count}"
    subprocess.run(
        [sys.executable, "-m", __name__, directory / name, str(response_count)], check=True
    )
    run = f"h.Run.from_folder({name!r})"
    fit_source = f"h.probe({run})" if in_python else None
    print_python_and_cli_timings(
        f"probe {response_count} responses",
        directory,
        fit_source,
        ["probe", name, "-o", f"{name}-out"],
    )
    probe_path = f"{name}-out/probe.npz"
    apply_source = f"h.load_probe({probe_path!r}).apply({run})"
    print_python_and_cli_timings(
        f"apply to {response_count} responses",
        directory,
        apply_source,
        ["probe", name, "--apply", probe_path],
    )


def print_python_and_cli_timings(title, directory, python_source, command):
    timings = []
    if python_source:
        python_command = [sys.executable, "-c", f"import hedgelens as h; {python_source}"]
        timings.append(f"Python {measure_command(python_command, directory)}")
    timings.append(f"CLI {measure_command(['hedgelens', *command], directory)}")
    print(f"  {title:<38} {'   '.join(timings)}", flush=True)


def measure_command(command, directory):
    """Return the duration and peak RSS of `command` as text. RSS includes memory-mapped pages."""
    start_time, devnull = time.perf_counter(), subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=directory, stdout=devnull, stderr=devnull)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return f"{time.perf_counter() - start_time:6.1f} s {usage.ru_maxrss / 1e6:4.1f} GB"


def write_activations(directory, count):
    """Run this in a separate process, or the measured processes would inherit its peak RSS."""
    from hedgelens import Run
    from tests.benchmarks.scale import synthesise_activations
    from tests.probing.synthetic import build_random_corpus

    responses, labels = build_random_corpus(count, TOKENS_PER_RESPONSE, rate=0.009)
    tokens = responses[["id", "pieces"]].explode("pieces").rename(columns={"pieces": "piece"})
    Run.from_arrays(tokens, {16: synthesise_activations(labels, WIDTH, directory.parent)}).save(
        directory
    )


if __name__ == "__main__":
    write_activations(Path(sys.argv[1]), int(sys.argv[2]))
