from dataclasses import replace

import numpy as np
import pytest

from hedgelens.backend.context import Context
from hedgelens.backend.edits import shift_edits
from hedgelens.backend.requests import Ablation, Edit, Request, Steering
from tests import architectures, tiny
from tests.backend.helpers import LAYERS, decode_in_order, requires_exact_kernels, sample_token_ids

VECTOR, DIRECTION = np.random.default_rng(0).normal(size=(2, tiny.WIDTH)).astype(np.float32)
PROMPT, FORCED = sample_token_ids(20), sample_token_ids(5, 1)
UNEDITED = Request("x", PROMPT, FORCED)
EDIT_LISTS = [
    [],
    [Edit(-7, 0, VECTOR)],
    [Edit(-7, 0, -VECTOR)],
    [Edit(-7, 1, VECTOR)],
    [Edit(-8, 0, VECTOR)],
    [Edit(-7, 0, VECTOR, replaces=True)],
    [Edit(-19, 1, VECTOR)],
    [Ablation(0, VECTOR, [-7])],
    [Steering(1, VECTOR)],
    [Steering(1, VECTOR, [-3, 2])],
    [Ablation(0, DIRECTION)],
    [Ablation(0, DIRECTION), Steering(0, VECTOR)],
    [Steering(0, VECTOR), Ablation(0, DIRECTION)],
]


@pytest.fixture
def exact_model(load_model, write_tiny_gguf):
    return load_model(write_tiny_gguf("q8_0"))


def project_out(rows, direction):
    return rows - np.outer(rows @ direction, direction) / (direction @ direction)


@pytest.mark.parametrize(
    ("edits", "apply_edits"),
    [
        ([Steering(1, VECTOR)], lambda rows: rows + VECTOR),
        ([Ablation(1, 1e-25 * DIRECTION)], lambda rows: project_out(rows, DIRECTION)),
        (
            [Steering(1, VECTOR), Ablation(1, DIRECTION, range(5)), Steering(1, 2 * DIRECTION)],
            lambda rows: project_out(rows + VECTOR, DIRECTION) + 2 * DIRECTION,
        ),
        (
            [Steering(1, VECTOR, [1, 3])],
            lambda rows: rows + np.outer([0, 1, 0, 1, 0], VECTOR),
        ),
    ],
)
def test_edits_match_their_formula_in_order(model, edits, apply_edits):
    unedited, edited = decode_in_order(model, [UNEDITED, replace(UNEDITED, edits=edits)], [1])
    expected = apply_edits(unedited.activations[1])
    np.testing.assert_allclose(edited.activations[1], expected, atol=1e-4)


@requires_exact_kernels
@pytest.mark.parametrize("slot_count", [None, 1, 4])
@pytest.mark.parametrize("is_recurrent", [False, True])
def test_edited_requests_are_bit_identical_in_any_batch(exact_model, slot_count, is_recurrent):
    requests = [Request("x", PROMPT, (), 6, 1.0, 3, edits) for edits in EDIT_LISTS]
    expected = [decode_in_order(exact_model, [request], [2])[0] for request in requests]
    assert len({output.activations[2].tobytes() for output in expected}) == len(requests)
    exact_model.is_recurrent = is_recurrent
    order = np.random.default_rng(1).permutation(3 * len(requests)) % len(requests)
    batch = [requests[index] for index in order]
    outputs = decode_in_order(exact_model, batch, [2], max_slot_count=slot_count)
    for index, output in zip(order, outputs, strict=True):
        assert output.is_exact and output.tokens == expected[index].tokens
        assert output.activations[2].tobytes() == expected[index].activations[2].tobytes()


@pytest.mark.parametrize("has_shared_kv", [False, True])
@pytest.mark.parametrize("layer", LAYERS)
def test_prompt_edit_equals_edit_of_forced_token(
    load_model, tiny_gguf_path, tmp_path, has_shared_kv, layer
):
    path = tiny_gguf_path
    if has_shared_kv:
        path = architectures.write_gemma4(tmp_path / "model.gguf", path, 4, shared_kv_layers=2)
    model, prompt = load_model(path), sample_token_ids(300)
    edits = [Steering(layer, 5 * VECTOR, [-290, -2, 1]), Ablation(layer, DIRECTION)]
    [actual] = decode_in_order(model, [Request("x", prompt, FORCED, edits=edits)], [2])
    forced = Request("x", prompt[:1], [*prompt[1:], *FORCED], edits=shift_edits(edits, -299, 304))
    [expected] = decode_in_order(model, [forced], [2])
    np.testing.assert_allclose(actual.activations[2], expected.activations[2][-5:], atol=0.05)


def test_edit_above_stop_layer_has_no_effect(model):
    edited = replace(UNEDITED, edits=[Steering(1, VECTOR, [-2, 1])])
    expected, actual = decode_in_order(model, [UNEDITED, edited], [0], stop_layer=0)
    np.testing.assert_allclose(actual.activations[0], expected.activations[0], atol=1e-5)


def test_requests_with_equal_edits_share_their_rows(model, monkeypatch):
    row_counts = []
    decode_batch = Context._decode_batch

    def count_rows(self, rows, output):
        row_counts.append(len(rows))
        decode_batch(self, rows, output)

    monkeypatch.setattr(Context, "_decode_batch", count_rows)
    requests = [
        Request("x", PROMPT, (), 1, edits=[Steering(0, VECTOR.copy(), [-19, 0])]) for _ in range(8)
    ]
    decode_in_order(model, requests)
    assert sum(row_counts) == len(PROMPT)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (Edit(-20, 0, VECTOR), "`Edit.anchor` for prompt x is -20; .* from -19 to 4"),
        (Steering(0, VECTOR, [0, 5]), "`Steering.anchors` for prompt x contains 5"),
        (Ablation(0, np.ones(3)), "`Ablation.direction` .* width 64"),
        (Steering(3, VECTOR), "Layer 3 is out of range"),
    ],
)
def test_invalid_edit_is_rejected(model, edit, message):
    with pytest.raises(ValueError, match=message):
        decode_in_order(model, [replace(UNEDITED, edits=[edit])])
