from dataclasses import replace

import numpy as np
import pytest
from scipy import stats

from hedgelens.backend.context import MAX_BATCH_ROWS, Context
from hedgelens.backend.requests import Edit, Request
from hedgelens.errors import HedgelensError, InputError
from tests import architectures, tiny
from tests.backend.helpers import (
    LAYERS,
    assert_matches_unbatched,
    compute_min_cosine,
    decode_in_order,
    sample_token_ids,
)


@pytest.fixture
def batch_row_counts(monkeypatch):
    row_counts = []
    decode_batch = Context._decode_batch

    def count_rows(self, rows, output):
        row_counts.append(len(rows))
        decode_batch(self, rows, output)

    monkeypatch.setattr(Context, "_decode_batch", count_rows)
    return row_counts


@pytest.mark.parametrize("slots", [None, 1, 3])
def test_ragged_batch_with_early_stops_matches_unbatched(model, slots):
    prefix = sample_token_ids(4)
    requests = [
        Request(
            str(i),
            prefix + sample_token_ids(length - 4, i),
            sample_token_ids(i % 3),
            60,
            temperature=1.0,
            seed=i,
        )
        for i, length in enumerate([5, 50, 700, 5, 50, 7, 9, 11] * 2)
    ]
    outputs = decode_in_order(model, requests, LAYERS, max_slot_count=slots)
    assert {output.ended for output in outputs} == {True, False}
    assert_matches_unbatched(model, requests, outputs)


def test_prompt_split_across_batches_matches_unsplit(model, monkeypatch):
    request = Request("long", sample_token_ids(200), forced_tokens=sample_token_ids(40, 1))
    assert len(request.prompt) < MAX_BATCH_ROWS
    [unsplit] = decode_in_order(model, [request], LAYERS)
    monkeypatch.setattr("hedgelens.backend.prefix_cache.MAX_BATCH_ROWS", 17)
    [split] = decode_in_order(model, [request], LAYERS)
    assert compute_min_cosine(split.activations[2], unsplit.activations[2]) > 0.9999


def test_shared_prefix_is_computed_once(model, batch_row_counts):
    requests = [Request(str(i), [*sample_token_ids(100), i, i], max_tokens=1) for i in range(20)]
    outputs = decode_in_order(model, requests, LAYERS, max_slot_count=6)
    assert sum(batch_row_counts) == 100 + 2 * 20
    assert_matches_unbatched(model, requests, outputs)


def test_greedy_rollouts_match_response_and_share_rows(model, batch_row_counts):
    [response] = decode_in_order(model, [Request("response", sample_token_ids(30), max_tokens=20)])
    batch_row_counts.clear()
    rollouts = [Request("rollout", sample_token_ids(30) + response.tokens[:8], max_tokens=12)] * 10
    assert all(
        rollout.tokens == response.tokens[8:] for rollout in decode_in_order(model, rollouts)
    )
    assert sum(batch_row_counts) == 37 + 12


def test_diverging_samples_match_unbatched(model):
    requests = [
        Request("", sample_token_ids(20), max_tokens=8, temperature=0.3, seed=i) for i in range(24)
    ]
    outputs = decode_in_order(model, requests, LAYERS, max_slot_count=9)
    assert len({output.tokens[0] for output in outputs}) < len(
        {tuple(output.tokens) for output in outputs}
    )
    assert_matches_unbatched(model, requests, outputs)


def test_sampled_rollouts_are_determined_by_seed(model):
    requests = [
        Request("", sample_token_ids(9), max_tokens=9, temperature=1.5, seed=i) for i in range(8)
    ]
    sampled_sequences = [tuple(output.tokens) for output in decode_in_order(model, requests)]
    assert len(set(sampled_sequences)) == 8
    assert [
        tuple(output.tokens) for output in decode_in_order(model, requests[::-1], max_slot_count=3)
    ] == sampled_sequences[::-1]


