"""Steering: its estimate on synthetic probabilities, a positive control, and its table."""

import gguf
import pandas as pd
import pytest
from pytest import approx

from hedgelens.backend.requests import Edit
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import Decoding, ModelSettings
from hedgelens.errors import InputError
from hedgelens.experiments.interventions import steering
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.rollouts import Rollouts, RolloutSpec, RolloutTables
from tests.probing.synthetic import build_response_table, label_words

SPACE_A_TOKEN_ID = 256


def test_known_slope_is_recovered():
    labels = label_words(build_response_table([[*range(1, 26), 0]] * 40))
    log2_slopes = {"probe": 4.0, "random": 1.0}
    specs = pd.DataFrame(
        {"response": index, "site": index, "direction": direction, "dose": coefficient}
        for index in range(8)
        for direction in log2_slopes
        for coefficient in (-0.5, 0, 0.5)
    ).assign(anchor=4, samples=1, offset=2, text="fixed")
    factors = 2 ** (specs["dose"] * specs["direction"].map(log2_slopes))
    before_target = {"fork": specs.index, "position": 5, "mass": 0.5}
    at_target = {"fork": specs.index, "position": 6, "mass": 1e-4 * (1 + specs["site"]) * factors}
    tokens = pd.concat([pd.DataFrame(before_target), pd.DataFrame(at_target)], ignore_index=True)

    effect = steering.measure_steering(RolloutTables(specs, tokens), tokens[["mass"]], [2], labels)

    slope = effect.slopes["fixed"][2]
    assert (slope.probe.value, slope.random.value, slope.excess.value) == approx(
        (4, 2**0.5, 2**1.5)
    )


@pytest.mark.parametrize(
    ("previous_text", "target_token_ids"),
    [("x", [SPACE_A_TOKEN_ID]), ("(", [ord("A"), ord("a"), SPACE_A_TOKEN_ID])],
)
def test_steering_the_next_token_changes_its_target_probability(
    write_tiny_gguf, tmp_path, previous_text, target_token_ids
):
    """The direction must cover every target token, and a word boundary has more of them."""
    model_path, cache = write_tiny_gguf("q8_0", seed=1), Cache(tmp_path)
    tensors = {tensor.name: tensor for tensor in gguf.GGUFReader(model_path).tensors}
    head = tensors["output.weight"]
    direction = gguf.dequantize(head.data, head.tensor_type)[target_token_ids].sum(axis=0)
    model_handle = ModelHandle(ModelSettings(name=str(model_path)), tmp_path, cache)
    prompts = pd.DataFrame({"id": ["p"], "prompt": ["Why?"], "group": ["g"]})
    corpus = Corpus("corpus", model_handle, cache, prompts, Decoding(max_tokens=8), 0)
    specs = [
        RolloutSpec(0, 5, forced=f"{previous_text}x", edits=(Edit(1, 1, coefficient * direction),))
        for coefficient in (-8, 0, 8)
    ]

    scores = Rollouts("rollouts", corpus, 0, lambda: specs, []).get_scores(["a"]).load()

    suppressed, unedited, promoted = scores["mass"][1::2]
    assert 1.5 * suppressed < unedited < promoted / 1.5


def test_last_layer_edits_change_no_later_token(finished_project):
    effect = steering.load_steering_effect(finished_project.load_results())
    assert effect.last_layer_unchanged == effect.last_layer_edits > 0


def test_table_separates_fitted_factors_from_measured_ones(finished_project):
    results = finished_project.load_results()
    rows = {row["Edit"]: row for row in steering.tabulate_slopes.build(results)}
    points = steering.plot_factors.build(results).data
    point = points.query("text == 'free' and offset == 2 and direction == 'random' and dose == 0.5")
    row = rows["k = 2, free text"]
    assert row["Random, measured"] == point["value"].item() != row["Random, fitted"].value


def test_offset_beyond_the_probes_is_refused(project):
    project.edit("paper/studies/tiny.toml", "steering = {", "steering = { offsets = [6],")
    with pytest.raises(InputError, match=r"must not exceed probes.offsets \(5\); got 6"):
        project.load_pipeline(may_compute=False)
