"""llama-cpp-python, loaded so that its threads spin only briefly at a barrier before they sleep.

GNU OpenMP spins for milliseconds by default. On a busy machine the thread that it waits for is
often descheduled, and a run stalls at each of a graph's hundreds of barriers.
`OMP_WAIT_POLICY=passive` avoids that, but pays for a wake-up at every barrier on an idle machine.

Import `llama_cpp` from this module: the OpenMP runtime reads its settings once, when it is loaded.
"""

import contextlib
import ctypes
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

__all__ = ["limit_barrier_spinning", "llama_cpp"]

SPIN_COUNT = 300  # iterations of the spin loop: about the cost of one wake-up


def _has_user_wait_policy() -> bool:
    return bool(os.environ.get("OMP_WAIT_POLICY") or os.environ.get("GOMP_SPINCOUNT"))


def _find_loaded_openmp() -> ctypes.CDLL | None:
    """Return the GNU OpenMP runtime if this process has loaded it already, as PyTorch does."""
    try:
        return ctypes.CDLL("libgomp.so.1", os.RTLD_NOLOAD)
    except OSError:
        return None


@contextlib.contextmanager
def _set_default_spin_count() -> Iterator[None]:
    """Set `GOMP_SPINCOUNT` inside the block only, so that no child process inherits it."""
    if _has_user_wait_policy():
        yield
        return
    os.environ["GOMP_SPINCOUNT"] = str(SPIN_COUNT)
    try:
        yield
    finally:
        del os.environ["GOMP_SPINCOUNT"]


_preloaded_openmp = _find_loaded_openmp()
with _set_default_spin_count():
    import llama_cpp


@contextlib.contextmanager
def limit_barrier_spinning() -> Iterator[None]:
    """Shorten the spin inside the block if GNU OpenMP was loaded too early to read `SPIN_COUNT`.

    The runtime spins for only 100 iterations while it manages more threads than there are CPUs
    (see `GOMP_SPINCOUNT` in its manual). A helper thread therefore starts a team of that size,
    which sleeps until the helper exits.
    """
    if _preloaded_openmp is None or _has_user_wait_policy():
        yield
        return
    team_size = (os.cpu_count() or 1) + 1
    no_op = _preloaded_openmp.omp_get_thread_num
    with ThreadPoolExecutor(max_workers=1) as executor:
        executor.submit(_preloaded_openmp.GOMP_parallel, no_op, None, team_size, 0).result()
        yield