@pytest.mark.parametrize("temperature", [0.7, 1.5])
def test_sampled_frequencies_match_the_untruncated_softmax(model, temperature):
    prompt = sample_token_ids(6)
    forced_requests = [
        Request("", prompt, forced_tokens=[token]) for token in range(model.vocabulary_size)
    ]
    scored_outputs = decode_in_order(model, forced_requests, target_token_ids=[3, 4])
    log_probabilities = np.array([output.log_probability[0] for output in scored_outputs])
    assert np.exp(log_probabilities).sum() == pytest.approx(1, abs=1e-4)
    assert scored_outputs[0].entropy[0] == pytest.approx(
        stats.entropy(np.exp(log_probabilities)), abs=1e-3
    )
    assert scored_outputs[0].target_probability[0] == pytest.approx(
        np.exp(log_probabilities[3:5]).sum(), rel=1e-3
    )
    assert scored_outputs[0].margin[0] == pytest.approx(
        np.diff(np.sort(log_probabilities))[-1], abs=1e-3
    )

    sample_requests = [Request("", prompt, (), 1, temperature, seed) for seed in range(8000)]
    sampled_tokens = [
        token for output in decode_in_order(model, sample_requests) for token in output.tokens
    ]
    order = [
        token for token in np.argsort(log_probabilities) if not model.is_end_of_turn(int(token))
    ]
    weights = np.exp(log_probabilities[order] / temperature)
    bins = np.arange(0, len(order), 26)  # by rank, so that truncation would empty the first bin
    observed = np.add.reduceat(
        np.bincount(sampled_tokens, minlength=model.vocabulary_size)[order], bins
    )
    expected = np.add.reduceat(weights / weights.sum() * len(sampled_tokens), bins)
    assert stats.chisquare(observed, expected).pvalue > 0.001


def test_edit_affects_only_its_sequence_from_its_anchor(model):
    unedited = Request("", sample_token_ids(12), forced_tokens=sample_token_ids(6, 1))
    vector = np.ones(tiny.WIDTH, np.float32)
    edited = replace(unedited, edits=[Edit(2, 0, vector)])
    zero_edited = replace(unedited, edits=[Edit(2, 0, 0 * vector)])
    follow_up = Request("follow-up", [*unedited.prompt, *unedited.forced_tokens], forced_tokens=[7])
    [expected], [expected_follow_up] = (
        decode_in_order(model, [unedited], LAYERS),
        decode_in_order(model, [follow_up], LAYERS),
    )

    edited_output, unedited_output, zero_edited_output = decode_in_order(
        model, [edited, unedited, zero_edited], LAYERS
    )
    np.testing.assert_array_equal(unedited_output.activations[2], zero_edited_output.activations[2])
    np.testing.assert_allclose(unedited_output.activations[2], expected.activations[2], atol=1e-2)
    np.testing.assert_allclose(
        edited_output.activations[0][2], expected.activations[0][2] + 1, atol=1e-2
    )
    is_changed = np.abs(edited_output.activations[2] - expected.activations[2]).max(axis=1) > 0.02
    assert is_changed.tolist() == [False, False, True, True, True, True]
    _, follow_up_output = decode_in_order(model, [edited, follow_up], LAYERS, max_slot_count=1)
    np.testing.assert_allclose(
        follow_up_output.activations[2], expected_follow_up.activations[2], atol=1e-2
    )


def test_recurrent_model_batch_matches_unbatched(load_model, tiny_gguf_path, tmp_path):
    model = load_model(architectures.write_mamba(tmp_path / "mamba.gguf", tiny_gguf_path))
    requests = [
        Request(
            "",
            sample_token_ids(9) + sample_token_ids(i, i),
            sample_token_ids(i % 3),
            3 + 5 * i % 7,
            2.0,
            i,
        )
        for i in range(12)
    ]
    assert model.is_recurrent
    assert_matches_unbatched(
        model, requests, decode_in_order(model, requests, LAYERS, max_slot_count=4)
    )


def test_nan_error_names_prompt_and_layer(load_model, write_tiny_gguf):
    def insert_nan(weights):
        weights["model.embed_tokens"][9] = np.nan

    requests = [Request("fine", [1, 2], max_tokens=1), Request("bad", [1, 9], max_tokens=1)]
    with pytest.raises(HedgelensError, match=r"Prompt bad gave a NaN .* layer 1"):
        decode_in_order(load_model(write_tiny_gguf(edit_weights=insert_nan)), requests, [1])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"prompt": []}, "no tokens"),
        ({"prompt": [1] * 2048}, "too long"),
        ({"forced_tokens": [9999]}, "outside the vocabulary"),
        ({"max_tokens": -1}, "`max_tokens` for prompt x is -1"),
        ({"edits": [Edit(2, 0, np.zeros(tiny.WIDTH))]}, "`Edit.anchor` for prompt x is 2"),
        ({"temperature": float("nan")}, "temperature"),
        ({"edits": [Edit(0, 3, np.zeros(tiny.WIDTH))]}, "Layer 3 is out of range"),
        ({"edits": [Edit(0, 0, np.zeros(3))]}, "width 64"),
    ],
)
def test_invalid_request_is_rejected_before_decoding(model, overrides, message):
    with pytest.raises(InputError, match=message):
        decode_in_order(model, [replace(Request("x", [1], max_tokens=2), **overrides)])
