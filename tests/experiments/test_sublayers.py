"""Probes on a block's two outputs, against the residual stream."""

import numpy as np
from pytest import approx

from hedgelens.backend.capture_targets import SUBLAYER_TENSORS
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import ModelSettings
from hedgelens.experiments.extensions import sublayers
from hedgelens.inference.model_handle import ModelHandle
from tests.probing.synthetic import (
    build_random_corpus,
    compute_expected_auc,
    sample_informative_scores,
)


def test_sublayer_is_compared_with_residual_stream():
    _, labels = build_random_corpus(100)
    residual, attention = (sample_informative_scores(labels, strength) for strength in (1, 2))
    comparisons = sublayers.compare_sublayers(residual, {"attention": attention}, labels)
    expected_change = compute_expected_auc(2) - compute_expected_auc(1)
    assert comparisons["attention"]["far"].change.value == approx(expected_change, abs=0.02)


def test_architecture_is_known_without_loading_model(tiny_gguf_path, tmp_path):
    def fail_on_load():
        raise AssertionError("the model was loaded")

    settings = ModelSettings(name=str(tiny_gguf_path))
    handle = ModelHandle(settings, tmp_path, Cache(tmp_path), before_load=fail_on_load)
    assert handle.architecture == "llama"


def test_record_has_both_sublayers(finished_project):
    assert list(finished_project.load_results()["sublayers"]) == ["attention", "feed_forward"]


def test_block_1_is_probed_if_tuned_layer_is_0(project):
    assert sublayers.select_block(2) == 2
    project.edit("paper/studies/tiny.toml", "layers = [1, 2]", "layers = [0]")
    context = project.load_pipeline().context
    record = sublayers.build_sublayer_comparison(context)
    assert 0 < record.load()["attention"]["near"].other.value < 1
    fits = [record.arguments["residual_scores"], *record.arguments["sublayer_scores"].values()]
    residual, attention, feed_forward = (stage.arguments["features"].load() for stage in fits)
    block_input = context.datasets.first_corpus.get_activations(0).load()
    np.testing.assert_allclose(block_input + attention + feed_forward, residual, atol=1e-3)


def test_unsupported_architecture_has_no_record_and_report_says_why(finished_project, monkeypatch):
    monkeypatch.delitem(SUBLAYER_TENSORS, "llama")
    results = finished_project.load_results()
    assert "sublayers" not in results.records
    assert not sublayers.tabulate_sublayers.is_available(results)
    assert "were not probed" in sublayers.describe_experiment(results)
