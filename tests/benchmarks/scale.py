"""One layer's probes, from stored rows to diagonals, at Gemma-4's width and up to 2,400 prompts.

Activations are synthetic. Each size runs in its own process. Unless `full`, only the first fold is
fitted and its weights score the others, so every copy of the data is still made.
"""

import json
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from unittest import mock

import numpy as np
import psutil

from hedgelens.cache.mapped_arrays import allocate_zeros
from hedgelens.config.study_schema import Detector
from hedgelens.pipeline.probe_stages import fit_probes
from hedgelens.probing import crossfit
from hedgelens.probing.categories import summarise_diagonals
from hedgelens.probing.heatmaps import build_sparse_heatmap
from hedgelens.probing.metrics import compute_auc_curve
from tests.benchmarks.runner import ROOT
from tests.probing.synthetic import build_random_corpus

SIZES = [(240, 2816), (240, 5632), (2400, 2816)]
TOKENS_PER_RESPONSE = 200


def benchmark_scale(full):
    print(f"\nScale: 30 offsets, 5 folds, {5 if full else 1} fitted")
    for prompt_count, width in SIZES:
        command = [sys.executable, "-m", __name__, json.dumps([prompt_count, width, full])]
        subprocess.run(command, cwd=ROOT, check=True)


def synthesise_activations(labels, width, directory):
    """Return activations with a power-law spectrum and a weak signal of each upcoming event."""
    rng = np.random.default_rng(0)
    loadings = rng.standard_normal((400, width), np.float32)
    loadings *= (np.arange(1, 401, dtype=np.float32) ** -0.5)[:, None]
    event_signal = (
        np.nan_to_num(labels.build_label_matrix(range(1, 31))) * 2 / np.arange(1, 31) ** 0.7
    )
    X = allocate_zeros((len(event_signal), width), directory)
    for start in range(0, len(X), 8000):
        rows = slice(start, start + 8000)
        factors = rng.standard_normal((8000, 400), np.float32)
        factors[:, :30] += event_signal[rows]
        X[rows] = factors @ loadings + (rng.random((8000, width), np.float32) - 0.5) * 3.5
    return X


def measure_size(prompt_count, width, full):
    _, labels = build_random_corpus(prompt_count, TOKENS_PER_RESPONSE, rate=0.0045)
    peak, fits, fit_logistic = [0], [], crossfit.fit_logistic

    def track_peak_memory():
        """Track peak RSS, excluding memory-mapped pages, which the kernel can reclaim."""
        while True:
            memory = psutil.Process().memory_info()
            peak[0] = max(peak[0], memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.05)

    def fit_or_reuse(*arguments):
        if full or not fits:
            fits.append(fit_logistic(*arguments))
        return fits[-1]

    threading.Thread(target=track_peak_memory, daemon=True).start()
    (ROOT / "cache/arrays").mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=ROOT / "cache/arrays") as directory:
        X = synthesise_activations(labels, width, Path(directory))
        start_time = time.perf_counter()
        with mock.patch.object(crossfit, "fit_logistic", fit_or_reuse):
            scores = fit_probes(X, labels, [1.0] * 30, False, False)
        compute_auc_curve(scores, labels)
        summarise_diagonals(build_sparse_heatmap(scores), labels, Detector(), False)
    seconds = time.perf_counter() - start_time
    mapped_bytes = 0 if type(X) is np.ndarray else X.nbytes
    print(
        f"  {len(X):>7,} x {width:<5} {seconds:6.1f} s, {peak[0] / 1e9:4.1f} GB of memory and "
        f"{mapped_bytes / 1e9:.1f} GB mapped for the current fold",
        flush=True,
    )


if __name__ == "__main__":
    measure_size(*json.loads(sys.argv[1]))
