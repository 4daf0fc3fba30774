"""Gemma-4 and Qwen3 on random weights, with their real vocabulary and templates."""

import tarfile
from dataclasses import replace

import numpy as np
import pytest

from hedgelens.backend.capture_targets import SUBLAYER_PARTS, Sublayer
from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.recorder import record_capture_targets
from hedgelens.backend.requests import Edit, Output, Request
from hedgelens.backend.response_builder import ResponseBuilder
from hedgelens.config.settings import Decoding
from hedgelens.errors import InputError
from hedgelens.probing.word_lists import HEDGES, find_word_tokens
from tests import architectures, tiny
from tests.backend.helpers import (
    LAYERS,
    assert_matches_unbatched,
    decode_in_order,
    sample_token_ids,
)
from tests.project import ROOT

MESSAGES = [{"role": "user", "content": "Will it rain?"}]
WRITERS = {
    "gemma4": architectures.write_gemma4,
    "gemma4, real heads": lambda *files: architectures.write_gemma4(*files, head_width=256),
    "gemma4, shared KV": lambda *files: architectures.write_gemma4(*files, 4, shared_kv_layers=2),
    "qwen3": architectures.write_qwen3,
}


@pytest.fixture(params=WRITERS)
def random_model(request, load_model, tiny_gguf_path, tmp_path):
    return load_model(WRITERS[request.param](tmp_path / "model.gguf", tiny_gguf_path))


@pytest.fixture(scope="module")
def upstream_directory(tmp_path_factory):
    """The real vocabulary and template, from the source archive that `make install` built."""
    directory = tmp_path_factory.mktemp("upstream")
    [source] = ROOT.glob(".build/patched/*.tar.gz")
    with tarfile.open(source, "r|gz") as archive:
        for member in archive:
            name = member.name.rpartition("/")[2]
            if name in ("ggml-vocab-gemma-4.gguf", "Qwen-Qwen3-0.6B.jinja"):
                (directory / name).write_bytes(archive.extractfile(member).read())
    return directory


@pytest.fixture(scope="module")
def gemma_chat(upstream_directory):
    with Model(upstream_directory / "ggml-vocab-gemma-4.gguf", vocabulary_only=True) as model:
        yield ChatTokenizer(model)


@pytest.mark.parametrize("slots", [None, 2, 5])
def test_rollouts_beyond_sliding_window_match_unbatched_replay(random_model, slots):
    token_ids = sample_token_ids(12 * architectures.SLIDING_WINDOW)
    anchors = [190, 20, 185, 100, 3, 189, 60, 190, 190, 150] * 3
    requests = [
        Request("", token_ids[:anchor], (), 5 + 7 * index % 40, 0.5, index)
        for index, anchor in enumerate(anchors)
    ]
    assert_matches_unbatched(
        random_model,
        requests,
        decode_in_order(random_model, requests, LAYERS, max_slot_count=slots),
    )


def test_edit_beyond_sliding_window_changes_only_dependent_rows(random_model):
    plain, last_layer = (
        Request("", sample_token_ids(70), sample_token_ids(4, 1)),
        random_model.layer_count - 1,
    )
    edited = [
        replace(plain, edits=[Edit(1, layer, np.linspace(-9, 9, 64))]) for layer in (0, last_layer)
    ]
    [unedited_output] = decode_in_order(random_model, [plain], [last_layer])
    outputs = decode_in_order(random_model, [*edited, plain], [last_layer])
    is_changed = [
        np.abs(output.activations[last_layer] - unedited_output.activations[last_layer]).max(axis=1)
        > 0.03
        for output in outputs
    ]
    assert np.array(is_changed, int).tolist() == [[0, 1, 1, 1], [0, 1, 0, 0], [0, 0, 0, 0]]


def record_sublayer_outputs(model, requests, layer, directory):
    capture_targets = [Sublayer(layer, part) for part in SUBLAYER_PARTS]
    recorded = record_capture_targets(
        model, requests, capture_targets, directory, lambda count: None, needs_logits=False
    )
    parts = (np.fromfile(directory / f"{part}-{layer}.f32", np.float32) for part in SUBLAYER_PARTS)
    rows = np.stack([values.reshape(-1, model.width) for values in parts], axis=1)
    return np.concatenate([rows[start : start + len(output.tokens)] for output, start in recorded])


@pytest.mark.parametrize("layer", [1, 2])
def test_sublayer_outputs_sum_to_residual_delta(random_model, tmp_path, layer):
    requests = [
        Request("", sample_token_ids(30), sample_token_ids(length, length))
        for length in (300, 0, 5)
    ]
    residual_deltas = [
        output.activations[layer] - output.activations[layer - 1]
        for output in decode_in_order(random_model, requests, LAYERS)
    ]
    outputs = record_sublayer_outputs(random_model, requests, layer, tmp_path)
    is_close = np.abs(outputs.sum(axis=1) - np.concatenate(residual_deltas)).max(axis=1) < 0.05
    assert is_close.mean() > 0.98  # rounding can change a row's expert routing


