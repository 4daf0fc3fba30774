"""Sampling and scoring a token from each row of logits, through `native/sampling.c`."""

import ctypes
import functools
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_double, c_float, c_int64, c_void_p
from typing import Self

import numpy as np

from hedgelens.backend.native import load_native_library

_BLOCK_SIZE = 256
_MIN_TEMPERATURE = 1e-30  # its inverse is still a finite float32
_MIN_LOGITS_PER_THREAD = 2**20  # fewer take about as long as waking a thread


class _LogitsRowStruct(ctypes.Structure):
    _fields_ = (
        ("logits", c_void_p),
        ("vocabulary_size", c_int64),
        ("top_token", c_int64),
        ("margin", c_float),
        ("entropy", c_float),
        ("log_total", c_double),
    )


@functools.cache
def _load_sampler() -> ctypes.CDLL:
    library = load_native_library()
    row_pointer = ctypes.POINTER(_LogitsRowStruct)
    library.hedgelens_find_top_token.argtypes = (row_pointer,)
    prepare_types = row_pointer, c_int64, c_void_p, c_int64, c_void_p, c_int64
    library.hedgelens_prepare_rows.argtypes = prepare_types
    library.hedgelens_accumulate_weights.argtypes = row_pointer, c_float, c_void_p
    library.hedgelens_sample_token.argtypes = row_pointer, c_float, c_void_p, c_double
    library.hedgelens_sample_token.restype = c_int64
    library.hedgelens_sum_probabilities.argtypes = row_pointer, c_void_p, c_void_p, c_int64
    library.hedgelens_sum_probabilities.restype = c_float
    return library


def _invert_temperature(temperature: float) -> float:
    return 1 / max(temperature, _MIN_TEMPERATURE)


def _count_blocks(vocabulary_size: int) -> int:
    return vocabulary_size // _BLOCK_SIZE + 1


class Distribution:
    """The next-token distribution of float32 `logits`. The softmax is computed on demand.

    `row` and `cumulative_weights`, by inverse temperature, are what `BatchSoftmax` has computed.

    Attributes:
        top_token: The first token with the highest logit.
        margin: The highest logit minus the second highest.
        is_finite: False if any logit is NaN, or the highest is infinite.
    """

    def __init__(
        self,
        logits: np.ndarray,
        row: _LogitsRowStruct | None = None,
        cumulative_weights: dict[float, ctypes.Array] | None = None,
    ) -> None:
        if row is None:
            row = _LogitsRowStruct(logits.ctypes.data, len(logits))
            _load_sampler().hedgelens_find_top_token(row)
        self._logits = logits
        self._row = row
        self._cumulative_weights = cumulative_weights or {}
        self.top_token = self._row.top_token
        self.margin = self._row.margin
        self.is_finite = self._row.top_token >= 0

    def compute_logit_gap(self, token: int) -> float:
        """Return the highest logit minus the logit of `token`."""
        return float(self._logits[self.top_token] - self._logits[token])

    def sample_token(self, temperature: float, rng: np.random.Generator) -> int:
        """Sample from the full softmax at `temperature`: no top-k, top-p, min-p or penalty."""
        if temperature == 0:
            return self.top_token
        inverse_temperature = _invert_temperature(temperature)
        cumulative_weights = self._accumulate_weights(inverse_temperature)
        return _load_sampler().hedgelens_sample_token(
            self._row, inverse_temperature, cumulative_weights, rng.random()
        )

    def exclude_token(self, token: int) -> Distribution:
        """Return the distribution of the other tokens, of which one must have a finite logit."""
        logits = self._logits.copy()
        logits[token] = -np.inf
        return Distribution(logits)

    def compute_log_probability(self, token: int) -> float:
        """Return the log probability of `token` at temperature 1, in nats."""
        self._accumulate_weights(1)
        return -self.compute_logit_gap(token) - self._row.log_total

    def compute_entropy(self) -> float:
        """Return the entropy at temperature 1, in nats."""
        self._accumulate_weights(1)
        return self._row.entropy

    def sum_probabilities(self, token_ids: ctypes.Array) -> float:
        """Return the total probability of `token_ids`, an array of `c_int64`, at temperature 1."""
        return _load_sampler().hedgelens_sum_probabilities(
            self._row, self._accumulate_weights(1), token_ids, len(token_ids)
        )

    def _accumulate_weights(self, inverse_temperature: float) -> ctypes.Array:
        if inverse_temperature not in self._cumulative_weights:
            weights = (c_double * _count_blocks(len(self._logits)))()
            _load_sampler().hedgelens_accumulate_weights(self._row, inverse_temperature, weights)
            self._cumulative_weights[inverse_temperature] = weights
        return self._cumulative_weights[inverse_temperature]


class BatchSoftmax:
    """Computes the distributions of a batch on up to `thread_count` threads.

    One thread computes all of a row, so no result depends on `thread_count`.
    """

    def __init__(self, thread_count: int) -> None:
        self._thread_count = thread_count
        self._executor = ThreadPoolExecutor(thread_count)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._executor.shutdown()

    def compute_distributions(
        self, logits: np.ndarray, temperatures: Sequence[Collection[float]]
    ) -> list[Distribution]:
        """Return the distribution of each row of `logits`.

        Args:
            logits: float32, shape `(row_count, vocabulary_size)`, with contiguous rows.
            temperatures: For each row, those whose softmax is computed now. Scores use that of
                temperature 1. Any other is computed on demand, in the calling thread.
        """
        row_count, vocabulary_size = logits.shape
        inverses_by_row = [
            [_invert_temperature(temperature) for temperature in row_temperatures if temperature]
            for row_temperatures in temperatures
        ]
        temperature_count = max(map(len, inverses_by_row))
        block_count = _count_blocks(vocabulary_size)
        inverses = (c_float * temperature_count * row_count)(*map(tuple, inverses_by_row))
        weights = (c_double * block_count * temperature_count * row_count).from_buffer(
            np.empty((row_count, temperature_count, block_count))
        )
        address, stride = logits.ctypes.data, logits.strides[0]
        rows = (_LogitsRowStruct * row_count)(
            *((address + index * stride, vocabulary_size) for index in range(row_count))
        )

        def prepare_rows(start: int, stop: int) -> None:
            _load_sampler().hedgelens_prepare_rows(
                rows[start],
                stop - start,
                inverses[start],
                temperature_count,
                weights[start],
                block_count,
            )

        task_count = min(self._thread_count, row_count, logits.size // _MIN_LOGITS_PER_THREAD)
        if task_count <= 1:
            prepare_rows(0, row_count)
        else:
            bounds = [row_count * index // task_count for index in range(task_count + 1)]
            list(self._executor.map(prepare_rows, bounds[:-1], bounds[1:]))
        return [
            Distribution(
                logits[index], rows[index], dict(zip(row_inverses, weights[index], strict=False))
            )
            for index, row_inverses in enumerate(inverses_by_row)
        ]
