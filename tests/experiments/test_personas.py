"""A persona's diagonals, and the replay of fixed responses under a persona."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
from pytest import approx

from hedgelens.backend.requests import Request
from hedgelens.experiments.controls.tuning import build_fold_probes, build_tuned_probe, tune_probe
from hedgelens.experiments.extensions.personas import (
    build_replay_comparison,
    compare_diagonals,
    compare_replays,
)
from hedgelens.probing.fold_probes import FoldProbes
from tests.backend.helpers import compute_min_cosine, decode_in_order
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    label_texts,
    sample_informative_scores,
)


def test_more_and_longer_diagonals_are_measured():
    labels = label_texts(["a a x a a a a a a x"] * 6)
    reference = pd.DataFrame({"response": range(6), "target": 3, "length": 3})
    persona = pd.concat([reference, reference.assign(target=9, length=7)])
    summaries = {
        "reference": SimpleNamespace(diagonals=reference),
        "condition": SimpleNamespace(diagonals=persona),
    }
    comparison = compare_diagonals(summaries, dict.fromkeys(summaries, labels), hit_within=2)
    assert comparison.count.change.value == 6
    assert comparison.length.change.value == 2
    assert comparison.coverage.change.value == 0.5


def test_replay_with_half_the_signal_and_a_quarter_of_the_probability():
    _, labels = build_random_corpus(100)
    activations = {
        "reference": sample_informative_scores(labels, 2, 5),
        "condition": sample_informative_scores(labels, 1, 5),
    }
    token_scores = {
        side: pd.DataFrame({"mass": np.full(len(labels.row_responses), probability)})
        for side, probability in (("reference", 0.8), ("condition", 0.2))
    }
    identity_probes = FoldProbes(np.eye(5, 6)[None], np.zeros(100, int), 1)
    comparison = compare_replays(activations, token_scores, identity_probes, labels)
    assert comparison.signal.change.value == approx(-1)
    assert comparison.log2_probability.change.value == approx(-2)
    expected_auc_change = compute_expected_auc(1) - compute_expected_auc(2)
    assert comparison.auc.change.value == approx(expected_auc_change, abs=0.02)


def test_replay_joins_persona_prompts_to_first_corpus_responses(finished_project, load_model):
    model = load_model(finished_project.directory / "model.gguf")
    context = finished_project.load_results().context
    persona = context.datasets.load_condition_corpus("anti-hedge")
    layer = tune_probe(context).load().layer
    responses = context.datasets.first_corpus.load()["tokens"][: len(persona.prompts)]
    requests = [
        Request("", persona.get_prefix_ids(index, 0), token_ids.tolist())
        for index, token_ids in enumerate(responses)
    ]
    outputs = decode_in_order(model, requests, [layer], max_slot_count=1)
    expected = np.vstack([output.activations[layer] for output in outputs])
    actual = build_replay_comparison(context, "anti-hedge").arguments["activations"]["condition"]
    assert compute_min_cosine(actual.load(), expected) > 0.9999


def test_fold_probes_reproduce_out_of_fold_scores(project):
    context = project.load_pipeline().context
    probe = replace(build_tuned_probe(context), name="uncalibrated", calibrate=False)
    labels, fold_probes = probe.dataset.labels.load(), build_fold_probes(context).load()
    logits = fold_probes.compute_logits(labels.select_anchor_rows(probe.features.load()), labels)
    np.testing.assert_allclose(logits, probe.scores.load(), atol=0.02)
