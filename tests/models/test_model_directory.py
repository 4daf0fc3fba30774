"""A model directory is read as transformers reads it, or rejected with the cause."""

import json

import gguf
import pytest
from safetensors.numpy import load_file, save_file

import hedgelens
from hedgelens.errors import InputError
from hedgelens.models.families import read_layout
from hedgelens.models.reasoning import ReasoningParser
from hedgelens.models.sources import LocalSource
from tests import tiny

A, B, NEWLINE = b"ab\n"
START_ID, END_ID = 258, 259


@pytest.fixture(autouse=True)
def isolate_user_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("HEDGELENS_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def capture_run(directory, **options):
    return hedgelens.capture(directory, ["hi"], [1], 4, **options)


def generate_token_ids(directory):
    return capture_run(directory).tokens["token"].tolist()


def shard_weights(directory, filenames):
    """Split the weights into two `filenames`, with only the output matrix in the second."""
    tensors = load_file(directory / "model.safetensors")
    weight_map = {name: filenames[1] if "lm_head" in name else filenames[0] for name in tensors}
    for file in filenames:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file}, directory / file
        )
    (directory / "model.safetensors").unlink()
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
    return directory


def test_directory_is_converted_to_q8_0_once(tmp_path):
    directory = tiny.write_tiny_model(tmp_path / "my model")
    capture_run(directory)
    capture_run(directory, temperature=1)
    [converted_path] = tmp_path.glob("home/models/*.gguf")
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(converted_path).tensors} == {
        "Q8_0",
        "F32",
    }


def test_weight_files_are_selected_as_in_transformers(tmp_path):
    expected = generate_token_ids(tiny.write_tiny_model(tmp_path / "plain"))
    other_weights = (
        tiny.write_tiny_model(tmp_path / "other", seed=1) / "model.safetensors"
    ).read_bytes()
    sharded = shard_weights(
        tiny.write_tiny_model(tmp_path / "sharded", pad_token_id=-1),
        ["a.safetensors", "b.safetensors"],
    )
    (sharded / "model.fp16.safetensors").write_bytes(other_weights)
    assert generate_token_ids(sharded) == expected
    (sharded / "b.safetensors").unlink()
    with pytest.raises(InputError, match=r"incomplete: b.safetensors"):
        capture_run(sharded)
    (sharded / "model.safetensors").write_bytes(other_weights)
    assert generate_token_ids(sharded) == generate_token_ids(tmp_path / "other") != expected


@pytest.mark.parametrize("omitted_name", ["lm_head", "model.embed_tokens"])
def test_tied_matrix_is_read_under_either_name(tmp_path, omitted_name):
    def tie_embeddings(weights):
        weights["lm_head"] = weights["model.embed_tokens"]

    def store_once(weights):
        tie_embeddings(weights)
        del weights[omitted_name]

    expected = generate_token_ids(
        tiny.write_tiny_model(tmp_path / "both", edit_weights=tie_embeddings)
    )
    assert (
        generate_token_ids(
            tiny.write_tiny_model(tmp_path / "a", edit_weights=store_once, tie_word_embeddings=True)
        )
        == expected
    )
    with pytest.raises(InputError, match=f"no tensor {omitted_name.removeprefix('model.')}"):
        capture_run(tiny.write_tiny_model(tmp_path / "untied", edit_weights=store_once))


@pytest.mark.parametrize(
    ("generation_config", "expected_response"),
    [
        (None, "a<|im_start|>b"),
        ({"eos_token_id": [END_ID, START_ID]}, "a"),
        ({"eos_token_id": A}, ""),
        ({"eos_token_id": 5}, "a<|im_start|>b<|im_end|>"),
    ],
)
def test_generation_config_sets_end_tokens(tmp_path, generation_config, expected_response):
    directory = tiny.write_tiny_model(
        tmp_path / "m",
        edit_weights=tiny.build_successor_edit({NEWLINE: A, A: START_ID, START_ID: B, B: END_ID}),
    )
    capture_run(directory)
    if generation_config:
        (directory / "generation_config.json").write_text(json.dumps(generation_config))
    assert capture_run(directory).prompts["response"][0] == expected_response


