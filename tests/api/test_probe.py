import re
import tomllib
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from threadpoolctl import threadpool_info

import hedgelens
from hedgelens import HedgelensError, OffsetProbes, Run, load_probe, probe
from hedgelens.api import probe_curves
from hedgelens.api.study_probe import load_study_probe
from hedgelens.reporting import pictures
from hedgelens.reporting.results import Results
from tests.project import ROOT

RESPONSE_COUNT, LENGTH = 40, 50
PATTERN = r"\d+%"
PROMPTS = {str(index): f"Question {index}" for index in range(RESPONSE_COUNT)}


def build_signal_run(seed=0, scale=1, layer=16, prompts=PROMPTS, **options):
    """Return a run and its event mask. Column k - 1 rises k tokens before an event, for k <= 4."""
    rng = np.random.default_rng(seed)
    is_event = rng.random((RESPONSE_COUNT, LENGTH)) < 0.04
    X = rng.standard_normal((RESPONSE_COUNT, LENGTH, 8))
    for lag in range(4):
        X[:, : LENGTH - lag, lag] += 6 * is_event[:, lag:]
    pieces = np.where(is_event, " 70%", rng.choice([" é", " b", " c", " d"], is_event.shape))
    tokens = pd.DataFrame({"id": np.arange(RESPONSE_COUNT).repeat(LENGTH), "piece": pieces.ravel()})
    activations = {layer: scale * X.reshape(-1, 8)}
    return Run.from_arrays(tokens, activations, prompts=prompts, **options), is_event


def build_noise_run(response_count, length):
    """Return a run of random words, in which a tenth of the tokens are hedges."""
    rng = np.random.default_rng(0)
    row_count = response_count * length
    words = np.char.add(" t", rng.integers(0, 50, row_count).astype(str))
    pieces = np.where(rng.random(row_count) < 0.1, " might", words)
    tokens = pd.DataFrame({"id": np.arange(response_count).repeat(length), "piece": pieces})
    return Run.from_arrays(tokens, {0: rng.standard_normal((row_count, 8))})


@pytest.fixture(scope="module")
def result():
    return probe(build_signal_run(model="mine")[0], pattern=PATTERN, offsets=6)


def test_synthetic_signal_is_detected_beyond_the_text_baseline(result):
    is_event, curve = build_signal_run()[1], result.curve
    assert (curve["low"][:4] > 0.99).all()
    assert (curve["low"][4:] < 0.55).all()
    assert (curve["text_low"] < 0.55).all()
    assert (curve["gain_low"][:4] > 0.3).all()
    assert (curve["why"] == "").all()
    heatmaps = np.stack([result.heatmap(index) for index in range(RESPONSE_COUNT)])
    assert heatmaps[:, :-1, 1].sum() == pytest.approx(is_event[:, 1:].sum(), rel=0.1)
    assert set(result.diagonals["category"]) == {"hit"}
    assert set(result.diagonals["target_token"]) == {" 70%"}


@pytest.mark.parametrize("source", ["arrays", "directory"])
def test_gain_is_undefined_without_prompts(source, tmp_path, capsys):
    run = build_signal_run(prompts=None)[0]
    if source == "directory":
        run.save(tmp_path / "run")
        (tmp_path / "run" / "prompts.csv").unlink()
        run = Run.from_folder(tmp_path / "run")
    curve = probe(run, pattern=PATTERN, offsets=2).curve
    assert curve[["gain", "gain_low", "gain_high"]].isna().all(axis=None)
    assert curve[["auc", "text_auc"]].notna().all(axis=None)
    assert (curve["why"] == "no gain without prompts").all()
    assert "40 of 40 responses have no prompt" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("response_ids", "has_auc", "reason"),
    [([0], False, "all events in one fold"), (range(4), True, "too few groups for an interval")],
)
def test_undefined_score_has_a_reason(response_ids, has_auc, reason):
    spans = [{"id": response_id, "start": 0, "end": 2} for response_id in response_ids]
    curve = probe(build_signal_run()[0], spans=spans, offsets=2).curve
    assert curve["why"].tolist() == [reason, "no events"]
    assert curve["auc"].notna().tolist() == [has_auc, False]
    assert curve["low"].isna().all()


