import functools
import itertools
import shutil

import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens.api.model_runs import ModelRun
from hedgelens.backend.context import Context
from hedgelens.backend.exactness import has_exact_kernels
from hedgelens.backend.requests import Request
from hedgelens.inference.branches import Branches
from hedgelens.inference.rollouts import Rollouts
from hedgelens.pipeline import project_stages
from hedgelens.probing.branch_estimator import BranchEstimator
from hedgelens.probing.events import EventSpec, find_event_positions
from tests import tiny
from tests.backend.helpers import decode_in_order

PIECES, END = {256: b" a", 32: b" ", 98: b"b"}, 259
RESPONSE, RESPONSE_IDS = " a b a", [256, 32, 98, 256]


def restrict_vocabulary(weights):
    """Leave only `PIECES` and the end of the turn with any probability."""
    weights["model.embed_tokens"][:, 0] = 8
    weights["lm_head"][:, 0] = -30
    weights["lm_head"][[*PIECES, END], 0] = 0, 0, 0, -0.1


@pytest.fixture(scope="module")
def model_path(write_tiny_gguf):
    return write_tiny_gguf("q8_0", edit_weights=restrict_vocabulary)


@pytest.fixture
def run(model_path, tmp_path):
    responses = [RESPONSE, "b a"]
    return hedgelens.capture(
        model_path, ["Why?", "How?"], [], responses=responses, cache=tmp_path, threads=1
    )


def enumerate_paths(model, prompt_ids, max_length):
    """Return the probability of each token sequence, and of each that then ends."""
    paths = [
        (*path, END)
        for length in range(max_length)
        for path in itertools.product(PIECES, repeat=length)
    ]
    paths += itertools.product(PIECES, repeat=max_length)
    requests = [Request("", prompt_ids, path) for path in paths]
    outputs = decode_in_order(model, requests, target_token_ids=[])
    return {tuple(output.tokens): np.exp(sum(output.log_probability)) for output in outputs}


@pytest.mark.parametrize(
    ("events", "expected_lookahead"),
    [
        ({"words": ["a"]}, 0),
        ({"words": ["a", "bb"]}, 3),
        ({"pattern": "b.a|a ", "lookahead": 2}, 2),
    ],
)
def test_heatmap_matches_exhaustive_enumeration(
    events, expected_lookahead, run, model_path, load_model
):
    heatmap = run.estimate_heatmap("1", offsets=2, branch_count=300, **events)
    assert heatmap.lookahead == expected_lookahead
    assert run.tokens["token"].tolist()[:4] == RESPONSE_IDS
    event_spec = EventSpec(tuple(events.get("words", ())), events.get("pattern"))
    model, expected_cells, expected_windows = load_model(model_path), [], []
    for anchor in range(len(RESPONSE_IDS)):
        prefix_ids = run._corpus.get_prefix_ids(0, anchor)
        paths = enumerate_paths(model, prefix_ids, 2 + heatmap.lookahead)
        probabilities = np.array(list(paths.values()))
        assert probabilities.sum() == pytest.approx(1, abs=1e-3)
        assert paths[END,] > 0.02
        marks = []
        for path in paths:
            pieces = [PIECES[token] for token in (*RESPONSE_IDS[:anchor], *path) if token != END]
            marks.append(
                [
                    j in find_event_positions(pieces[: j + heatmap.lookahead], event_spec)
                    for j in (anchor + 1, anchor + 2)
                ]
            )
        expected_cells += list(probabilities @ marks)
        expected_windows.append(probabilities @ np.any(marks, axis=1))
    for table, expected in (
        (heatmap.cells, expected_cells),
        (
            heatmap.estimate_window(),
            expected_windows,
        ),
    ):
        assert max(expected) > 0.04
        assert table["standard_error"].max() < 0.03
        assert ((table["probability"] - expected).abs() <= 4 * table["standard_error"] + 2e-3).all()


