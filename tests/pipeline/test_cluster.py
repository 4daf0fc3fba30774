import os
import shutil
import signal
import threading
import time

import dask
import pytest
from distributed import LocalCluster

from hedgelens.cli import main
from hedgelens.pipeline.cluster import find_ready_tasks
from hedgelens.pipeline.comparison import compare_records

TWO_SHARDS = """
extends = "lite"
corpus = { prompts = "../prompts/forecasts.csv", batches = [] }
decoding = { max_tokens = 24 }
"""


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("OMP_WAIT_POLICY", "passive")  # the workers share this machine's cores
    options = {"host": "127.0.0.1", "dashboard_address": None, "silence_logs": 50}
    # Dask would give BLAS one thread, which rounds differently.
    with (
        dask.config.set({"distributed.nanny.pre-spawn-environ": {}}),
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as local_cluster,
    ):
        yield local_cluster


@pytest.mark.parametrize("study", ["shards", pytest.param("tiny", marks=pytest.mark.slow)])
def test_cluster_results_match_local_run_after_worker_death(
    project, cluster, tmp_path, monkeypatch, decode_counts, study
):
    shutil.rmtree(project.directory / "cache")
    (project.directory / "paper/studies/shards.toml").write_text(TWO_SHARDS)
    local_project = project.copy(tmp_path / "local")
    worker_pid, was_killed = cluster.workers[0].pid, threading.Event()

    def kill_worker_during_shard():
        while not list(project.directory.glob("cache/arrays/.drafts/*/*")):
            time.sleep(0.005)
        os.kill(worker_pid, signal.SIGKILL)
        was_killed.set()

    threading.Thread(target=kill_worker_during_shard, daemon=True).start()
    monkeypatch.chdir(project.directory)
    with pytest.raises(SystemExit) as exit_info:
        main(["run", study, "--scheduler", cluster.scheduler_address])
    assert exit_info.value.code == 0
    assert was_killed.is_set() and not project.find_stale_reasons(study)
    assert decode_counts == {"generated": 0, "replayed": 0}  # by this process
    changes = compare_records(
        local_project.load_pipeline(study), project.load_pipeline(study, may_compute=False)
    )
    assert set(changes.values()) == {None}


def test_task_is_one_shard_or_fit_with_cached_inputs(project):
    def list_tasks():
        return find_ready_tasks(project.load_pipeline("shards", may_compute=False))

    (project.directory / "paper/studies/shards.toml").write_text(TWO_SHARDS)
    assert [(task.record_name, len(task.shard)) for task in list_tasks()] == [("corpus", 120)] * 2
    project.load_pipeline("shards").records["corpus-labels"].load()
    assert sum(len(task.input_path) == 1 for task in list_tasks()) == 2  # a fit for each layer
    project.drop_arrays()
    assert [len(task.shard) for task in list_tasks() if task.input_path] == [120, 120]  # a replay


def test_invalid_scheduler_address_is_reported(project, monkeypatch):
    monkeypatch.chdir(project.directory)
    with pytest.raises(SystemExit, match="No Dask scheduler answers at nonsense://x"):
        main(["run", "tiny", "--scheduler", "nonsense://x"])
