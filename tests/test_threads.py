import os
import subprocess
import sys

import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from hedgelens.cli import main
from hedgelens.errors import InputError
from hedgelens.threads import get_thread_count, limit_blas_threads, limit_threads


@pytest.fixture(autouse=True)
def three_blas_threads(monkeypatch):
    monkeypatch.delenv("HEDGELENS_THREADS", raising=False)
    with limit_threads(None), threadpool_limits(3, "blas"):
        yield


def get_blas_thread_counts():
    return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}


def test_innermost_limit_overrides_variable_and_is_restored(monkeypatch):
    monkeypatch.setenv("HEDGELENS_THREADS", "5")
    with limit_threads(1):
        with limit_threads(None):
            assert (get_thread_count(), get_blas_thread_counts()) == (1, {1})
        with pytest.raises(KeyError), limit_threads(2):
            assert (get_thread_count(), get_blas_thread_counts()) == (2, {2})
            raise KeyError
        assert (get_thread_count(), get_blas_thread_counts()) == (1, {1})
    assert (get_thread_count(), get_blas_thread_counts()) == (5, {3})


@pytest.mark.parametrize(("setting", "expected_count"), [("2", 2), ("5", 3)])
def test_default_limit_never_raises_blas_thread_count(monkeypatch, setting, expected_count):
    monkeypatch.setenv("HEDGELENS_THREADS", setting)
    with limit_threads(None):
        assert get_blas_thread_counts() == {expected_count}
    assert get_blas_thread_counts() == {3}
    limit_blas_threads()
    assert get_blas_thread_counts() == {expected_count}


@pytest.mark.skipif(sys.platform != "linux", reason="needs sched_setaffinity")
def test_default_thread_count_respects_cpu_affinity(monkeypatch):
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    try:
        assert get_thread_count() == 1
    finally:
        os.sched_setaffinity(0, cpus)


@pytest.mark.parametrize("value", [0, -1, 513, 1.5, True, "many"])
def test_invalid_thread_count_is_rejected(monkeypatch, value):
    with pytest.raises(InputError, match=f"`threads` is {value!r}; expected"), limit_threads(value):
        pass
    monkeypatch.setenv("HEDGELENS_THREADS", str(value))
    with pytest.raises(SystemExit, match=f"HEDGELENS_THREADS is '{value}'; expected an integer"):
        main(["status"])


@pytest.mark.parametrize(("setting", "expected_timeout"), [(None, "18"), ("25", "25")])
def test_import_sets_blas_timeout_before_numpy_loads(monkeypatch, setting, expected_timeout):
    monkeypatch.delenv("OPENBLAS_THREAD_TIMEOUT")
    if setting:
        monkeypatch.setenv("OPENBLAS_THREAD_TIMEOUT", setting)
    script = (
        "import os, sys, hedgelens.cli;"
        "print(os.environ['OPENBLAS_THREAD_TIMEOUT'], 'numpy' in sys.modules)"
    )
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert output.split() == [expected_timeout, "False"]


def test_limit_releases_blas_for_other_python_threads():
    script = """
from concurrent.futures import ThreadPoolExecutor
from threadpoolctl import threadpool_info
from hedgelens.threads import limit_threads

def print_blas_thread_counts(thread_count):
    with limit_threads(thread_count):
        print(*{pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"})

print_blas_thread_counts(3)
ThreadPoolExecutor().submit(print_blas_thread_counts, 5).result()
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["3", "5"]