def test_heatmap_is_cached_seeded_and_independent_of_other_responses(run, tmp_path, decode_counts):
    estimate = functools.partial(run.estimate_heatmap, words=["a"], offsets=3)
    cells = estimate().cells
    assert list(cells) == ["id", "anchor", "offset", "probability", "standard_error"]
    assert len(cells) == 3 * len(run.tokens)
    previous_counts = dict(decode_counts)
    pd.testing.assert_frame_equal(estimate(1).cells, cells[cells["id"] == "1"], check_exact=True)
    assert decode_counts == previous_counts
    shutil.rmtree(tmp_path / "arrays/activations")
    pd.testing.assert_frame_equal(estimate().cells, cells, check_exact=has_exact_kernels())
    assert decode_counts["generated"] == previous_counts["generated"]
    assert not estimate(seed=1).cells.equals(cells)
    assert estimate().plot(1).to_dict()["vconcat"]


def test_one_run_scores_many_word_lists_along_the_same_branches(run, decode_counts):
    word_lists = [("a",), ("b",), ("a", "b")]
    branches = Branches("many", run._corpus, 0, [0], word_lists, branch_length=3)
    response = branches.load()[0]
    assert len(response.branch_anchors) == decode_counts["generated"]
    for anchor, pieces in zip(response.branch_anchors, response.branch_pieces, strict=True):
        assert not pieces or pieces[:1] != response.pieces[anchor : anchor + 1]
    for words in word_lists:
        expected = run.estimate_heatmap("1", words=words, offsets=3).cells["probability"]
        actual = BranchEstimator(response, EventSpec(words), 0).estimate_heatmap().probability
        assert actual.ravel() == pytest.approx(expected, abs=1e-5)
    assert len(response.branch_anchors) == decode_counts["generated"]
    assert (
        branches.get_identity()
        != Branches("many", run._corpus, 0, [0], word_lists[:1], branch_length=3).get_identity()
    )


def test_rollouts_from_many_anchors_equal_forks(run):
    anchors = pd.DataFrame({"id": [2, 1, 1, 2], "anchor": [1, 0, 3, 1]}, index=[5, 5, 2, 1])
    steering = hedgelens.Steering(1, np.full(tiny.WIDTH, 0.1))
    options = {"samples": 30, "words": ["a"], "edits": [steering], "layers": [1]}
    table = run.sample_rollouts(anchors, 3, **options)
    groups = table.groupby(["id", "anchor"], sort=False)
    assert [key for key, _ in groups] == [("2", 1), ("1", 0), ("1", 3)]
    for (prompt_id, anchor), rows in groups:
        forked = run.fork(prompt_id, anchor, 3, **options)
        actual = rows[rows["token"] >= 0][list(forked)].reset_index(drop=True)
        pd.testing.assert_frame_equal(actual, forked)
        lengths = np.bincount(forked["sample"], minlength=30)
        assert rows.groupby("sample")["ended"].all().tolist() == list(lengths < 3)
        assert rows["sample"][rows["token"] == -1].tolist() == list(np.flatnonzero(lengths == 0))
    assert (table["token"] == -1).any() and not table["ended"].all()
    other_table = run.sample_rollouts(anchors, 3, seed=1, **options)
    assert other_table["token"].tolist() != table["token"].tolist()


@pytest.mark.parametrize("events", [{"pattern": "(?<=a )b b"}, {"words": ["b b"]}])
def test_events_are_matched_after_the_stored_prefix(events, run):
    table = run.sample_rollouts([("1", 2), ("1", 3)], 0, samples=1, forced="b b", **events)
    assert table["event"].tolist() == [True, False, False, False, False, False]
    assert table["mass"].isna().all() and not table["ended"].any()


def test_rollouts_that_all_end_at_once_keep_their_rows(write_tiny_gguf, tmp_path):
    path = write_tiny_gguf(edit_weights=tiny.build_successor_edit({98: END}))
    run = hedgelens.capture(path, ["Why?"], [], responses=["b"], cache=tmp_path)
    table = run.sample_rollouts([(1, 1)], samples=2, temperature=0, words="a", layers=0)
    columns = ["sample", "position", "token", "piece", "event", "ended"]
    assert table[columns].to_numpy().tolist() == [[i, 2, -1, b"", False, True] for i in (0, 1)]