def test_smollm3_config_has_defaults_of_transformers(tmp_path):
    config = {"model_type": "smollm3", "hidden_size": 64, "intermediate_size": 96, "vocab_size": 9}
    config |= {"num_hidden_layers": 5, "num_attention_heads": 8, "no_rope_layers": [1, 1, 1, 0, 1]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    layout = read_layout(tmp_path)
    assert (layout.architecture, layout.has_tied_embeddings) == ("smollm3", True)
    keys = "attention.head_count_kv", "rope.freq_base", "context_length"
    assert [layout.metadata[key] for key in keys] == [4, 2e6, 32_768]


def test_redundant_generation_config_keeps_identity(tmp_path):
    source = LocalSource(tiny.write_tiny_model(tmp_path / "m"), "q8_0")
    (source.path / "generation_config.json").write_text(f'{{"eos_token_id": {END_ID}, "top_k": 5}}')
    assert source.resolve_identity().keys() == {"sha256", "weights"}


@pytest.mark.parametrize(
    ("config", "files", "message"),
    [
        ({"model_type": "phi3"}, {}, "architecture phi3"),
        ({"rope_scaling": {"type": "yarn"}}, {}, "rope_type = yarn"),
        ({"model_type": "smollm3", "no_rope_layers": [1, 0, 1]}, {}, "no_rope_layers"),
        ({"model_type": "smollm3", "no_rope_layer_interval": 2}, {}, "no_rope_layer_interval"),
        ({"model_type": "smollm3", "mlp_bias": True}, {}, "mlp_bias"),
        ({"partial_rotary_factor": 0.5}, {}, "partial_rotary_factor"),
        ({"quantization_config": {"bits": 4}}, {}, "quantization_config"),
        ({"intermediate_size": 32}, {}, "has shape .* expected"),
        ({"num_hidden_layers": 4}, {}, "no tensor layers.3"),
        ({"hidden_size": None}, {}, "missing or invalid setting"),
        ({}, {"model.safetensors": "cut"}, "truncated or incomplete"),
        ({}, {"model.safetensors": None}, "no model.safetensors.*GGUF"),
        ({}, {"tokenizer.json": None}, "no tokenizer.json.*GGUF"),
        ({}, {"tokenizer.json": '{"model": {"type": "WordPiece"}}'}, "WordPiece tokenizer"),
        ({}, {"adapter_config.json": "{}"}, "an adapter"),
        ({}, {"generation_config.json": '{"stop_strings": ["x"]}'}, "stop_strings"),
        ({}, {"tokenizer_config.json": '{"add_eos_token": true}'}, "ends each text"),
    ],
)
def test_unsupported_directory_error_names_cause(tmp_path, config, files, message):
    directory = tiny.write_tiny_model(tmp_path / "model")
    model_config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(model_config | config))
    for name, text in files.items():
        if text:
            (directory / name).write_text(text)
        else:
            (directory / name).unlink()
    with pytest.raises(InputError, match=message):
        capture_run(directory)
    assert not list(tmp_path.glob("home/models/*.gguf"))


CHANNEL_TOKENS = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>"]
ANALYSIS_MESSAGE = "<|channel|> analysis <|message|> hm <|end|> <|start|> assistant "


@pytest.mark.parametrize(
    ("control_tokens", "turn_header", "output", "expected"),
    [
        ([], "<think>\n", "hm </ think > Yes", "Yes"),
        ([], "", "\n < think > hm </think> Yes", "Yes"),
        ([], "", "Write <think> first", "Write<think>first"),
        ([], "", "<reasoning> is a tag", "<reasoning>isatag"),
        ([], "<think>", "hm", None),
        (["<think>", "</think>"], "", "hm </think> Yes", "Yes"),
        (["<x:think>", "</x:think>"], "", "<x:think> hm </x:think> Yes", "Yes"),
        (
            ["<|START_THINKING|>", "<|END_THINKING|>"],
            "<|START_THINKING|>",
            "hm <|END_THINKING|> Yes",
            "Yes",
        ),
        (
            CHANNEL_TOKENS,
            "<|end|><|start|>assistant",
            ANALYSIS_MESSAGE + "<|channel|> final <|message|> Yes",
            "Yes",
        ),
        (CHANNEL_TOKENS, "<|end|><|start|>assistant", ANALYSIS_MESSAGE + "<|channel|> final", None),
    ],
)
def test_response_starts_after_reasoning_markers(control_tokens, turn_header, output, expected):
    pieces = output.encode().split(b" ")
    start = ReasoningParser(control_tokens, turn_header, False).find_response_start(
        turn_header.encode(), pieces
    )
    response = None if start is None else b"".join(pieces[start:]).decode()
    assert response == expected


def test_reasoning_marker_without_known_closer_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(tiny, "REASONING_TOKENS", ["<|ponder_thought|>"])
    directory = tiny.write_tiny_model(
        tmp_path / "m",
        has_reasoning_tokens=True,
        edit_weights=tiny.build_successor_edit({NEWLINE: 260, 260: A}),
    )
    with pytest.raises(InputError, match=r"opens with <\|ponder_thought\|>"):
        capture_run(directory)
