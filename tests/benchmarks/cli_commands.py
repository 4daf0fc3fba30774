"""The duration of CLI commands when every result is fresh."""

import subprocess
import time

from tests.benchmarks.runner import ROOT

RUN_COUNT_BY_COMMAND = {"hedgelens --help": 5, "hedgelens status --check": 5, "quarto render": 2}
RUN_COUNT_BY_COMMAND["hedgelens figure bits --output _site/bits.svg"] = 5


def benchmark_commands(full):
    print("\nCommands, best of a few runs")
    for command, run_count in RUN_COUNT_BY_COMMAND.items():
        durations = []
        for _ in range(2 * run_count if full else run_count):
            start_time = time.perf_counter()
            subprocess.run(command.split(), cwd=ROOT, check=True, capture_output=True)
            durations.append(time.perf_counter() - start_time)
        print(f"  {command:<28} {min(durations):6.2f} s", flush=True)
