"""`probe_responses`, against scikit-learn and in simulations with no signal or a confound."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import PredefinedSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from hedgelens import HedgelensError, Run, probe, probe_responses
from hedgelens.api import response_probes
from hedgelens.datasets.response_labels import convert_response_labels


def build_run(rng, lengths, *, signals=0, prompt_lengths=3, width=8, groups=None):
    """Return random text. Column 0 is the position in the sequence, and 1 has `signals` added."""
    count = len(lengths)
    ids = np.arange(count).repeat(lengths)
    prompt_lengths = np.broadcast_to(prompt_lengths, count)
    X = rng.standard_normal((len(ids), width))
    X[:, 0] = np.concatenate([np.arange(length) for length in lengths]) + prompt_lengths[ids]
    X[:, 1] += np.broadcast_to(signals, count)[ids]
    tokens = pd.DataFrame({"id": ids, "piece": [f" t{n}" for n in rng.integers(0, 200, len(ids))]})
    if groups is not None:
        tokens["group"] = groups[ids]
    prompts = {
        str(index): " ".join(f"w{n}" for n in rng.integers(0, 200, length))
        for index, length in enumerate(prompt_lengths)
    }
    return Run.from_arrays(tokens, {0: X}, prompts=prompts)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_auc_matches_scikit_learn(pooling, monkeypatch):
    monkeypatch.setattr(response_probes, "RESPONSE_PROBE_GRID", (0.1,))
    rng = np.random.default_rng(0)
    y = rng.random(100) < 0.4
    run = build_run(rng, rng.integers(2, 9, 100), signals=0.8 * y)
    result = probe_responses(run, y, pooling=pooling)
    X = pd.DataFrame(run.activations(0)).groupby(run.tokens["id"], sort=False).agg(pooling)
    folds = result.predictions["fold"].to_numpy()
    model = make_pipeline(StandardScaler(), LogisticRegression(alpha=10, tol=1e-8))
    scores = cross_val_predict(model, X, y, cv=PredefinedSplit(folds), method="decision_function")
    masks = [folds == fold for fold in range(5)]
    pair_counts = [y[mask].sum() * (~y[mask]).sum() for mask in masks]
    for estimate, values in [
        (result.auc, scores),
        (result.auc, result.predictions["probability"]),
        (result.text_auc, result.predictions["text_probability"]),
    ]:
        fold_aucs = [roc_auc_score(y[mask], values[mask]) for mask in masks]
        assert estimate.value == pytest.approx(np.average(fold_aucs, weights=pair_counts), abs=3e-3)


def test_signal_in_activations_is_a_gain():
    rng = np.random.default_rng(0)
    y = rng.random(200) < 0.5
    result = probe_responses(build_run(rng, np.full(200, 4), signals=0.75 * y), y)
    assert result.auc.low < norm.cdf(0.75 * np.sqrt(4 / 2)) < result.auc.high
    assert result.gain.is_above(0)
    assert f"auc      {result.auc.value:.3f}  {result.auc.low:.3f} to " in repr(result)


def simulate_confound(seed, confound, pooling="mean", count=120):
    """Probe labels that depend only on a length, which the activations encode without noise."""
    rng = np.random.default_rng(seed)
    lengths, prompt_lengths = rng.integers(3, 40, (2, count))
    y = {
        "response": lengths > 20,
        "prompt": prompt_lengths > 20,
        "total": lengths + prompt_lengths > 40,
        "noisy": lengths + prompt_lengths + rng.normal(0, 15, count) > 40,
    }[confound]
    if confound == "response":
        prompt_lengths = 3
    if confound == "prompt":
        lengths = np.full(count, 5)
    run = build_run(rng, lengths, prompt_lengths=prompt_lengths)
    return probe_responses(run, y, pooling=pooling, seed=seed)


@pytest.mark.parametrize(
    ("confound", "pooling"), [("response", "mean"), ("prompt", "mean"), ("total", "last")]
)
def test_length_is_not_a_gain(confound, pooling):
    result = simulate_confound(0, confound, pooling)
    assert min(result.auc.value, result.text_auc.value) > 0.98
    assert result.gain.low <= 0


def test_baseline_detects_a_non_monotonic_length_and_a_word():
    rng = np.random.default_rng(0)
    lengths = rng.integers(3, 40, 120)
    run = build_run(rng, lengths)
    assert probe_responses(run, (lengths > 12) & (lengths < 30)).text_auc.value > 0.95
    y = rng.random(120) < 0.5
    tokens = run.tokens[["id", "piece"]].copy()
    tokens.loc[run.tokens["position"] == 2, "piece"] = np.where(y, " yes", " no")
    run = Run.from_arrays(tokens, {0: run.activations(0)}, prompts=run.prompts[["id", "prompt"]])
    assert probe_responses(run, y).text_auc.value > 0.9


def summarise_null(dataset_count, count, width, group_size=1, folds=5):
    """Return each score's bias, its standard error and its coverage, for labels with no signal.

    The responses of a group share their label and an offset of their activations.
    """
    rows = []
    for seed in range(dataset_count):
        rng, groups = np.random.default_rng(seed), np.arange(count) // group_size
        signals = 3 * rng.standard_normal(count)[groups]
        lengths = rng.integers(2, 12, count)
        run = build_run(rng, lengths, signals=signals, width=width, groups=groups)
        result = probe_responses(run, (rng.random(count) < 0.35)[groups], folds=folds, seed=seed)
        for name, expected in [("auc", 0.5), ("text_auc", 0.5), ("gain", 0)]:
            estimate = getattr(result, name)
            is_covered = estimate.low <= expected <= estimate.high
            rows.append({"name": name, "error": estimate.value - expected, "covered": is_covered})
    by_name = pd.DataFrame(rows).groupby("name")
    return by_name.agg(
        bias=("error", "mean"), standard_error=("error", "sem"), coverage=("covered", "mean")
    )


def test_null_scores_are_unbiased_and_covered():
    summary = summarise_null(12, count=60, width=8, folds=3)
    assert (summary["bias"].abs() < 3 * summary["standard_error"]).all()
    assert (summary["coverage"] >= 0.8).all()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "width", "group_size"), [(60, 128, 1), (160, 16, 2)])
def test_null_coverage_is_near_95_percent(count, width, group_size):
    summary = summarise_null(100, count, width, group_size)
    print(summary.round(4))
    assert (summary["bias"].abs() < 3 * summary["standard_error"]).all()
    assert (summary["coverage"] >= 0.9).all()


@pytest.mark.slow
def test_noisy_length_confound_is_rarely_a_gain():
    gains = [simulate_confound(seed, "noisy", "last").gain for seed in range(40)]
    mean_gain = np.mean([gain.value for gain in gains])
    significant_count = sum(gain.is_above(0) for gain in gains)
    print(mean_gain, significant_count)
    assert mean_gain < 0.02
    assert significant_count <= 3


def test_unlabelled_responses_are_excluded_and_groups_stay_whole(capsys):
    rng, groups = np.random.default_rng(0), np.arange(40) // 2
    y = groups % 2 == 0
    run = build_run(rng, rng.integers(2, 9, 40), signals=9 * y, groups=groups)
    result = probe_responses(run, {index: y[index] for index in range(39, 5, -1)})
    assert "6 of 40 responses have no label" in capsys.readouterr().err
    assert result.predictions["id"].tolist() == [str(index) for index in range(6, 40)]
    assert (result.predictions.groupby(groups[6:])["fold"].nunique() == 1).all()
    assert result.auc.value > 0.95


def test_rows_of_reasoning_and_missing_anchors_are_not_pooled(monkeypatch, capsys):
    pooled, evaluate_features = [], response_probes.evaluate_features

    def record_features(features, *arguments):
        pooled.append(features)
        return evaluate_features(features, *arguments)

    monkeypatch.setattr(response_probes, "evaluate_features", record_features)
    tokens = pd.DataFrame(
        {
            "id": [0, 0, 0, 1, 1, 1, 2, 2, 3],
            "piece": list("abcdefghi"),
            "in_response": [False, *[True] * 8],
        }
    )
    run = Run.from_arrays(tokens, {0: np.arange(18.0).reshape(9, 2)}, alignment="reads")
    result = probe_responses(run, [1, 0, 1, 0], folds=3)
    assert pooled[-1].tolist() == [[1, 2], [7, 8], [12, 13]]
    assert "1 of 4 responses have no activation" in capsys.readouterr().err
    assert result.auc.why == "all non-events in one fold"
    assert result.gain.why == "no gain without prompts"


@pytest.mark.parametrize("rare_label", [False, True])
def test_rare_class_has_no_interval(rare_label):
    run = build_run(np.random.default_rng(0), np.full(30, 3))
    auc = probe_responses(run, (np.arange(30) < 4) == rare_label).auc
    assert 0 <= auc.value <= 1
    assert (auc.has_interval, auc.why) == (False, "too few groups for an interval")


PROMPTS = pd.DataFrame({"id": ["2", "0", "1"], "correct": ["True", "0", ""]})


@pytest.mark.parametrize(
    "labels",
    [
        "correct",
        [np.True_, np.int64(0), None],
        np.array([1, 0, np.nan]),
        {0: False, "2": True},
        pd.Series([False, pd.NA, True], ["0", "1", "2"], "boolean"),
        pd.Series([1, 0, None], [2, 0, 1]),
    ],
)
def test_labels_are_paired_with_ids(labels):
    np.testing.assert_array_equal(convert_response_labels(PROMPTS, labels), [1, 0, np.nan])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ("right", "no column 'right'"),
        ([1, 0], "2 labels for 3 responses"),
        ([1, 0, 0.5], "response 1 is 0.5; expected a boolean"),
        (np.ones((3, 2)), "expected a boolean"),
        ({"7": True}, "no response with the id '7'"),
        ({1: True, "1": False}, "'1' is a duplicate"),
        (pd.Series([1, 0, 1]), "ids or row numbers"),
        ({"0", "1"}, "got a set"),
    ],
)
def test_invalid_labels_are_rejected(labels, message):
    with pytest.raises(HedgelensError, match=message):
        convert_response_labels(PROMPTS, labels)


def test_one_class_is_rejected():
    with pytest.raises(HedgelensError, match="6 true and 0 false"):
        probe_responses(build_run(np.random.default_rng(0), np.full(6, 3)), np.ones(6))


@pytest.mark.parametrize(("last_start", "is_logged"), [(0, True), (6, False)])
def test_probe_points_here_if_every_event_is_at_the_first_token(last_start, is_logged, capsys):
    starts = [0, 0, 0, 0, last_start]
    spans = [{"id": index, "start": start} for index, start in enumerate(starts)]
    probe(build_run(np.random.default_rng(0), np.full(10, 4)), spans=spans, offsets=1, folds=3)
    assert ("probe_responses" in capsys.readouterr().err) == is_logged
