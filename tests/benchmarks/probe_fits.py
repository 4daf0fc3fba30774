"""OffsetProbes against scikit-learn, on real activations of the study's responses.

scikit-learn is stopped as soon as it reaches a target objective, which no user could know: that of
OffsetProbes, and one 0.1% higher. It fits one offset at a time, so unless `full` it fits three and
its time is extrapolated.
"""

import time
import warnings
from unittest import mock

import numpy as np
from scipy import optimize
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import scale

from hedgelens import OffsetProbes
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.requests import Request
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import build_labels, list_offsets
from hedgelens.probing.word_lists import HEDGES
from tests import hub
from tests.benchmarks.model_runs import load_responses
from tests.benchmarks.runner import ROOT

OFFSET_COUNT, NEAR_OPTIMUM_RATIO = 30, 1.001
CASES = [(hub.SMOLLM2_360M, [27]), (hub.SMOLLM2_360M, [21, 30])]


def capture_activations(model, layers):
    """Return the standardised activations of 192 stored responses in `model`, and their labels."""
    responses = load_responses()[:192]
    requests = [
        Request("", row.prompt_tokens.tolist(), row.tokens.tolist())
        for row in responses.itertuples()
    ]
    source = ModelSettings(name=model, revision=hub.REVISIONS[model])
    with ModelHandle(source, ROOT, Cache(ROOT / "cache")).load() as loaded_model:
        outputs = sorted(
            decode_requests(loaded_model, requests, layers, stop_layer=max(layers)),
            key=lambda output: output.index,
        )
    X = np.vstack(
        [np.hstack([output.activations[layer] for layer in layers]) for output in outputs]
    )
    return scale(X.astype(float)).astype(np.float32), build_labels(
        responses, EventSpec(HEDGES), None, 5, 0
    ).build_label_matrix(list_offsets(OFFSET_COUNT))


def compute_objective(X, y, weights, intercept):
    margins = ((1 - 2 * y) * (X @ weights + intercept)).astype(float)
    return float(weights @ weights) / 2 + np.logaddexp(0, margins[~np.isnan(y)]).sum()


def time_call(function, *arguments):
    start_time = time.perf_counter()
    return function(*arguments), time.perf_counter() - start_time


def trace_lbfgs(X, y, target_objective, timeout):
    """Return the elapsed seconds and the objective after each iteration."""
    minimize, start_time, trace = optimize.minimize, time.perf_counter(), []

    def record_iteration(intermediate_result):
        objective = intermediate_result.fun * len(y)  # scikit-learn minimises the mean
        trace.append((time.perf_counter() - start_time, objective))
        if objective <= target_objective or trace[-1][0] > timeout:
            raise StopIteration

    def minimize_with_callback(*arguments, **options):
        return minimize(*arguments, **options | {"callback": record_iteration})

    with mock.patch.object(optimize, "minimize", minimize_with_callback):
        LogisticRegression(tol=0, max_iter=10_000).fit(X, y)
    return trace


def build_newton_tracer(solver):
    def trace_newton(X, y, target_objective, timeout):
        model = LogisticRegression(solver=solver, tol=0, max_iter=1, warm_start=True)
        trace = [(0, np.inf)]
        with mock.patch("sklearn.utils.validation._assert_all_finite"):  # once would be enough
            while trace[-1][0] < timeout and trace[-1][1] > target_objective:
                elapsed = trace[-1][0] + time_call(model.fit, X, y)[1]
                trace.append(
                    (elapsed, compute_objective(X, y, model.coef_[0], model.intercept_[0]))
                )
        return trace

    return trace_newton


def time_fastest_solver(x, y, target_objective, solvers):
    """Return the fastest solver's seconds to the `target_objective`, and to 0.1% above it."""
    best_seconds = np.array([np.inf, np.inf])
    for solver in solvers:
        trace = solver(x, y, target_objective, timeout=min(best_seconds[0], 120))
        times = [
            next((seconds for seconds, value in trace if value <= threshold), np.inf)
            for threshold in (target_objective, target_objective * NEAR_OPTIMUM_RATIO)
        ]
        best_seconds = np.minimum(best_seconds, times)
    return best_seconds


def benchmark_probe_fits(full):
    for model, layers in CASES:
        X, Y = capture_activations(model, layers)
        probes, hedgelens_seconds = time_call(OffsetProbes().fit, X, Y)
        solvers = [
            trace_lbfgs,
            build_newton_tracer("newton-cg"),
            build_newton_tracer("newton-cholesky"),
        ]
        offsets = list(range(OFFSET_COUNT)) if full else [1, 9, 19]
        seconds, excesses = np.zeros(3), []
        for offset_index in offsets:
            has_label = ~np.isnan(Y[:, offset_index])
            x, y = X[has_label], Y[has_label, offset_index]
            target_objective = compute_objective(
                x, y, probes.coef_[offset_index], probes.intercept_[offset_index]
            )
            with warnings.catch_warnings(action="ignore"):
                default_model, elapsed = time_call(LogisticRegression().fit, x, y)
                seconds += [*time_fastest_solver(x, y, target_objective, solvers), elapsed]
            excesses.append(
                compute_objective(x, y, default_model.coef_[0], default_model.intercept_[0])
                / target_objective
                - 1
            )
        print(
            f"\nProbes: {OFFSET_COUNT} offsets, {X.shape[0]} x {X.shape[1]}, "
            f"{model}, layers {layers}"
        )
        print(f"  {'hedgelens':<56}{hedgelens_seconds:7.1f} s")
        names = (
            "to the same objective",
            "to 0.1% above it",
            f"by default, {np.mean(excesses):.0%} above it",
        )
        for name, elapsed in zip(names, seconds * OFFSET_COUNT / len(offsets), strict=True):
            print(
                f"  scikit-learn {name:<43}{elapsed:7.1f} s {elapsed / hedgelens_seconds:6.1f}x",
                flush=True,
            )
