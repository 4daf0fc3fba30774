import ast
import os
import subprocess
import sys

import psutil
import pytest

from hedgelens.backend import bindings
from hedgelens.backend.context import Context
from hedgelens.locations import PACKAGE_DIRECTORY

needs_gnu_openmp = pytest.mark.skipif(
    bindings._find_loaded_openmp() is None, reason="llama.cpp was built without GNU OpenMP"
)


@pytest.fixture(autouse=True)
def default_wait_policy(monkeypatch):
    monkeypatch.delenv("OMP_WAIT_POLICY", raising=False)
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)


@needs_gnu_openmp
@pytest.mark.parametrize(
    ("user_settings", "expected_spin_count"),
    [({}, 300), ({"OMP_WAIT_POLICY": "passive"}, 0), ({"GOMP_SPINCOUNT": "7"}, 7)],
)
def test_openmp_reads_default_spin_count_unless_user_set_one(user_settings, expected_spin_count):
    script = "import os, hedgelens.backend.bindings; print(os.environ.get('GOMP_SPINCOUNT'))"
    environment = os.environ | user_settings | {"OMP_DISPLAY_ENV": "verbose"}
    process = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert f"GOMP_SPINCOUNT = '{expected_spin_count}'" in process.stderr
    assert process.stdout.strip() == user_settings.get("GOMP_SPINCOUNT", "None")


@needs_gnu_openmp
def test_context_oversubscribes_preloaded_openmp_unless_user_set_a_policy(model, monkeypatch):
    def count_started_threads():
        initial_ids = {thread.id for thread in psutil.Process().threads()}
        with Context(model, 1, 16):
            return len({thread.id for thread in psutil.Process().threads()} - initial_ids)

    monkeypatch.setattr(bindings, "_preloaded_openmp", bindings._find_loaded_openmp())
    assert count_started_threads() > os.cpu_count()
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert count_started_threads() == 0


def test_only_bindings_module_imports_llama_cpp():
    importers = set()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            match node:
                case ast.Import([ast.alias("llama_cpp")]) | ast.ImportFrom("llama_cpp"):
                    importers.add(path.name)
    assert importers == {"bindings.py"}
