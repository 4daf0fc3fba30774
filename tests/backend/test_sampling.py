"""A batch's distributions, on any number of threads, equal those computed row by row."""

import threading
from ctypes import c_int64

import numpy as np
import pytest

from hedgelens.backend import sampling
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.backend.sampling import BatchSoftmax, Distribution
from tests.backend.helpers import decode_in_order, sample_token_ids

TEMPERATURES = [(), (0,), (1,), (0.8, 1), (1e-300, 1e-200, 1.5), (0, 0.8), (1.5,)]


@pytest.fixture(autouse=True)
def split_small_batches(monkeypatch):
    monkeypatch.setattr(sampling, "_MIN_LOGITS_PER_THREAD", 1)


def sample_logits(vocabulary_size):
    shape = len(TEMPERATURES), vocabulary_size
    return 4 * np.random.default_rng(0).standard_normal(shape, np.float32)


def collect_results(distribution):
    rng = np.random.default_rng(0)
    return (
        [distribution.sample_token(temperature, rng) for temperature in (0, 1e-300, 0.8, 1, 1.5)],
        distribution.margin,
        distribution.compute_log_probability(2),
        distribution.compute_entropy(),
        distribution.sum_probabilities((c_int64 * 2)(0, 3)),
    )


@pytest.mark.parametrize("thread_count", [1, 3, 16])
@pytest.mark.parametrize("vocabulary_size", [5, 512, 1003])
@pytest.mark.parametrize("temperatures", [TEMPERATURES, [()] * len(TEMPERATURES)])
def test_batch_results_equal_row_results(thread_count, vocabulary_size, temperatures):
    logits = sample_logits(vocabulary_size)
    logits[:, 1] = -np.inf
    with BatchSoftmax(thread_count) as softmax:
        distributions = softmax.compute_distributions(logits, temperatures)
    for row, distribution in zip(logits, distributions, strict=True):
        assert collect_results(distribution) == collect_results(Distribution(row))


def test_non_finite_rows_are_flagged_and_threads_exit():
    logits = sample_logits(600)
    logits[2, 7], logits[3, 599], logits[6] = np.nan, np.inf, -np.inf
    original_threads = set(threading.enumerate())
    with BatchSoftmax(3) as softmax:
        distributions = softmax.compute_distributions(logits, TEMPERATURES)
        assert set(threading.enumerate()) - original_threads
    assert not set(threading.enumerate()) - original_threads
    assert [index for index, row in enumerate(distributions) if not row.is_finite] == [2, 3, 6]


@pytest.mark.parametrize("target_token_ids", [None, [3]])
def test_decoder_computes_no_softmax_on_demand(tiny_gguf_path, monkeypatch, target_token_ids):
    monkeypatch.setattr(
        sampling._load_sampler(),
        "hedgelens_accumulate_weights",
        lambda *_: pytest.fail("A softmax was computed in the calling thread."),
    )
    requests = [
        Request("", sample_token_ids(9), forced_tokens, max_tokens=4, temperature=temperature)
        for temperature in (0, 0.7, 1.3)
        for forced_tokens in ([], [5, 6])
    ]
    with Model(tiny_gguf_path) as model:
        outputs = decode_in_order(model, requests, target_token_ids=target_token_ids)
    assert max(len(output.tokens) for output in outputs) == 6
