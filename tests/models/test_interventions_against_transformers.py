"""Interventions on SmolLM2-135M against transformers hooks. `pytest -s` prints the differences."""

import functools
import itertools
import json
import subprocess

import numpy as np
import pytest

import hedgelens
from hedgelens import Ablation, Edit, Steering
from tests import hub
from tests.project import ROOT

pytestmark = pytest.mark.slow

PROMPTS = {
    "source": "What is the capital of France?",
    "target": "What is the capital of Italy?",
}
RESPONSES = ["The capital is Paris, a city on the Seine.", "The capital is"]
LAYER, PROMPT_ANCHOR, LENS_LAYERS = 12, -7, [0, 10, 20, 25, 29]
# The largest total variation distance of a next-token distribution, and logit difference error.
TOLERANCES = {"f32": (0.005, 0.03), "q8_0": (0.12, 0.8)}


@pytest.fixture(scope="module")
def capture(tmp_path_factory):
    return functools.partial(
        hedgelens.capture,
        hub.SMOLLM2_135M,
        PROMPTS,
        [LAYER],
        responses=RESPONSES,
        revision=hub.REVISIONS[hub.SMOLLM2_135M],
        cache=tmp_path_factory.mktemp("cache"),
    )


@pytest.fixture(scope="module")
def job(capture, tmp_path_factory):
    run = capture()
    source_ids, target_ids = run.prompts["prompt_tokens"]
    response_ids, forced_ids = run.tokens.groupby("id")["token"].agg(list)[list(PROMPTS)]
    length = len(source_ids) + len(forced_ids)
    country_position = len(source_ids) - 1 + PROMPT_ANCHOR
    assert source_ids[country_position] != target_ids[country_position]
    positions = [country_position - 1, country_position, length - 2, length - 1]
    return {
        "model": hub.SMOLLM2_135M,
        "revision": hub.REVISIONS[hub.SMOLLM2_135M],
        "output": str(tmp_path_factory.mktemp("reference") / "arrays.npz"),
        "prompt": source_ids,
        "response": response_ids,
        "layer": LAYER,
        "prompt_anchor": PROMPT_ANCHOR,
        # Not one row's own direction: ablating that leaves only the row's rounding error.
        "vector": (2 * (run.activations(LAYER)[3] - run.activations(LAYER)[1])).tolist(),
        "lens_layers": LENS_LAYERS,
        "source": source_ids + forced_ids,
        "target": target_ids + forced_ids,
        "tokens": [response_ids[3], int(run.fork("target", 0, forced=" Rome")["token"][0])],
        "cells": list(itertools.product([0, 8, 16, 22, 26, 29], positions)),
    }


@pytest.fixture(scope="module")
def reference(job):
    command = [ROOT / ".build/rivals/bin/python", "-m", "tests.models.intervention_reference"]
    subprocess.run(command, input=json.dumps(job), text=True, cwd=ROOT, check=True)
    with np.load(job["output"]) as arrays:
        return dict(arrays)


def get_probabilities(run, layer=None):
    table = run.get_top_tokens("source", 10**6, layer)
    return table.pivot(index="position", columns="token", values="probability").to_numpy()


def compute_max_distance(actual, expected):
    return np.abs(actual - expected).sum(axis=1).max() / 2


@pytest.mark.parametrize("weights", TOLERANCES)
@pytest.mark.parametrize("name", ["steering", "ablation", "prompt edit"])
def test_edited_distributions_match(capture, job, reference, name, weights):
    edits = {
        "steering": Steering(LAYER, job["vector"]),
        "ablation": Ablation(LAYER, job["vector"]),
        "prompt edit": Edit(PROMPT_ANCHOR, LAYER, job["vector"]),
    }
    probabilities = get_probabilities(capture(edits=edits[name], weights=weights))
    error = compute_max_distance(probabilities, reference[name])
    effect = compute_max_distance(reference["unedited"], reference[name])
    print(f"{name}, {weights}: total variation {error:.4f}, of an effect of {effect:.4f}")
    assert error < TOLERANCES[weights][0] < effect


@pytest.mark.parametrize("weights", TOLERANCES)
def test_logit_lens_matches(capture, reference, weights):
    run = capture(weights=weights)
    errors = [
        compute_max_distance(get_probabilities(run, layer), reference[f"lens {layer}"])
        for layer in LENS_LAYERS
    ]
    print(f"logit lens, {weights}: total variation by layer {np.round(errors, 4)}")
    assert max(errors) < TOLERANCES[weights][0]


@pytest.mark.parametrize("weights", TOLERANCES)
def test_patched_logit_differences_match(capture, job, reference, weights):
    patched = capture(weights=weights).patch_activations(
        "source", "target", (" Paris", " Rome"), forced=RESPONSES[1]
    )
    actual = patched.cells.set_index(["layer", "position"])["logit_difference"][job["cells"]]
    error, effect = np.abs(actual - reference["patching"]).max(), np.ptp(reference["patching"])
    print(f"patching, {weights}: logit difference error {error:.4f}, of a range of {effect:.2f}")
    assert error < TOLERANCES[weights][1] < effect / 5
