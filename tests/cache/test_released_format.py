"""Caches written by released versions must open in every later version, without the model.

`format-1` was written by hedgelens 0.2.0. `format-2` was written by hedgelens 0.3.0 with a random
model, and its `expected.json` lists the responses and rollouts that this version returned.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from hedgelens import Edit
from hedgelens.cache.entries import Cache
from hedgelens.inference.code_keys import SOURCE_INDEX
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.rollouts import RolloutSpec
from hedgelens.pipeline.model_inputs import add_rollouts
from hedgelens.pipeline.pipeline import Registry, load_pipeline
from hedgelens.pipeline.verification import find_damaged_entries


@pytest.fixture(autouse=True)
def forbid_model_loading(monkeypatch):
    monkeypatch.delattr(ModelHandle, "load")


def copy_fixture(name, tmp_path):
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "project")


def load_context(directory, study, may_compute):
    cache = Cache(directory / "cache", may_compute=may_compute)
    return load_pipeline(directory / f"{study}.toml", cache, Registry((), SOURCE_INDEX)).context


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_format_1_responses_and_rollouts_open(tmp_path):
    directory = copy_fixture("format-1", tmp_path)
    original_files = read_files(directory)
    for may_compute in (True, False):  # the first pass copies the rollouts to their new keys
        context = load_context(directory, "study", may_compute)
        specs = [RolloutSpec(0, 2, 4, temperature=0.7), RolloutSpec(1, 2, 3, " might")]
        tokens = add_rollouts(context, "rollouts", specs.copy, ()).load().tokens
        responses = context.datasets.first_corpus.load()
        assert b"".join(responses["pieces"][2]) == b"The sea is salty because it contains a"
        texts = tokens.groupby("fork")["piece"].agg(b"".join).tolist()
        assert texts == [b" sorry for any confusion", b" might be regarded as"]
        assert tokens["forced"].tolist() == [False] * 4 + [True] + [False] * 3
    assert not list(find_damaged_entries(context.graph.cache))
    assert original_files.items() <= read_files(directory).items()


@pytest.mark.parametrize("may_compute", [True, False])
@pytest.mark.parametrize("study", ["greedy", "sampled"])
def test_format_2_responses_and_rollouts_open_unchanged(tmp_path, study, may_compute):
    directory = copy_fixture("format-2", tmp_path)
    original_files = read_files(directory / "cache/records")
    context = load_context(directory, study, may_compute)
    specs = [
        RolloutSpec(0, 2, 4, temperature=0.7, sample_count=3),
        RolloutSpec(1, 2, 3, " a"),
        RolloutSpec(1, 0, 2, (97, 98), temperature=0.0),
        RolloutSpec(2, 3, 4, sample_count=2, sample_set=1, stops_at_stored_token=True),
        RolloutSpec(2, 4, 3, edits=(Edit(0, 1, np.arange(64, dtype=np.float32)),)),
    ]
    responses = context.datasets.first_corpus.load()
    rollout_tokens = add_rollouts(context, "rollouts", specs.copy, ()).load().tokens

    actual = {
        "response_tokens": [list(tokens) for tokens in responses["tokens"]],
        "response_text": [b"".join(pieces).hex() for pieces in responses["pieces"]],
        "rollout_text": b"".join(rollout_tokens["piece"]).hex(),
    }
    for column in ("fork", "sample", "position", "token", "forced"):
        actual[f"rollout_{column}"] = rollout_tokens[column].tolist()
    assert actual == json.loads((directory / "expected.json").read_bytes())[study]
    assert not list(find_damaged_entries(context.graph.cache))
    assert read_files(directory / "cache/records") == original_files
