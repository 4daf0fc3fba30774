import functools
import shutil

import numpy as np
import pandas as pd
import pytest

import hedgelens
from hedgelens import Ablation, Edit, Steering
from hedgelens.backend.edits import describe_edits
from hedgelens.inference.rollouts import RolloutSpec
from hedgelens.pipeline import project_stages
from tests import tiny
from tests.backend.helpers import requires_exact_kernels

VECTOR, DIRECTION = np.random.default_rng(0).normal(size=(2, tiny.WIDTH)).astype(np.float32)
EDITS = [Edit(-3, 0, 3 * VECTOR), Steering(1, VECTOR), Ablation(0, DIRECTION, anchors=[-1, 2, 7])]


@pytest.fixture(scope="module")
def gguf_path(write_tiny_gguf):
    return write_tiny_gguf("q8_0")


@pytest.fixture
def capture(gguf_path, tmp_path):
    return functools.partial(hedgelens.capture, gguf_path, max_tokens=8, cache=tmp_path)


def test_edited_responses_are_cached_by_their_edits(capture, decode_counts):
    unedited = capture(["Why?"], "all")
    assert unedited.layers == [0, 1, 2]
    run = capture(["Why?", "Why?"], "all", edits={2: Steering(1, VECTOR)})
    assert decode_counts == {"generated": 2, "replayed": 0}
    first_rows = run.activations(1)[run.tokens["position"] == 1]
    np.testing.assert_allclose(first_rows[1], first_rows[0] + VECTOR, atol=1e-3)
    np.testing.assert_array_equal(first_rows[0], unedited.activations(1)[0])
    capture(["Why?"], [1], edits=[Steering(np.int64(1), VECTOR.tolist())])
    assert decode_counts == {"generated": 2, "replayed": 0}


def test_given_response_has_other_activations_with_edits(capture):
    unedited, ablated = (
        capture(["Why?"], [1], responses=["Because."], edits=edits)
        for edits in (None, Ablation(1, DIRECTION))
    )
    assert np.abs(unedited.activations(1) @ DIRECTION).min() > 1e-3
    assert np.abs(ablated.activations(1) @ DIRECTION).max() < 1e-4


@requires_exact_kernels
@pytest.mark.parametrize("temperature", [0, 1])
def test_replay_reapplies_edits(capture, tmp_path, decode_counts, temperature):
    options = {"edits": EDITS, "temperature": temperature}
    run = capture(["Why?", "How so?"], "all", **options)
    expected = {layer: np.array(run.activations(layer)) for layer in (0, 2)}
    for layer in expected:
        shutil.rmtree(tmp_path / "arrays")
        replayed = capture(["Why?", "How so?"], [layer], **options)
        assert replayed.activations(layer).tobytes() == expected[layer].tobytes()
    assert decode_counts == {"generated": 2, "replayed": 4}


@requires_exact_kernels
def test_prompt_activations_include_edits(capture):
    unedited, edited = (capture(["Why?"], "all", edits=edits) for edits in ([], EDITS))
    expected = unedited.prompt_activations(0)[:-2] + 0
    expected[-2] += 3 * VECTOR
    np.testing.assert_array_equal(edited.prompt_activations(0)[:-2], expected)
    np.testing.assert_array_equal(edited.prompt_activations(2)[-1], edited.activations(2)[0])


@requires_exact_kernels
@pytest.mark.parametrize("anchor", [0, 3])
def test_greedy_rollout_reproduces_edited_response(capture, tmp_path, anchor):
    run = capture(["Why?"], [2], edits=EDITS)
    expected = np.array(run.activations(2)[anchor : anchor + 3])
    for _ in ("generated", "replayed"):
        rollout = run.fork("1", anchor, 3, temperature=0, layers=2)
        assert np.stack(rollout["layer_2"]).tobytes() == expected.tobytes()
        shutil.rmtree(tmp_path / "arrays")
    rollout = capture(["Why?"], []).fork("1", 0, 8, temperature=0, edits=EDITS, layers=2)
    assert np.stack(rollout["layer_2"])[anchor : anchor + 3].tobytes() == expected.tobytes()


def test_rollouts_of_edited_and_unedited_responses_have_other_keys(capture):
    unedited, edited = (
        capture(["Why?"], [], edits=edits).fork("1", 0, forced="x", layers=1)["layer_1"][0]
        for edits in ([], [Steering(1, VECTOR)])
    )
    np.testing.assert_allclose(edited, unedited + VECTOR, atol=1e-3)


def test_project_stage_stores_every_edit_type(tmp_path):
    edit_lists = [(), (*EDITS, Edit(0, 1, VECTOR, replaces=True))]
    rows = [project_stages._encode_spec(RolloutSpec(0, 1, 2, edits=edits)) for edits in edit_lists]
    pd.DataFrame(rows).to_parquet(tmp_path / "specs.parquet")
    stored_rows = pd.read_parquet(tmp_path / "specs.parquet").to_dict("records")
    for edits, row in zip(edit_lists, stored_rows, strict=True):
        assert describe_edits(project_stages._decode_spec(row).edits) == describe_edits(edits)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"edits": [VECTOR]}, "capture: edits: expected an instance of Edit, .* not of ndarray"),
        ({"edits": {"9": EDITS}}, "no prompt with the id '9'"),
        ({"edits": Ablation(0, 0 * VECTOR)}, "`Ablation.direction`: a direction must not be zero"),
        ({"edits": Steering(0, np.inf * VECTOR)}, "`Steering.vector`: .*finite"),
        ({"edits": Steering(0, VECTOR, [])}, "`Steering.anchors`: expected at least one anchor"),
        ({"edits": Steering(0, VECTOR, [0.5])}, "`Steering.anchors`: .*integer"),
        ({"edits": Edit(-999, 0, VECTOR)}, "`Edit.anchor` for prompt 1 is -999"),
        ({"layers": "every"}, "capture: layers"),
    ],
)
def test_invalid_capture_argument_is_refused(capture, arguments, message):
    with pytest.raises(ValueError, match=message):
        capture(**{"prompts": ["Why?"], "layers": [0]} | arguments)
