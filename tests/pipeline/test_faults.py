"""Whatever happens to a run, nothing finished is lost and nothing damaged is used."""

import os
import resource
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from hedgelens import HedgelensError
from hedgelens.api.studies import open_study
from hedgelens.pipeline.verification import find_damaged_entries
from tests import hub
from tests.project import ROOT

RENDER_SCRIPT = """
from hedgelens.api.studies import open_study
from hedgelens.api.studies import load_results
from hedgelens.reporting.findings import collect_findings
open_study("lite", may_compute=True).run()
print(collect_findings(load_results("lite")))
"""
# Permissions do not bind root, so the interpreter itself refuses.
READ_ONLY_OFFLINE_PREAMBLE = """
import errno, os, sys
def refuse_writes(event, arguments):
    writes = event in ("os.mkdir", "os.rename") or event == "open" and arguments[2] & 3
    if writes and str(arguments[0]).startswith(os.path.abspath("cache")):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))
    assert event not in ("socket.connect", "socket.getaddrinfo")
sys.addaudithook(refuse_writes)
"""


@pytest.fixture
def uncached_project(project):
    shutil.rmtree(project.directory / "cache")
    return project


def get_record_identities(project):
    return {
        name: record.get_identity()
        for name, record in project.load_pipeline("lite").records.items()
    }


@pytest.mark.parametrize("signal", ["SIGKILL", pytest.param("SIGINT", marks=pytest.mark.slow)])
def test_killed_run_resumes_to_same_results(uncached_project, tmp_path, signal):
    script, uninterrupted_project = (
        Path(__file__).with_name("killed_runs.py"),
        uncached_project.copy(tmp_path / "calm"),
    )
    uninterrupted_project.run_process("python", script, "lite", "none")
    process = uncached_project.run_process("python", script, "lite", signal)
    assert "Traceback" not in process.stderr and not uncached_project.find_stale_reasons("lite")
    assert get_record_identities(uncached_project) == get_record_identities(uninterrupted_project)
    assert not list(find_damaged_entries(uncached_project.load_pipeline().context.graph.cache))
    request_counts = [text.count("admitted") for text in process.stdout.split("killed")]
    interruption_count = sum(map(bool, request_counts)) - 1
    assert interruption_count >= 1 and sum(request_counts) <= 24 + 4 * interruption_count


def test_concurrent_renders_share_work_and_agree(uncached_project):
    with ThreadPoolExecutor(2) as pool:
        runs = list(
            pool.map(
                lambda _: uncached_project.run_process("python", "-c", RENDER_SCRIPT), range(2)
            )
        )
    assert [run.returncode for run in runs] == [0, 0] and runs[0].stdout == runs[1].stdout
    computed = [line for run in runs for line in run.stderr.splitlines() if "Computing" in line]
    assert len(computed) == len(set(computed)) > 10
    assert len(list(uncached_project.directory.glob("cache/records/transcripts/*"))) == 1


def test_full_disk_stops_run_without_data_loss(project):
    expected = get_record_identities(project)
    project.drop_arrays()
    project.edit("paper/studies/tiny.toml", "offsets = 5", "offsets = 6")
    initial_state, limits = project.list_entries(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(HedgelensError, match=r"Cannot write .* What was finished is kept"):
            project.load_pipeline("lite").run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (
        project.list_entries() == initial_state
        and not project.load_pipeline().context.graph.cache.list_pending_entries()
    )
    assert get_record_identities(project)["corpus"] == expected["corpus"]


@pytest.mark.parametrize(
    "pattern",
    [
        "records/layer-2-auc/*/manifest.json",
        "records/layer-2-heatmap/*/table.parquet",
        "arrays/layer-2-fits/*/array.npy",
    ],
)
@pytest.mark.parametrize("damage", ["truncated", "altered"])
def test_damaged_file_is_rebuilt(project, pattern, damage):
    expected = get_record_identities(project)
    files = list(project.directory.glob(f"cache/{pattern}"))
    assert files
    for file in files:
        data = file.read_bytes()
        half = len(data) // 2
        if damage == "altered":
            file.write_bytes(data[:half] + bytes([data[half] ^ 1]) + data[half + 1 :])
        else:
            file.write_bytes(data[:half])
    if pattern.startswith("arrays"):
        shutil.rmtree(project.directory / "cache/records/layer-2-heatmap")  # so that it is needed
    assert project.find_stale_reasons("lite")
    assert get_record_identities(project) == expected


def test_read_only_cache_renders_offline_and_refuses_new_work(project):
    process = project.run_process("python", "-c", READ_ONLY_OFFLINE_PREAMBLE + RENDER_SCRIPT)
    assert process.returncode == 0 and "beats_text" in process.stdout, process.stderr
    project.edit("paper/studies/main.toml", "\nthreshold = 0.15", "\nthreshold = 0.1")
    process = project.run_process(
        "python",
        "-c",
        f"{READ_ONLY_OFFLINE_PREAMBLE}\nimport hedgelens.cli as c; c.main()",
        "run",
        "lite",
    )
    assert "Read-only file system" in process.stderr and "Traceback" not in process.stderr


def test_downloaded_model_runs_offline(project, load_model):
    load_model(hub.SMOLLM2_135M)
    revision = hub.REVISIONS[hub.SMOLLM2_135M]
    call = f"hedgelens.capture({hub.SMOLLM2_135M!r}, ['Hi'], [0], 2, revision={revision!r}"
    process = project.run_process(
        "python", "-c", f"{READ_ONLY_OFFLINE_PREAMBLE}\nimport hedgelens; {call}, cache='x')"
    )
    assert process.returncode == 0, process.stderr


def test_added_prompt_keeps_existing_responses(project, decode_counts):
    initial_state = project.load_pipeline().records["corpus"].content_hashes
    project.edit("paper/prompts/small.csv", "f001,", "new,Is this new?\nf001,")
    project.load_pipeline("lite").run()
    assert project.load_pipeline().records["corpus"].content_hashes[1:] == initial_state
    assert decode_counts == {"generated": 1, "replayed": 0}


def test_newer_cache_format_is_refused(project):
    manifest = next(project.directory.glob("cache/records/transcripts/*/manifest.json"))
    manifest.write_text(manifest.read_text().replace('"format": 2', '"format": 3'))
    with pytest.raises(HedgelensError, match=r"cache format 3.*Upgrade hedgelens"):
        project.load_pipeline().run()


def test_committed_responses_are_found(monkeypatch):
    monkeypatch.chdir(ROOT)
    assert len(open_study("main", may_compute=False).records["corpus"].load()) == 240


def test_mapped_rows_match_rows_in_memory(project, monkeypatch):
    expected = get_record_identities(project)
    for namespace in ("arrays/layer-*", "records/layer-*"):
        for directory in project.directory.glob(f"cache/{namespace}"):
            shutil.rmtree(directory)
    monkeypatch.setattr("hedgelens.cache.mapped_arrays.MIN_MAPPED_BYTES", 1000)
    fallocate_calls = []
    monkeypatch.setattr(
        os, "posix_fallocate", lambda *call: fallocate_calls.append(call), raising=False
    )
    assert get_record_identities(project) == expected and fallocate_calls