def test_every_kind_of_rollout_is_reported_and_survives_a_projects_record(run, tmp_path):
    reported = []
    run = ModelRun(run._corpus, [], 0, on_rollouts=reported.append)
    run.fork("1", 1, 2)
    run.sample_rollouts([("1", 2)], 2, seed=2**62 + 1)
    run.estimate_heatmap(words=["a"], offsets=2)
    rows = [project_stages._encode_spec(spec) for item in reported for spec in item.specs]
    pd.DataFrame(rows).to_parquet(tmp_path / "specs.parquet")
    rows = pd.read_parquet(tmp_path / "specs.parquet").to_dict("records")
    rebuilt = Rollouts("", run._corpus, 0, lambda: map(project_stages._decode_spec, rows), [])
    shards = run._corpus.cache.list_entries("records/forks")
    assert set(rebuilt.keys) == {key for shard in shards for key in shard.manifest["items"]}


@pytest.mark.skipif(not has_exact_kernels(), reason="only exact cells are saved")
def test_saved_prefix_skips_the_prefill_and_changes_no_bit(write_tiny_gguf, tmp_path, monkeypatch):
    path, prefilled_rows, prefill_rows = write_tiny_gguf("q8_0"), [], Context.prefill_rows
    monkeypatch.setattr(
        Context,
        "prefill_rows",
        lambda self, rows: prefilled_rows.extend(rows) or prefill_rows(self, rows),
    )
    vector = np.ones(tiny.WIDTH)
    calls = [
        {"id": 1, "anchor": 2},
        {"id": 1, "anchor": 7},
        {"id": 2, "anchor": 3, "edits": [hedgelens.Edit(-5, 0, vector)]},
        {"id": 2, "anchor": 5},
        {"id": 2, "anchor": 4, "edits": [hedgelens.Edit(-9, 0, vector)]},
        {"id": 1, "anchor": 1, "samples": 3},
    ]
    results, prefill_counts = [], []
    for is_resident in (True, False):
        cache = tmp_path / str(is_resident)
        run = hedgelens.capture(path, ["Why? " * 60, "How?"], [], 8, cache=cache, threads=1)
        for call in calls:
            if not is_resident:
                hedgelens.release_models()
            prefilled_rows.clear()
            results.append(np.stack(run.fork(max_tokens=3, layers=2, **call)["layer_2"]).tobytes())
            prefill_counts.append(len(prefilled_rows))
    assert results[:6] == results[6:]
    assert prefill_counts[:2] == [0, 0] and min(prefill_counts[6:8]) > 300


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("sample_rollouts", {"anchors": pd.DataFrame({"id": ["1"]})}, "'anchor' is missing"),
        ("sample_rollouts", {"anchors": [("9", 0)]}, "no prompt with the id '9'"),
        ("sample_rollouts", {"anchors": [("1", 5)]}, "from 0 to 4, and is 5"),
        ("sample_rollouts", {"anchors": [("1", 0.5)]}, "anchors"),
        ("sample_rollouts", {"anchors": []}, "is 0; expected 1 to"),
        ("sample_rollouts", {"anchors": [("1", 0)], "max_tokens": 0}, "`max_tokens` is 0"),
        ("estimate_heatmap", {"words": ["a"], "pattern": "a"}, "at most one"),
        ("estimate_heatmap", {"words": []}, "`words` is empty"),
        ("estimate_heatmap", {"pattern": "("}, "regular expression"),
        ("estimate_heatmap", {"ids": ["9"]}, "no prompt with the id '9'"),
        ("estimate_heatmap", {"ids": []}, "no tokens"),
        ("estimate_heatmap", {"branch_count": 0}, "branch_count"),
    ],
)
def test_invalid_arguments_are_refused(method, arguments, message, run):
    with pytest.raises(hedgelens.HedgelensError, match=message):
        getattr(run, method)(**arguments)
