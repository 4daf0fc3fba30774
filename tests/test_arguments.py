"""Public functions convert their arguments to the annotated types, or reject them by name."""

import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens import Edit, HedgelensError, OffsetProbes, find_diagonals, find_hedges
from hedgelens.datasets.prompts import convert_prompts
from tests import tiny

X, Y = np.arange(8.0).reshape(4, 2), np.array([0, 1, 0, 1])


@pytest.fixture(scope="module")
def run(tiny_gguf_path, tmp_path_factory):
    return hedgelens.capture(tiny_gguf_path, ["Why?"], 1, 6, cache=tmp_path_factory.mktemp("cache"))


@pytest.mark.parametrize(
    "prompts",
    [
        {"q1": "Rain?", "q2": "Sun?"},
        {"id": ["q1", "q2"], "Prompt": ["Rain?", "Sun?"]},
        [{"id": "q1", "question": "Rain?"}, {"id": "q2", "question": "Sun?"}],
    ],
)
def test_prompts_accept_ids_columns_and_records(prompts):
    assert convert_prompts(prompts).to_numpy().tolist() == [
        ["q1", "Rain?", "q1"],
        ["q2", "Sun?", "q2"],
    ]


@pytest.mark.parametrize("forced", [b" a12", [b" a", b"12"], pd.Series([" a", "1", "2"])])
def test_forced_bytes_and_pieces_are_text(run, forced):
    assert run.fork("1", 2, forced=forced)["token"].tolist() == [256, *b"12"]


def test_convertible_arguments_equal_exact_types(run):
    edit = Edit(np.int64(0), 1, [1] * tiny.WIDTH)
    expected = run.fork("1", 2, 3, forced=[97], temperature=1.0, edits=[edit], words=["a"])
    actual = run.fork(1, np.int64(2), 3.0, forced=97, temperature="1", edits=edit, words="a")
    pd.testing.assert_frame_equal(actual, expected)
    assert run.layers == [1] and find_hedges("It might.", {"might"}) == [(3, 8)]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.fork("1", 1, forced=b"\xff"), "fork: forced"),
        (lambda run: run.fork("1", 1, forced="\ud800"), "fork: forced.*half of a Unicode"),
        (lambda run: run.fork("1", 1, forced=["a", 5]), "not both"),
        (lambda run: run.fork("1", 1, 2, temperature="hot"), "fork: temperature.*got 'hot'"),
        (lambda run: run.fork("1", 1, 2, words=None), "fork: words"),
        (lambda run: run.fork("1", 1, 2, edits=[(0, 1, [0])]), "fork: edits"),
        (lambda run: run.fork("1", 1, 2, edits=Edit(0, 1, [np.nan] * 64)), "vector.*finite"),
        (lambda run: run.activations([1]), "activations: layer"),
        (lambda _: hedgelens.read_prompts(None), "read_prompts: path"),
        (lambda _: find_hedges(b"might"), "find_hedges: text"),
        (lambda _: find_hedges("might", [1]), "find_hedges: words"),
        (lambda _: find_diagonals([[0.5]], threshold=np.nan), "threshold.*finite"),
        (lambda _: find_diagonals([[0.5], [0.5, 1]]), "find_diagonals: heatmap"),
        (lambda _: find_diagonals([["a"]]), "heatmap.*numbers"),
        (lambda _: OffsetProbes(tol=np.nan).fit(X, Y), "tol.*finite"),
        (lambda _: OffsetProbes(tol=5).fit(X, Y), "tol"),
        (lambda _: OffsetProbes(C="strong").fit(X, Y), "C: could not convert"),
        (lambda _: OffsetProbes().fit(X * np.nan, Y), "X.*NaN"),
        (lambda _: OffsetProbes().fit(X, None), "Y"),
        (lambda _: OffsetProbes().fit(X, Y).predict(X[:, :1]), "X has 1 features"),
    ],
)
def test_invalid_argument_is_rejected_with_cause(run, call, message):
    with pytest.raises(HedgelensError, match=message):
        call(run)