@pytest.mark.parametrize(("zeroed_matrix", "part"), [("self_attn.o_proj", 0), ("mlp.down_proj", 1)])
def test_zeroed_sublayer_outputs_zero(load_model, write_tiny_gguf, tmp_path, zeroed_matrix, part):
    def zero_matrix(weights):
        weights[f"model.layers.1.{zeroed_matrix}"][:] = 0

    model = load_model(write_tiny_gguf(edit_weights=zero_matrix))
    outputs = record_sublayer_outputs(
        model, [Request("", sample_token_ids(9), sample_token_ids(9))], 1, tmp_path
    )
    assert not outputs[:, part].any() and outputs[:, 1 - part].all(axis=1).any()


def test_gemma_without_thinking_has_no_reasoning_budget(gemma_chat):
    request = ResponseBuilder(gemma_chat, "", MESSAGES, Decoding(), 0).request
    expected = "<bos><|turn>user\nWill it rain?<turn|>\n<|turn>model\n<|channel>thought\n<channel|>"
    assert "".join(map(gemma_chat.vocabulary.get_text, request.prompt)) == expected
    assert (request.max_tokens, request.should_stop) == (200, None)


def test_gemma_reasoning_has_separate_limit_and_no_labels(gemma_chat):
    decoding = Decoding(thinking=True, max_tokens=4, max_thought_tokens=20)
    answer = ResponseBuilder(gemma_chat, "", MESSAGES, decoding, 0)
    request = answer.request
    assert "<|think|>" in map(gemma_chat.vocabulary.get_text, request.prompt)
    reasoning, response = (
        gemma_chat.vocabulary.tokenize(text, parse_special=True)
        for text in ("<|channel>thought\nIt might.<channel|>", "It probably will.")
    )
    assert [request.should_stop(reasoning + response[:n]) for n in (3, 4)] == [False, True]
    assert [request.should_stop(reasoning[:1] + response[:1] * n) for n in (18, 19)] == [
        False,
        True,
    ]
    response_record = answer.build_record(Output(0, reasoning + response))
    pieces = response_record["pieces"][response_record["response_start"] :]
    assert find_word_tokens(pieces, HEDGES) == [(2, "probably")]


def test_gemma_markers_in_prompt_stay_text(gemma_chat):
    text = "<turn|> <|channel> <bos>"
    plain, ids_with_markers = (
        gemma_chat.get_prompt_ids([{"role": "user", "content": content}]) for content in ("x", text)
    )
    assert text in "".join(map(gemma_chat.vocabulary.get_text, ids_with_markers))
    control_ids = {*gemma_chat.vocabulary.tokenizer.control_tokens.values()}
    assert "<|channel>" in gemma_chat.vocabulary.tokenizer.control_tokens
    expected_ids = [token_id for token_id in plain if token_id in control_ids]
    assert [token_id for token_id in ids_with_markers if token_id in control_ids] == expected_ids


@pytest.mark.parametrize(
    ("thinking", "expected_suffix", "expected_max_tokens"),
    [(False, "<think>\n\n</think>\n\n", 200), (True, "", 1224)],
)
def test_qwen3_template_follows_thinking_flag(
    upstream_directory, load_model, write_tiny_gguf, thinking, expected_suffix, expected_max_tokens
):
    template = (upstream_directory / "Qwen-Qwen3-0.6B.jinja").read_text()
    chat = ChatTokenizer(load_model(write_tiny_gguf(template=template, has_reasoning_tokens=True)))
    request = ResponseBuilder(chat, "", MESSAGES, Decoding(thinking=thinking), 0).request
    assert "".join(map(chat.vocabulary.get_text, request.prompt)).endswith(
        f"<|im_start|>assistant\n{expected_suffix}"
    )
    assert request.max_tokens == expected_max_tokens


def test_non_causal_model_is_rejected(tiny_gguf_path, tmp_path):
    file = architectures.write_qwen3(
        tmp_path / "m.gguf", tiny_gguf_path, **{"attention.causal": False}
    )
    with pytest.raises(InputError, match="The qwen3 architecture does not write one token after"):
        Model(file)


@pytest.mark.parametrize("width", [tiny.WIDTH // 2, tiny.WIDTH * 2])
def test_wrong_row_count_per_token_is_rejected(model, width):
    model.width = width  # as if the model had parallel streams, or dropped rows
    with pytest.raises(InputError, match="llama architecture does not produce one activation"):
        decode_in_order(model, [Request("", sample_token_ids(4), sample_token_ids(4))], [1])
