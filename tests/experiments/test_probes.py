"""The first corpus's counts, the layer comparison and the approach, on known answers."""

import numpy as np
import pytest
from pytest import approx
from scipy.special import logit

from hedgelens.experiments.replication import probes
from hedgelens.experiments.replication.probes.approach import measure_approach
from hedgelens.experiments.replication.probes.measures import (
    compare_layers,
    compute_corpus_statistics,
)
from hedgelens.experiments.replication.probes.report import describe_experiment, tabulate_events
from hedgelens.stats.estimates import Curve
from tests.probing.synthetic import build_random_corpus, build_response_table, label_words


def build_constant_curve(*values):
    return Curve.from_statistic(np.tile(values, (21, 1)))


def test_corpus_statistics_count_events_by_batch():
    labels = label_words(build_response_table([[0, 0, 1, 1]] * 6 + [[0, 1, 1, 1]] * 12))
    statistics = compute_corpus_statistics(labels, batch_ends=[6, 18])
    assert (statistics.hedges, statistics.tokens, statistics.rate.value) == (24, 72, approx(1 / 3))
    assert (statistics.per_prompt_first.value, statistics.per_prompt_later.value) == (2, 1)


def test_layer_comparison_finds_best_depths_and_pair_gain():
    layer_aucs = {
        2: build_constant_curve(0.8, 0.8, 0.7, 0.5, 0.9),
        8: build_constant_curve(0.99, 0.7, 0.5, 0.5, 0.5),
    }
    pair_auc = build_constant_curve(0.9, 0.9, 0.9, 0.9, 0.5)
    comparison = compare_layers(layer_aucs, pair_auc, layer_count=10)
    assert (comparison.best_mean_depth.value, comparison.best_next_token_depth.value) == (0.2, 0.8)
    assert {layer: reach.value for layer, reach in comparison.reach.items()} == {2: 3, 8: 2}
    assert (comparison.pair_reach.value, comparison.pair_reach_gain.value) == (4, 1)
    assert comparison.pair_mean_gain.value == approx(0.08)


@pytest.mark.parametrize(
    ("probabilities", "expected_slope", "expected_last_step"),
    [(0.5 - 0.03 * np.arange(12), 0.03, 0.03), (np.array([0.9] + [0.1] * 11), 0, 0.8)],
    ids=["gradual rise", "last step only"],
)
def test_approach_slope_excludes_last_step(probabilities, expected_slope, expected_last_step):
    _, labels = build_random_corpus()
    logits = np.where(labels.build_label_matrix(range(1, 13)) == 1, logit(probabilities), -9)
    approach = measure_approach(logits, labels)
    assert approach.slope.value == approx(expected_slope, abs=1e-9)
    assert approach.last_step.value == approx(expected_last_step)
    np.testing.assert_allclose(approach.curve["value"], probabilities)


def test_prompts_after_listed_batches_form_last_batch(project):
    project.edit("paper/studies/tiny.toml", "[corpus]", "[corpus]\nbatches = [6, 7]")
    context = project.load_pipeline("lite", may_compute=False).context
    prompt_count = len(context.datasets.first_corpus.prompts)
    assert probes.list_batch_ends(context) == [6, 13, prompt_count]
    assert probes.build_batch_probe(context, 13).dataset.prompt_count == 13
    assert probes.build_batch_probe(context, prompt_count).name == "layer-2"


def test_event_table_totals_match_corpus_statistics(finished_project):
    results = finished_project.load_results()
    *word_rows, event_row, token_row = tabulate_events.build(results)
    assert sum(row["All"] for row in word_rows) == event_row["All"] == results.counts.hedges > 0
    assert token_row["All"] == results.counts.tokens == results.answers["tokens"].map(len).sum()


def test_description_takes_its_numbers_from_settings(project):
    project.edit("paper/studies/tiny.toml", "min_length = 1", "min_length = 4\nthreshold = 0.35")
    description = describe_experiment(project.load_results("lite"))
    assert "at least 4 anchors" in description and "above 0.35" in description
