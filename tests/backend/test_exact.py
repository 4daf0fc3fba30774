"""A token's activations and scores depend only on the model and the preceding tokens.

The committed digests must match on every build and machine. After a deliberate change to
the arithmetic, `make digests` rewrites them.
"""

import hashlib
import json
import os
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import hedgelens
from hedgelens.backend.context import Context
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Edit, Request
from hedgelens.models.convert import convert_to_gguf
from tests import architectures, hub, tiny
from tests.backend.helpers import decode_in_order, requires_exact_kernels, sample_token_ids

pytestmark = requires_exact_kernels
DIGESTS_PATH = Path(__file__).with_name("digests.json")
SCORE_FIELDS = "log_probability", "entropy", "target_probability", "margin"


def write_converted_model(path, _, **options):
    convert_to_gguf(tiny.write_tiny_model(path.with_suffix(""), **options), path, "q8_0")
    return path


def create_q8_writer(write, **options):
    return lambda *files: architectures.quantize_to_q8_0(write(*files, **options))


RANDOM_MODEL_WRITERS = {
    "llama": lambda *files: write_converted_model(*files, rope_scaling=tiny.LLAMA3_ROPE),
    "qwen2": lambda *files: write_converted_model(*files, model_type="qwen2"),
    "qwen3": create_q8_writer(architectures.write_qwen3),
    "gemma4": create_q8_writer(architectures.write_gemma4),
    "gemma4, real heads": create_q8_writer(architectures.write_gemma4, head_width=256),
    "gemma4, as E2B": create_q8_writer(
        architectures.write_gemma4, layer_count=4, shared_kv_layers=2, per_layer_input_width=32
    ),
}


@pytest.fixture(params=[*RANDOM_MODEL_WRITERS, hub.GPT2, hub.SMOLLM2_135M])
def named_model(request, load_model, tiny_gguf_path, tmp_path):
    name = request.param
    if name in RANDOM_MODEL_WRITERS:
        return name, load_model(RANDOM_MODEL_WRITERS[name](tmp_path / "m.gguf", tiny_gguf_path))
    return name, load_model(name)


def build_requests(model, count=12):
    """Return greedy, sampled and edited requests that share prefixes and exceed the window."""
    edit_vector = np.arange(model.width, dtype=np.float32) / 64
    return [
        Request(
            str(i),
            sample_token_ids(5 * i % 37) + sample_token_ids(1 + 11 * i % 40, i),
            sample_token_ids(i % 3, i),
            6 + 7 * i % 20,
            [0, 0.7, 1.5][i % 3],
            seed=i,
            edits=[Edit(1, 0, edit_vector)] if i % 5 == 4 else [],
        )
        for i in range(count)
    ]


def serialise_output(output):
    arrays = [output.tokens, *(getattr(output, name) for name in SCORE_FIELDS)]
    return b"".join(
        np.asarray(array).tobytes() for array in (*arrays, *output.activations.values())
    )


