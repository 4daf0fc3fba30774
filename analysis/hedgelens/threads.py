"""The number of threads that llama.cpp and BLAS use, and how long BLAS's idle threads spin."""

import contextlib
import importlib
import os
import re
from collections.abc import Iterator
from contextvars import ContextVar

lazy import joblib
lazy from threadpoolctl import ThreadpoolController

from hedgelens.errors import InputError

THREADS_VARIABLE = "HEDGELENS_THREADS"
MAX_THREAD_COUNT = 512  # GGML_MAX_N_THREADS
# The base-2 logarithm of the cycles that an idle OpenBLAS thread spins before it sleeps. OpenBLAS
# defaults to 28, about 0.1 s, and yields its time slice to any other busy process throughout.
_OPENBLAS_THREAD_TIMEOUT = "18"

_thread_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def get_thread_count() -> int:
    """Return the number of threads to compute with.

    It is the count of the innermost `limit_threads`, else `HEDGELENS_THREADS`, else the number of
    physical cores, limited by the CPU affinity and the container's CPU quota.

    Raises:
        InputError: If `HEDGELENS_THREADS` is not an integer from 1 to `MAX_THREAD_COUNT`.
    """
    thread_limit = _thread_limit.get()
    if thread_limit is not None:
        return thread_limit
    setting = os.environ.get(THREADS_VARIABLE)
    if setting:
        return _parse_thread_count(setting, THREADS_VARIABLE)
    return min(joblib.cpu_count(only_physical_cores=True), MAX_THREAD_COUNT)


@contextlib.contextmanager
def limit_threads(thread_count: int | None) -> Iterator[None]:
    """Run llama.cpp and BLAS with `thread_count` threads inside the `with` block.

    With `None`, the count is `get_thread_count()`, and a lower count that BLAS already has, as
    from `OPENBLAS_NUM_THREADS` or `OMP_NUM_THREADS`, is kept. BLAS's count is process-wide.

    Raises:
        InputError: If `thread_count` is not `None` or an integer from 1 to `MAX_THREAD_COUNT`.
    """
    with contextlib.ExitStack() as stack:
        if thread_count is not None:
            thread_count = _parse_thread_count(thread_count, "`threads`")
            stack.callback(_thread_limit.reset, _thread_limit.set(thread_count))
        blas = _load_blas()
        if thread_count is not None or _exceeds_thread_count(blas):
            stack.enter_context(blas.limit(limits=get_thread_count()))
        yield


def limit_blas_threads() -> None:
    """Lower BLAS's thread count to `get_thread_count()` for the rest of the process."""
    blas = _load_blas()
    if _exceeds_thread_count(blas):
        blas.limit(limits=get_thread_count())


def set_default_blas_timeout() -> None:
    """Make idle OpenBLAS threads sleep early, unless `OPENBLAS_THREAD_TIMEOUT` is already set.

    OpenBLAS reads the variable once, when NumPy or SciPy loads it, and has no function to set it.
    """
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", _OPENBLAS_THREAD_TIMEOUT)


def _load_blas() -> ThreadpoolController:
    # threadpoolctl finds only loaded libraries, and NumPy and SciPy each bundle their own BLAS.
    importlib.import_module("scipy.linalg")
    return ThreadpoolController().select(user_api="blas")


def _exceeds_thread_count(blas: ThreadpoolController) -> bool:
    thread_count = get_thread_count()
    return any(library.num_threads > thread_count for library in blas.lib_controllers)


def _parse_thread_count(value: object, parameter_name: str) -> int:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= MAX_THREAD_COUNT:
        raise InputError(
            f"{parameter_name} is {value!r}; expected an integer from 1 to {MAX_THREAD_COUNT}."
        )
    return int(text)
