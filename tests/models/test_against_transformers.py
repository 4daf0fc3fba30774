import numpy as np
import pytest

from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.requests import Edit, Request
from hedgelens.models.convert import convert_to_gguf
from tests import hub, tiny
from tests.backend.helpers import compute_min_cosine, decode_in_order
from tests.models import tokenizer_directories
from tests.models.make_reference import EDIT, FAMILY_CONFIGS, LAYERS, PROMPTS, REFERENCE_PATH

REFERENCE = np.load(REFERENCE_PATH)


def build_replay_request(case, **options):
    prompt, tokens = (REFERENCE[f"{case}-{key}"].tolist() for key in ("prompt", "tokens"))
    return Request(case, prompt, forced_tokens=tokens, **options)


def stack_activations(output):
    return np.stack(list(output.activations.values()))


@pytest.mark.parametrize(
    ("name", "repo", "weights", "min_cosine"),
    [
        ("small", hub.SMOLLM2_135M, "q8_0", 0.995),
        ("small", hub.SMOLLM2_135M, "bf16", 0.999),
        ("gpt2", hub.GPT2, "q8_0", 0.995),
    ],
)
def test_real_model_matches_unbatched_and_batched(load_model, name, repo, weights, min_cosine):
    model = load_model(repo, weights)
    assert LAYERS[name][-1] == model.layer_count - 1
    requests = [build_replay_request(f"{name}-{index}") for index in range(len(PROMPTS))]
    chat = ChatTokenizer(model)
    for request, text in zip(requests, PROMPTS, strict=True):
        assert chat.get_prompt_ids([{"role": "user", "content": text}]) == request.prompt

    unbatched = [decode_in_order(model, [request], LAYERS[name])[0] for request in requests]
    batched = decode_in_order(model, requests, LAYERS[name])
    for request, output in zip(requests * 2, unbatched + batched, strict=True):
        expected = REFERENCE[f"{request.name}-states"]
        assert compute_min_cosine(stack_activations(output), expected) >= min_cosine
        shifted_by_one = stack_activations(output)[:, 1:]
        assert compute_min_cosine(shifted_by_one, expected[:, :-1]) < 0.9

    greedy_requests = [
        Request(request.name, request.prompt, max_tokens=12) for request in requests
    ] * 4
    for request, output in zip(
        requests * 4, decode_in_order(model, greedy_requests, LAYERS[name]), strict=True
    ):
        match_count = np.logical_and.accumulate(
            np.equal(output.tokens, request.forced_tokens)
        ).sum()
        rows = slice(match_count + 1)  # the texts may diverge after a near-tie
        expected = REFERENCE[f"{request.name}-states"]
        assert (
            compute_min_cosine(stack_activations(output)[:, rows], expected[:, rows]) >= min_cosine
        )
        assert match_count == 12 or output.margin[match_count] < 1  # Q8_0 flips GPT-2 at 0.6


@pytest.mark.parametrize(("case", "edits"), [("tiny-0", []), ("tiny-edited", [Edit(**EDIT)])])
def test_scaled_rope_and_edits_match(load_model, write_tiny_gguf, case, edits):
    model = load_model(write_tiny_gguf(rope_scaling=tiny.LLAMA3_ROPE))
    [output] = decode_in_order(
        model, [build_replay_request(case, edits=edits)], LAYERS["tiny"], target_token_ids=[]
    )
    np.testing.assert_allclose(stack_activations(output), REFERENCE[f"{case}-states"], atol=0.03)
    expected = REFERENCE[f"{case}-log_probability"]
    np.testing.assert_allclose(output.log_probability, expected, atol=0.01)


@pytest.mark.parametrize("family", FAMILY_CONFIGS)
def test_converted_family_matches(load_model, write_tiny_gguf, family):
    model = load_model(write_tiny_gguf(**FAMILY_CONFIGS[family]))
    [output] = decode_in_order(
        model, [build_replay_request(family)], range(model.layer_count), target_token_ids=[]
    )
    np.testing.assert_allclose(stack_activations(output), REFERENCE[f"{family}-states"], atol=0.03)
    expected = REFERENCE[f"{family}-log_probability"]
    np.testing.assert_allclose(output.log_probability, expected, atol=0.02)
    assert model.context_length == FAMILY_CONFIGS[family].get("sliding_window", 2048)


@pytest.mark.parametrize("name", tokenizer_directories.DIRECTORY_WRITERS)
def test_converted_tokenizer_matches(load_model, tmp_path, name):
    convert_to_gguf(
        tokenizer_directories.DIRECTORY_WRITERS[name](tmp_path / "model"),
        tmp_path / "m.gguf",
        "f32",
    )
    chat = ChatTokenizer(load_model(tmp_path / "m.gguf"))
    tokens = chat.get_prompt_ids(tokenizer_directories.MESSAGES)
    assert tokens == REFERENCE[f"{name}-prompt"].tolist()
    assert "rain, or" in b"".join(map(chat.vocabulary.get_piece, tokens)).decode()