def test_any_batch_order_and_thread_count_gives_the_committed_bytes(named_model, monkeypatch):
    name, model = named_model
    requests, layers = build_requests(model), [0, model.layer_count // 2, model.layer_count - 1]
    expected_outputs = decode_in_order(model, requests, layers, target_token_ids=[3, 97])
    digest = hashlib.sha256(b"".join(map(serialise_output, expected_outputs))).hexdigest()
    if os.environ.get("REWRITE_DIGESTS"):
        DIGESTS_PATH.write_text(
            json.dumps(json.loads(DIGESTS_PATH.read_text()) | {name: digest}, indent=1) + "\n"
        )
    assert digest == json.loads(DIGESTS_PATH.read_text())[name]
    assert all(output.is_exact for output in expected_outputs)

    rng = np.random.default_rng(0)
    for _ in range(6 if name in RANDOM_MODEL_WRITERS else 1):
        request_indices = rng.choice(len(requests), rng.integers(5, 20))
        thread_count, row_count = rng.integers(1, 3), rng.choice([7, 64, 256])
        monkeypatch.setenv("HEDGELENS_THREADS", str(thread_count))
        monkeypatch.setattr("hedgelens.backend.prefix_cache.MAX_BATCH_ROWS", int(row_count))
        slot_count = int(rng.integers(2, 9))
        outputs = decode_in_order(
            model,
            [requests[i] for i in request_indices],
            layers,
            target_token_ids=[3, 97],
            max_slot_count=slot_count,
        )
        assert [*map(serialise_output, outputs)] == [
            serialise_output(expected_outputs[i]) for i in request_indices
        ]


def test_generation_replay_and_rollouts_are_bit_identical(named_model):
    _, model = named_model
    requests, layers = build_requests(model, 6), [0, 1, model.layer_count - 1]
    generated = decode_in_order(model, requests, layers, target_token_ids=[3])
    replays = [
        replace(request, forced_tokens=output.tokens, max_tokens=0)
        for request, output in zip(requests, generated, strict=True)
    ]
    replayed = decode_in_order(model, replays, layers, target_token_ids=[3])
    assert [*map(serialise_output, replayed)] == [*map(serialise_output, generated)]
    for layer in layers:
        for full_output, stopped_output in zip(
            generated, decode_in_order(model, replays, [layer], stop_layer=layer), strict=True
        ):
            assert (
                stopped_output.activations[layer].tobytes()
                == full_output.activations[layer].tobytes()
                and stopped_output.is_exact
            )

    response, last_layer = generated[3], layers[-1]
    anchors = range(1, len(response.tokens), 2)
    rollouts = [
        Request(
            "", requests[3].prompt + response.tokens[:anchor], (), len(response.tokens) - anchor
        )
        for anchor in anchors
    ]
    for anchor, rollout in zip(
        anchors, decode_in_order(model, rollouts, [last_layer]), strict=True
    ):
        assert rollout.tokens == response.tokens[anchor:]
        assert (
            rollout.activations[last_layer].tobytes()
            == response.activations[last_layer][anchor:].tobytes()
        )

    edit = Edit(0, last_layer, np.arange(model.width, dtype=np.float32))
    [edited] = decode_in_order(model, [replace(replays[3], edits=[edit])], target_token_ids=[3])
    assert edited.entropy[0] != response.entropy[0] and edited.entropy[1:] == response.entropy[1:]


def test_single_nan_propagates_to_logits(load_model, tmp_path):
    def insert_nan(weights):
        weights["model.layers.1.post_attention_layernorm"][5] = np.nan

    with pytest.raises(hedgelens.HedgelensError, match="NaN or an infinity in the logits"):
        decode_in_order(
            load_model(write_converted_model(tmp_path / "m.gguf", None, edit_weights=insert_nan)),
            [Request("", [1], (), 1)],
        )


@pytest.mark.parametrize(("weights", "exact"), [("q8_0", True), ("f16", False), ("f32", False)])
def test_manifests_record_exactness(tmp_path, weights, exact):
    model_directory = tiny.write_tiny_model(tmp_path / "model")
    hedgelens.capture(model_directory, ["Why?"], [1], 5, weights=weights, cache=tmp_path).fork(
        "1", 2, 2
    )
    manifests = [json.loads(path.read_text()) for path in tmp_path.rglob("manifest.json")]
    assert [manifest["exact"] for manifest in manifests] == [exact] * 4


def test_replay_is_audited_by_hash_without_logits(tmp_path, monkeypatch, capsys):
    model_path = write_converted_model(tmp_path / "m.gguf", None)

    def capture_activations():
        shutil.rmtree(tmp_path / "arrays", ignore_errors=True)
        return hedgelens.capture(model_path, ["Why?", "How?"], [1], 30, cache=tmp_path).activations(
            1
        )

    expected = capture_activations()
    decode_batch = Context._decode_batch
    output_flags = set()

    def record_output_flag(self, rows, output):
        output_flags.add(output)
        decode_batch(self, rows, output)

    monkeypatch.setattr(Context, "_decode_batch", record_output_flag)
    assert capture_activations().tobytes() == expected.tobytes()
    assert output_flags == {False}
    other_path = write_converted_model(tmp_path / "other.gguf", None, seed=1)
    monkeypatch.setattr("hedgelens.inference.model_handle.fetch_gguf_file", lambda *_: other_path)
    with pytest.raises(hedgelens.HedgelensError, match="did not generate them"):
        capture_activations()
    assert "differ from those of the exact run" in capsys.readouterr().err


def test_verify_sample_detects_any_changed_bit(run_command, monkeypatch):
    result = run_command("verify", "tiny", "--recompute", "sample")
    assert (
        not result.error
        and "corpus: 16 of 16" in result.out
        and "truth-forks: 4 of 4" in result.out
    )
    forward = Context.forward

    def perturb_activations(self, *arguments):
        logits, activations = forward(self, *arguments)
        return logits, {point: np.nextafter(rows, 1) for point, rows in activations.items()}

    monkeypatch.setattr(Context, "forward", perturb_activations)
    result = run_command("verify", "tiny", "--recompute", "sample")
    assert "corpus: 0 of 16" in result.out and "came out differently" in result.error
    monkeypatch.setattr("hedgelens.backend.context.may_be_exact", lambda model: False)
    assert "`hedgelens build`" in run_command("verify", "tiny", "--recompute", "sample").error


def test_untested_architecture_is_not_exact(tmp_path, tiny_gguf_path):
    with Model(architectures.write_mamba(tmp_path / "m.gguf", tiny_gguf_path)) as model:
        assert not decode_in_order(model, [Request("", [1], (), 2)])[0].is_exact
