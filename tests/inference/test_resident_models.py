import os
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd
import pytest

import hedgelens
from hedgelens.backend.loaded_model import Model
from hedgelens.inference import resident_models
from hedgelens.inference.resident_models import use_resident_model
from hedgelens.inference.rollouts import Rollouts

TIMEOUT_SECONDS = 60


class FakeModel:
    def __init__(self, path):
        self.closed = threading.Event()

    def close(self):
        assert not self.closed.is_set()
        self.closed.set()


@pytest.fixture(autouse=True)
def set_available_memory(monkeypatch):
    def set_bytes(byte_count):
        monkeypatch.setattr(resident_models, "get_available_memory_bytes", lambda **_: byte_count)

    monkeypatch.setattr(resident_models, "get_total_memory_bytes", lambda: 10e9)
    set_bytes(5e9)
    return set_bytes


@pytest.fixture
def path(tmp_path):
    (tmp_path / "a.gguf").write_text("a")
    return tmp_path / "a.gguf"


def use_once(path):
    with use_resident_model(path, FakeModel) as model:
        return model


def test_calls_and_runs_share_one_load(tiny_gguf_path, tmp_path, monkeypatch):
    loaded_paths, initialise = [], Model.__init__
    monkeypatch.setattr(
        Model, "__init__", lambda self, path: loaded_paths.append(path) or initialise(self, path)
    )
    for prompt in ("Why?", "How?"):
        run = hedgelens.capture(tiny_gguf_path, [prompt], [1], 4, cache=tmp_path)
        run.fork("1", 2, 2)
        run.prompt_activations(1)
    assert loaded_paths == [tiny_gguf_path]
    hedgelens.release_models()
    run.fork("1", 3, 2)
    assert len(loaded_paths) == 2


def test_replaced_file_gives_the_new_model(write_tiny_gguf, tmp_path):
    paths, responses = [write_tiny_gguf(seed=seed) for seed in (1, 2)], []
    for source in paths:
        shutil.copyfile(source, tmp_path / "m.gguf")
        run = hedgelens.capture(tmp_path / "m.gguf", ["Why?"], [], 8, cache=tmp_path / "a")
        responses.append(run.tokens["token"].tolist())
    expected = hedgelens.capture(paths[1], ["Why?"], [], 8, cache=tmp_path / "b")
    assert responses[0] != responses[1] == expected.tokens["token"].tolist()


def test_idle_model_is_freed_before_another_is_loaded(path):
    first, other_path = use_once(path), shutil.copy(path, path.with_name("b.gguf"))
    with use_resident_model(other_path, lambda _: first.closed.is_set() and FakeModel(_)) as second:
        assert second


def test_model_in_use_is_never_freed(path, set_available_memory):
    with use_resident_model(path, FakeModel) as model:
        set_available_memory(0)
        assert use_once(path) is model
        path.write_text("changed")
        assert use_once(path) is not model
        hedgelens.release_models()
        assert not model.closed.is_set()
    assert model.closed.is_set()


@pytest.mark.parametrize("cause", ["memory", "deleted file", "timeout"])
def test_idle_model_is_freed_in_the_background(cause, path, set_available_memory, monkeypatch):
    model = use_once(path)
    assert not model.closed.is_set()
    if cause == "memory":
        set_available_memory(1e9)
    elif cause == "timeout":
        monkeypatch.setattr(resident_models, "IDLE_TIMEOUT_SECONDS", 0)
    else:
        path.unlink()
    assert model.closed.wait(TIMEOUT_SECONDS)


def test_allocation_frees_the_model_only_if_it_does_not_fit(path):
    model = use_once(path)
    resident_models.reserve_memory(2e9)
    assert not model.closed.is_set()
    resident_models.reserve_memory(4e9)
    assert model.closed.is_set()


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_forked_child_neither_uses_nor_frees_the_parents_model(path):
    model = use_once(path)
    if not (child_pid := os.fork()):
        try:
            os._exit(int(use_once(path) is model or model.closed.is_set()))
        finally:
            os._exit(2)
    assert os.waitpid(child_pid, 0)[1] == 0
    assert use_once(path) is model


def test_idle_model_is_freed_at_exit(path):
    source = (
        "import pathlib, sys, types\n"
        "from hedgelens.inference.resident_models import use_resident_model\n"
        "model = types.SimpleNamespace(close=lambda: print('freed'))\n"
        "with use_resident_model(pathlib.Path(sys.argv[1]), lambda _: model): pass"
    )
    result = subprocess.run([sys.executable, "-c", source, path], capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (0, "freed\n")


def test_unrelated_calls_run_concurrently(tiny_gguf_path, tmp_path, monkeypatch):
    runs = [
        hedgelens.capture(tiny_gguf_path, ["Why?"], [], 6, cache=tmp_path / name, threads=1)
        for name in "ab"
    ]
    expected = [runs[0].fork("1", anchor, 4, samples=3) for anchor in (1, 2)]
    barrier, generate_shard = threading.Barrier(2), Rollouts._generate_shard

    def generate_together(*arguments):
        barrier.wait(TIMEOUT_SECONDS)  # both calls hold their compute locks here
        return generate_shard(*arguments)

    monkeypatch.setattr(Rollouts, "_generate_shard", generate_together)
    with ThreadPoolExecutor(2) as executor:
        actual = list(executor.map(lambda anchor: runs[1].fork("1", anchor, 4, samples=3), (1, 2)))
    pd.testing.assert_frame_equal(pd.concat(actual), pd.concat(expected))