def test_identical_responses_without_prompts_share_a_fold(tmp_path):
    rng, source_indices = np.random.default_rng(0), np.arange(60) % 20
    pieces = rng.choice([" might", *(f" t{index}" for index in range(9))], (20, 20))
    tokens = pd.DataFrame({"id": np.arange(60).repeat(20), "piece": pieces[source_indices].ravel()})
    tokens.to_csv(tmp_path / "tokens.csv", index=False)
    pd.DataFrame({"id": range(60)}).to_csv(tmp_path / "prompts.csv", index=False)
    activations = rng.standard_normal((20, 20, 128))[source_indices]
    np.save(tmp_path / "layer-0.npy", activations.reshape(-1, 128))
    assert probe(Run.from_folder(tmp_path), offsets=1).curve["auc"][0] < 0.65


def test_peak_memory_is_linear_in_the_response_count():
    peak_bytes = []
    for response_count in (2000, 6000):
        run = build_noise_run(response_count, length=6)
        tracemalloc.start()
        probe(run, offsets=1)
        peak_bytes.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peak_bytes[1] < 3.5 * peak_bytes[0]


@pytest.mark.parametrize("thread_count", [1, 2])
def test_threads_sets_the_blas_thread_count(thread_count, monkeypatch):
    observed_counts, cross_fit_nested = set(), probe_curves.cross_fit_nested

    def record_thread_count(*arguments):
        pools = [pool for pool in threadpool_info() if pool["user_api"] == "blas"]
        observed_counts.update(pool["num_threads"] for pool in pools)
        return cross_fit_nested(*arguments)

    monkeypatch.setattr(probe_curves, "cross_fit_nested", record_thread_count)
    probe(build_noise_run(10, length=10), offsets=1, threads=thread_count)
    assert observed_counts == {thread_count}


def test_spans_and_words_match_the_pattern(result):
    run = build_signal_run()[0]
    spans = [
        {"id": response_id, "start": match.start(), "end": match.end()}
        for response_id, text in zip(run.prompts["id"], run.prompts["response"], strict=True)
        for match in re.finditer("70%", text)
    ]
    for event_arguments in ({"spans": spans}, {"words": "70%"}):
        assert probe(run, offsets=6, **event_arguments).curve.equals(result.curve)


def test_probe_matches_the_study_pipeline_under_the_same_penalties(
    project, run_command, monkeypatch
):
    project.edit(
        "paper/studies/tiny.toml", "[controls]", "[controls]\nprobe_C = [0.002]\ntext_C = [0.1]"
    )
    monkeypatch.setattr(probe_curves, "PROBE_GRID", (0.002,))
    monkeypatch.setattr(probe_curves, "TEXT_GRID", (0.1,))
    expected = load_study_probe(Results(project.load_pipeline(), project.directory / "paper"))
    prompts = project.load_pipeline().context.datasets.first_corpus.prompts
    run = hedgelens.capture("model.gguf", prompts, [expected.layer], 80)
    actual = probe(run, words=expected.event_spec.words, offsets=5, folds=3)
    pd.testing.assert_frame_equal(actual.curve, expected.curve, atol=1e-4)
    np.testing.assert_allclose(
        actual._trained.fitted.parameters, expected.fitted.parameters, atol=1e-4
    )


def test_bundled_probe_loads_by_name_and_rejects_another_model():
    paper_probe = load_probe("paper")
    study = tomllib.loads((ROOT / "paper/studies/main.toml").read_text())
    assert paper_probe.model["name"] == study["model"]["name"]
    assert len(paper_probe.curve) == 30
    assert (paper_probe.curve["low"][:10] > 0.5).all()
    with pytest.raises(HedgelensError, match="for the model HuggingFaceTB/SmolLM2-1"):
        paper_probe.apply(build_signal_run(model="mine")[0])


