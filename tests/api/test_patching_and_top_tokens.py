import itertools

import numpy as np
import pytest

import hedgelens
from hedgelens import Edit, Steering
from tests import tiny
from tests.backend.helpers import requires_exact_kernels

VECTOR = np.random.default_rng(0).normal(size=tiny.WIDTH)
PROMPTS = {
    "source": "Is cat so?",
    "target": "Is dog so?",
    "steered": "Is dog so?",
    "long": "A" * 30,
}


@pytest.fixture(scope="module")
def run(write_tiny_gguf, tmp_path_factory):
    return hedgelens.capture(
        write_tiny_gguf("q8_0"),
        PROMPTS,
        "all",
        5,
        edits={"steered": Steering(1, VECTOR)},
        cache=tmp_path_factory.mktemp("cache"),
    )


def compute_logit_difference(run, id, edits=(), forced=""):
    first, second = (
        run.fork(id, 0, forced=forced + text, edits=edits)["log_probability"].iloc[-1]
        for text in "ab"
    )
    return first - second


@requires_exact_kernels
def test_patched_cells_match_single_edits(run):
    patched = run.patch_activations("source", "target", tokens=("a", ord("b")))
    source_ids, target_ids = run.prompts["prompt_tokens"][:2]
    length = len(source_ids)
    differences = patched.cells.set_index(["layer", "position"])["logit_difference"]
    assert differences.index.tolist() == list(itertools.product(range(3), range(length)))
    first_change = int(np.not_equal(source_ids, target_ids).argmax())
    for layer, position in itertools.product(
        range(3), [first_change - 1, first_change, length - 1]
    ):
        row = run.prompt_activations(layer)[position]
        edit = Edit(position - length + 1, layer, row, replaces=True)
        expected = compute_logit_difference(run, "target", [edit])
        assert differences[layer, position] == pytest.approx(expected, abs=1e-5)
    assert differences[0, first_change] != differences[0, 0] == patched.target_difference
    assert differences[2, length - 1] == patched.source_difference != patched.target_difference
    chart = patched.plot().to_dict()
    assert chart["encoding"]["y"]["sort"][0] == f'"c" into "d" at {first_change}'


@requires_exact_kernels
def test_patching_applies_forced_text_and_the_edits_of_each_prompt(run):
    patched = run.patch_activations("steered", "target", ("a", "b"), forced="xy")
    expected = [compute_logit_difference(run, id, forced="xy") for id in ("steered", "target")]
    assert [patched.source_difference, patched.target_difference] == pytest.approx(
        expected, abs=1e-5
    )
    changed = patched.cells.query("logit_difference != @patched.target_difference")
    last = len(run.prompts["prompt_tokens"][1]) + 1
    expected_cells = [[1, last - 2], [1, last - 1], [1, last], [2, last]]
    assert changed[["layer", "position"]].to_numpy().tolist() == expected_cells


@pytest.mark.parametrize("id", ["target", "steered"])
def test_top_tokens_match_the_greedy_response(run, id):
    top = run.get_top_tokens(id, count=10**6)
    stored = run.fork(id, 0, 5, temperature=0)
    first = top[top["rank"] == 1]
    for column in ("position", "token", "piece"):
        assert first[column].tolist() == stored[column].tolist()
    np.testing.assert_allclose(first["probability"], np.exp(stored["log_probability"]), rtol=0.02)
    by_position = top.groupby("position")["probability"]
    np.testing.assert_allclose(by_position.sum(), 1, atol=1e-5)
    assert by_position.is_monotonic_decreasing.all()
    assert run.get_top_tokens(id, 3).equals(top[top["rank"] <= 3].reset_index(drop=True))


@pytest.mark.parametrize("layer", range(tiny.LAYER_COUNT))
def test_logit_lens_matches_numpy(write_tiny_gguf, tmp_path, layer):
    weights = {}
    path = write_tiny_gguf(edit_weights=weights.update)
    run = hedgelens.capture(path, ["Why?"], [layer], 4, edits=Steering(0, VECTOR), cache=tmp_path)
    rows = np.array(run.activations(layer))
    normalized = (
        rows / np.sqrt((rows**2).mean(axis=1, keepdims=True) + 1e-5) * weights["model.norm"]
    )
    unnormalized = np.exp(normalized @ weights["lm_head"].T)
    expected = unnormalized / unnormalized.sum(axis=1, keepdims=True)
    top = run.get_top_tokens(1, 3, layer)
    np.testing.assert_allclose(
        top["probability"], expected[top["position"] - 1, top["token"]], rtol=0.02
    )
    assert top["token"][top["rank"] == 1].tolist() == expected.argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: run.get_top_tokens("x"), "get_top_tokens: there is no prompt with the id 'x'"),
        (lambda run: run.get_top_tokens("long", 0), "count: .*greater than 0"),
        (lambda run: run.get_top_tokens("long", layer=3), "Layer 3 is out of range"),
        (lambda run: run.get_top_tokens("long", layer=-1), "Layer -1 is out of range"),
        (lambda run: run.patch_activations("source", "long", ("a", "b")), "expected equal lengths"),
        (lambda run: run.patch_activations("source", "target", ("a", "bc")), "expected one token"),
        (lambda run: run.patch_activations("source", "target", ("a", 97)), "two distinct"),
        (lambda run: run.patch_activations("source", "target", ("a", 999)), "token id 999"),
        (lambda run: run.patch_activations("source", "target", "ab"), "patch_activations: tokens"),
        (
            lambda run: run.patch_activations("source", "target", ("a", "b"), forced=[999, 1]),
            "outside the vocabulary",
        ),
    ],
)
def test_invalid_argument_is_refused(run, call, message):
    with pytest.raises(ValueError, match=message):
        call(run)
