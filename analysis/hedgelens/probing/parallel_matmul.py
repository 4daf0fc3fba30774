"""Matrix products on a thread pool whose threads sleep while they wait.

OpenBLAS's threads spin on each other inside a product, which stalls a fit on a busy machine. Here
each thread multiplies its own blocks with single-threaded BLAS. The blocks depend only on the
shapes, so the result does not depend on the number of threads.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

_MIN_BLOCK_LENGTH = 1024
_MAX_BLOCK_COUNT = 32

_executor: ContextVar[ThreadPoolExecutor | None] = ContextVar("executor", default=None)


@functools.cache
def _find_blas() -> ThreadpoolController:
    return ThreadpoolController().select(user_api="blas")


def _get_blas_thread_count() -> int:
    return min((library.num_threads for library in _find_blas().lib_controllers), default=1)


@contextlib.contextmanager
def replace_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and give `multiply_in_blocks` as many threads as BLAS had."""
    thread_count = _get_blas_thread_count()
    with contextlib.ExitStack() as stack:
        if thread_count > 1:
            limit_blas = functools.partial(_find_blas().limit, limits=1)
            stack.enter_context(limit_blas())
            # threadpoolctl ignores the limit while another Python thread controls OpenBLAS.
            if _get_blas_thread_count() == 1:
                # A BLAS that is built on OpenMP has a separate limit in each thread.
                executor = ThreadPoolExecutor(thread_count, initializer=limit_blas)
                stack.enter_context(executor)
                stack.callback(_executor.reset, _executor.set(executor))
        yield


def multiply_in_blocks(
    left: Any, right: Any, multiply: Callable[[Any, Any], np.ndarray] = np.matmul
) -> np.ndarray:
    """Return `multiply(left, right)` for two matrices, split along their longest dimension.

    The blocks run in parallel inside `replace_blas_threads`. A sparse `right` is not split.
    """
    row_count, inner_length = left.shape
    length = max(row_count, inner_length, right.shape[1])
    block_count = min(length // _MIN_BLOCK_LENGTH, _MAX_BLOCK_COUNT)
    if block_count < 2 or not isinstance(right, np.ndarray):
        return multiply(left, right)
    bounds = [length * index // block_count for index in range(block_count + 1)]
    blocks = [slice(start, stop) for start, stop in itertools.pairwise(bounds)]
    executor = _executor.get()
    map_blocks: Callable[..., Iterator[np.ndarray]] = executor.map if executor else map
    if length == inner_length:
        terms = map_blocks(lambda block: multiply(left[:, block], right[block]), blocks)
        return functools.reduce(np.add, terms)
    if length == row_count:
        return np.vstack(list(map_blocks(lambda block: multiply(left[block], right), blocks)))
    return np.hstack(list(map_blocks(lambda block: multiply(left, right[:, block]), blocks)))