def test_saved_probe_applies_to_a_new_run(result, tmp_path):
    result.save(tmp_path / "mine.probe")
    loaded = load_probe(tmp_path / "mine.probe")
    run, is_event = build_signal_run(1, model="mine")
    pd.testing.assert_frame_equal(loaded.curve, result.curve)
    applied = loaded.apply(run)
    assert applied.curve["auc"][:4].min() > 0.99
    assert len(applied.events) == is_event.sum()
    assert np.array_equal(applied.heatmap(3), result.apply(run).heatmap(3))
    heatmaps = np.stack([applied.heatmap(index) for index in range(RESPONSE_COUNT)])
    assert heatmaps[:, :-1, 1].sum() == pytest.approx(is_event[:, 1:].sum(), rel=0.1)
    expected_auc = roc_auc_score(is_event[:, 5:].ravel(), heatmaps[:, :-5, 5].ravel())
    assert applied.curve["auc"][5] == pytest.approx(expected_auc, abs=1e-4)
    with pytest.raises(HedgelensError, match="holds no text"):
        loaded.heatmap(0)


@pytest.mark.parametrize(
    ("run_options", "message"),
    [
        ({"model": "other"}, "for the model mine"),
        ({"layer": 8}, "for layer 16"),
        ({"scale": 5}, "another model or layer"),
    ],
)
def test_apply_rejects_another_model_or_layer(result, run_options, message):
    with pytest.raises(HedgelensError, match=message):
        result.apply(build_signal_run(1, **run_options)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pattern": "(a"}, "not a regular expression"),
        ({"pattern": "zzz"}, "no event to learn from. The pattern zzz matches nothing"),
        ({"words": [PATTERN]}, "give a regular expression as `pattern`"),
        ({"words": ["b"], "pattern": "b"}, "one of words, pattern and spans"),
        ({"spans": [{"id": 99, "start": 0}]}, "has the id 99"),
        ({"spans": [{"id": 1, "start": 999}]}, "passes the end of the response to 1"),
        ({"spans": [{"id": 1, "start": 5, "end": 2}]}, "row 1: start and end"),
        ({"words": "b", "layer": 3}, "Layer 3 was not captured"),
        ({"words": "b", "folds": 50}, "40 groups of responses are fewer than the 50 folds"),
        ({"words": "b", "threads": 0}, "threads"),
    ],
)
def test_invalid_arguments_are_rejected(options, message):
    with pytest.raises(HedgelensError, match=message):
        probe(build_signal_run()[0], offsets=2, **options)


def test_plot_draws_the_curve_and_a_response(result):
    assert b"Text baseline" in pictures.render_picture(result.plot().to_json(), ".svg")
    assert b"70%" in pictures.render_picture(result.plot(result.events["id"][0]).to_json(), ".svg")


def test_command_probes_a_directory_and_applies_the_saved_probe(result, run_command, tmp_path):
    build_signal_run(model="mine")[0].save("states")
    output = run_command("probe", "states", f"--pattern={PATTERN}", "--offsets=6", "-o", "out").out
    assert "text_auc" in output
    pd.testing.assert_frame_equal(pd.read_csv("out/curve.csv", keep_default_na=False), result.curve)
    assert not run_command("probe", "states", "--apply", "out/probe.npz").error


def test_estimator_works_in_a_pipeline_and_in_cross_val_predict():
    run, is_event = build_signal_run()
    is_next_event = np.column_stack([is_event[:, 1:], np.full(RESPONSE_COUNT, np.nan)])
    Y = np.column_stack([is_event.ravel(), is_next_event.ravel()])
    pipeline = make_pipeline(StandardScaler(), OffsetProbes(soft=True))
    predictions = cross_val_predict(
        pipeline, run.activations(16), Y, groups=run.tokens["id"], cv=GroupKFold(3)
    )
    assert predictions.shape == Y.shape
    assert roc_auc_score(Y[:, 0], predictions[:, 0]) > 0.99
    assert len(np.unique(predictions)) > 100
