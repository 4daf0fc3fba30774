"""Outages, rate limits, full disks and partial snapshots never change which model runs."""

import contextlib
import errno
import json
import os
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import pytest
from huggingface_hub import (
    errors,
    file_download,
    hf_hub_download,
    scan_cache_dir,
    snapshot_download,
)

import hedgelens
from hedgelens.cache import entries
from hedgelens.errors import HedgelensError, InputError
from hedgelens.inference import model_handle
from hedgelens.models import hub_client
from hedgelens.models.convert import convert_to_gguf
from hedgelens.models.random_models import write_random_model
from hedgelens.models.sources import hash_file
from tests import tiny
from tests.loopback_hub import LISTING, serve_hub

COMMIT = "a" * 40
SAFETENSORS_REPO, GGUF_REPO = "org/m", "org/m-GGUF"
REQUIRED_FILES = ["config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
OUTAGE = [(503, {})] * 100


@pytest.fixture
def hub(monkeypatch, tmp_path, write_tiny_gguf, tiny_gguf_path):
    source_directory = tiny.write_tiny_model(tmp_path / "source", template=None)
    (source_directory / "chat_template.jinja").write_text(tiny.TEMPLATE)
    (source_directory / "generation_config.json").write_text('{"eos_token_id": [258, 259]}')
    gguf_files = {
        "m-Q4_K_M.gguf": tiny_gguf_path.read_bytes(),
        "m-UD-Q4_K_M.gguf": write_tiny_gguf(seed=1).read_bytes(),
        "m-BF16-00001-of-00002.gguf": b"first part",
        "m-BF16-00002-of-00002.gguf": b"second part",
    }
    with serve_hub(monkeypatch, tmp_path) as hub:
        files = {path.name: path.read_bytes() for path in source_directory.iterdir()}
        hub.repos = {SAFETENSORS_REPO: {COMMIT: files}, GGUF_REPO: {COMMIT: gguf_files}}
        yield hub


@pytest.fixture(autouse=True)
def delays(monkeypatch):
    """Records the retry delays instead of sleeping."""
    delays = []
    monkeypatch.setattr(hub_client, "time", SimpleNamespace(sleep=delays.append))
    return delays


def capture_tokens(model, **options):
    return hedgelens.capture(model, ["hi"], [1], 6, **options).tokens


def download_files(repo_id, filenames):
    """Download as another program would, with no listing. Return the snapshot directory."""
    for filename in filenames:
        with contextlib.suppress(errors.RemoteEntryNotFoundError):
            directory = Path(hf_hub_download(repo_id, filename)).parent
    return directory


@pytest.mark.parametrize("revision", [COMMIT, None])
@pytest.mark.parametrize("present", ["chat_template.jinja", "generation_config.json"])
def test_partial_snapshot_is_not_converted(hub, tmp_path, revision, present):
    download_files(SAFETENSORS_REPO, [*REQUIRED_FILES, "special_tokens_map.json", present])
    hub.failures[LISTING] = [*OUTAGE]
    with pytest.raises(InputError, match=r"file listing .* HTTP 503"):
        capture_tokens(SAFETENSORS_REPO, revision=revision)
    assert not list(tmp_path.glob("home/models/*.gguf"))
    hub.failures.clear()
    assert capture_tokens(SAFETENSORS_REPO, revision=revision).equals(capture_tokens("source"))


@pytest.mark.parametrize("revision", [COMMIT, None])
@pytest.mark.parametrize(
    ("suffix", "downloaded"),
    [(":Q4_K_M", "m-UD-Q4_K_M.gguf"), (":BF16", "m-BF16-00001-of-00002.gguf")],
)
def test_partial_snapshot_does_not_select_gguf(hub, suffix, downloaded, revision):
    download_files(GGUF_REPO, [downloaded])
    hub.stop()
    with pytest.raises(InputError, match=r"file listing .* failed"):
        capture_tokens(GGUF_REPO + suffix, revision=revision)


@pytest.mark.parametrize("revision", [COMMIT, None])
@pytest.mark.parametrize("method", ["snapshot", "each file", "gguf"])
def test_model_downloaded_by_another_program_works_offline(hub, tiny_gguf_path, method, revision):
    model, local_path = SAFETENSORS_REPO, "source"
    if method == "snapshot":
        snapshot_download(model)
    elif method == "each file":
        download_files(model, [*hub.repos[model][COMMIT], "special_tokens_map.json"])
    else:
        model, local_path = f"{GGUF_REPO}:Q4_K_M", tiny_gguf_path
        download_files(GGUF_REPO, ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf"])
    hub.stop()
    assert capture_tokens(model, revision=revision).equals(capture_tokens(local_path))


def test_tag_resolves_offline_without_user_cache(hub, tmp_path):
    hub.tags["release/v1"] = COMMIT
    expected = capture_tokens(SAFETENSORS_REPO, revision="release/v1")
    hub.stop()
    shutil.rmtree(tmp_path / "home")
    assert capture_tokens(SAFETENSORS_REPO, revision="release/v1", cache="new").equals(expected)
    assert not scan_cache_dir(tmp_path / "hub").warnings


@pytest.mark.parametrize("resource", [LISTING, "tokenizer.json"])
def test_rate_limit_is_retried_after_requested_delay(hub, delays, resource):
    hub.failures[resource] = [
        (429, {"Retry-After": 7}),
        (429, {"RateLimit": '"api";r=0;t=20'}),
        (502, {}),
    ]
    assert capture_tokens(SAFETENSORS_REPO).equals(capture_tokens("source"))
    assert delays == [7, 21, 2]


@pytest.mark.parametrize("resource", [LISTING, "tokenizer.json"])
@pytest.mark.parametrize(("delay", "retry_count"), [(1, 5), (150, 2), (86_400, 0)])
def test_retries_are_bounded(hub, delays, resource, delay, retry_count):
    hub.failures[resource] = [(429, {"Retry-After": delay})] * 100
    with pytest.raises(InputError, match=rf"rate limit exceeded \(HTTP 429\).* in {delay} s"):
        capture_tokens(SAFETENSORS_REPO)
    assert delays == [delay] * retry_count


@pytest.mark.parametrize(
    ("owner", "function", "setting"),
    [
        (file_download, "http_get", "HF_HUB_CACHE"),
        (gguf.GGUFWriter, "write_tensor_data", "HEDGELENS_HOME"),
    ],
)
def test_full_disk_is_named(hub, tmp_path, monkeypatch, owner, function, setting):
    def raise_disk_full(*_, **__):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(owner, function, raise_disk_full)
        with pytest.raises(HedgelensError, match=f"No space left on device.*{setting}"):
            capture_tokens(SAFETENSORS_REPO)
    assert not list(tmp_path.glob("home/models/**/*.gguf"))
    assert capture_tokens(SAFETENSORS_REPO).equals(capture_tokens("source"))


def capture_as_earlier_version(monkeypatch, model, gguf_path, cache_format=2):
    """Run `gguf_path` under the identity of `model`, and write manifests as version 0.3.0 did."""
    with monkeypatch.context() as patch:
        patch.setattr(model_handle, "fetch_gguf_file", lambda *_: gguf_path)
        patch.setattr(model_handle, "SOURCE_VERSION_FIELD", "unused")
        patch.setattr(model_handle, "find_unverified_entries", lambda *_: [])
        patch.setattr(entries, "FORMAT_VERSION", cache_format)
        return capture_tokens(model, revision=COMMIT)


def convert_snapshot(tmp_path, filenames):
    convert_to_gguf(download_files(SAFETENSORS_REPO, filenames), tmp_path / "earlier.gguf", "q8_0")
    return tmp_path / "earlier.gguf"


@pytest.mark.parametrize("needs_replay", [False, True])
@pytest.mark.parametrize("model", [SAFETENSORS_REPO, f"{GGUF_REPO}:Q4_K_M"])
def test_responses_from_wrong_file_stop_the_run(hub, tmp_path, monkeypatch, model, needs_replay):
    if model == SAFETENSORS_REPO:
        wrong_file = convert_snapshot(tmp_path, REQUIRED_FILES)
    else:
        wrong_file = download_files(GGUF_REPO, ["m-UD-Q4_K_M.gguf"]) / "m-UD-Q4_K_M.gguf"
    wrong_tokens = capture_as_earlier_version(monkeypatch, model, wrong_file)
    if needs_replay:
        shutil.rmtree(tmp_path / "cache/arrays")
    records = {path: path.read_bytes() for path in tmp_path.glob("cache/records/*/*/*")}

    with pytest.raises(HedgelensError, match="incomplete download") as error:
        capture_tokens(model, revision=COMMIT)
    assert records and all(path.read_bytes() == content for path, content in records.items())

    for index, directory in enumerate(re.findall(r"\n  (.+)", str(error.value))):
        shutil.move(directory, tmp_path / f"moved-{index}")
    tokens = capture_tokens(model, revision=COMMIT)
    assert tokens.equals(capture_tokens(model, cache="new")) and not tokens.equals(wrong_tokens)


def test_unverifiable_responses_are_reported(hub, tmp_path, monkeypatch, capsys):
    wrong_file = convert_snapshot(tmp_path, REQUIRED_FILES)
    expected = capture_as_earlier_version(monkeypatch, SAFETENSORS_REPO, wrong_file)
    hub.stop()
    assert capture_tokens(SAFETENSORS_REPO, revision=COMMIT).equals(expected)
    assert "may come from an incomplete download" in capsys.readouterr().err


@pytest.mark.parametrize("case", ["complete snapshot", "format 1", "no local weights"])
def test_other_earlier_responses_are_reused(hub, tmp_path, monkeypatch, decode_counts, case):
    gguf_path = convert_snapshot(tmp_path, hub.repos[SAFETENSORS_REPO][COMMIT])
    if case == "format 1":  # its converter wrote other bytes for the same model
        gguf_path.write_bytes(gguf_path.read_bytes() + bytes(32))
    cache_format = 1 if case == "format 1" else 2
    expected = capture_as_earlier_version(monkeypatch, SAFETENSORS_REPO, gguf_path, cache_format)
    if case == "no local weights":
        shutil.rmtree(tmp_path / "hub")
    hub.downloads.clear()
    assert capture_tokens(SAFETENSORS_REPO, revision=COMMIT).equals(expected)
    assert decode_counts["generated"] == 1 and not hub.downloads
    [manifest_path] = tmp_path.glob("cache/records/transcripts/*/manifest.json")
    identity = json.loads(manifest_path.read_bytes())["model"]["identity"]
    assert identity == {"repo": SAFETENSORS_REPO, "revision": COMMIT, "weights": "q8_0"}


@pytest.mark.parametrize(
    ("family", "expected_hash"),
    [
        ("llama", "1ff0251624e90c81"),
        ("qwen2", "5e4a7cac8a691bfd"),
        ("qwen3", "83db898742be27d5"),
        ("gpt2", "9995ffb7784887ce"),
    ],
)
def test_converter_writes_the_bytes_of_version_0_3(tmp_path, family, expected_hash):
    """Otherwise `require_matching_file` would reject that version's correct entries."""
    convert_to_gguf(write_random_model(family, tmp_path / "model"), tmp_path / "model.gguf", "q8_0")
    assert hash_file(tmp_path / "model.gguf")[:16] == expected_hash
