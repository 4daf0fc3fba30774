import contextlib
import itertools
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hedgelens
from hedgelens import HedgelensError
from hedgelens.inference import corpus
from hedgelens.inference.generation_records import GenerationRecord
from tests import tiny
from tests.backend.helpers import compute_min_cosine

PROMPTS = ["Will it rain?", "Why?", "Say something about tomorrow."]
END, THINK, END_THINK = 259, 260, 261
A, B, NEWLINE = b"ab\n"


@pytest.fixture
def capture(tiny_gguf_path, tmp_path):
    def capture_with_defaults(
        model=tiny_gguf_path, prompts=PROMPTS, layers=(0, 2), max_tokens=9, **options
    ):
        options.setdefault("cache", tmp_path / "cache")
        return hedgelens.capture(model, prompts, layers, max_tokens, **options)

    return capture_with_defaults


def test_activations_tokens_and_text_are_aligned(capture, model):
    from hedgelens.backend.decoder import decode_requests
    from hedgelens.backend.requests import Request

    run = capture()
    assert run.activations(2).dtype == np.float32
    for prompt in run.prompts.itertuples():
        rows = run.tokens["id"] == prompt.id
        [reference] = decode_requests(model, [Request("", prompt.prompt_tokens, max_tokens=9)], [2])
        assert run.tokens["token"][rows].tolist() == reference.tokens
        assert run.tokens["position"][rows].tolist() == list(range(1, len(reference.tokens) + 1))
        assert b"".join(run.tokens["piece"][rows]).decode(errors="replace") == prompt.response
        assert compute_min_cosine(run.activations(2)[rows], reference.activations[2]) > 0.9999
    with pytest.raises(ValueError, match="Layer 1 was not captured"):
        run.activations(1)


def test_system_prompt_precedes_conversation(capture):
    turns = ("system", "B"), ("user", "C"), ("assistant", "D"), ("user", "E")
    run = capture(prompts=[[{"role": role, "content": text} for role, text in turns]], system="A")
    text = bytes(token for token in run.prompts["prompt_tokens"][0] if token < 256)
    assert text == b"system\nA\n\nB\nuser\nC\nassistant\nD\nuser\nE\nassistant\n"


def test_only_missing_responses_and_layers_are_computed(capture, decode_counts):
    first = capture()
    second = capture(prompts=["New", *PROMPTS[::-1], PROMPTS[0]], seed=5)
    assert decode_counts == {"generated": 4, "replayed": 0}
    assert second.prompts["response"].tolist()[1:4] == first.prompts["response"].tolist()[::-1]
    capture(layers=[1])
    assert decode_counts == {"generated": 4, "replayed": 3}


def test_sample_depends_only_on_seed_and_id(capture, tmp_path):
    def sample(prompts, seed, cache):
        run = capture(prompts=prompts, temperature=1, seed=seed, cache=tmp_path / cache)
        return run.prompts["response"]

    duplicates = sample(["Same", "Same"], 0, "a")
    assert duplicates[0] != duplicates[1]
    assert sample(["Same"], 0, "b")[0] == duplicates[0] != sample(["Same"], 1, "b")[0]


def test_response_key_is_stable(tmp_path):
    from hedgelens.cache.entries import Cache
    from hedgelens.config.settings import Decoding, ModelSettings
    from hedgelens.datasets.prompts import convert_prompts
    from hedgelens.inference.model_handle import ModelHandle

    cache = Cache(tmp_path)
    model_handle = ModelHandle(ModelSettings(name="a/b", revision="0" * 40), tmp_path, cache)
    single_prompt_corpus = corpus.Corpus(
        "", model_handle, cache, convert_prompts(["x"]), Decoding(temperature=1), 0
    )
    assert single_prompt_corpus.keys == ["e316bdd1b0fd1c59062e"]


def test_corrupt_activations_are_replayed_and_manifests_hold_no_path(
    capture, tmp_path, tiny_gguf_path, decode_counts
):
    before = capture().activations(2)
    [path] = tmp_path.glob("cache/arrays/activations/*/layer-2.f32")
    path.write_bytes(bytes(path.stat().st_size))
    assert compute_min_cosine(capture().activations(2), before) > 0.9999
    assert decode_counts == {"generated": 3, "replayed": 3}
    manifests = "".join(path.read_text() for path in tmp_path.rglob("manifest.json"))
    assert "llama_cpp" in manifests and str(tiny_gguf_path.parent) not in manifests


def test_replaced_model_file_has_new_identity(capture, write_tiny_gguf, tiny_gguf_path, tmp_path):
    path = shutil.copy(tiny_gguf_path, tmp_path / "model.gguf")
    first = capture(path)
    shutil.copy(write_tiny_gguf(seed=1), path)
    assert not capture(path).prompts["response"].equals(first.prompts["response"])


def test_interrupted_run_loses_one_shard_and_resumes_bit_exactly(
    capture, tmp_path, monkeypatch, decode_counts
):
    monkeypatch.setattr(corpus.Corpus, "shard_size", 3)
    prompts = [f"Question {number}" for number in range(8)]
    publish = GenerationRecord._publish_shard

    def interrupt_second_shard(self, *arguments):
        if self.cache.list_entries(self.namespace):
            raise KeyboardInterrupt
        publish(self, *arguments)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(GenerationRecord, "_publish_shard", interrupt_second_shard)
        capture(prompts=prompts)
    resumed = capture(prompts=prompts)
    assert decode_counts["generated"] == 8 + 3
    uninterrupted = capture(prompts=prompts, cache=tmp_path / "other")
    assert resumed.activations(2).tobytes() == uninterrupted.activations(2).tobytes()


def test_concurrent_runs_generate_once(capture, decode_counts):
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(lambda _: capture(), range(2))
    assert first.tokens.equals(second.tokens) and decode_counts["generated"] == 3


def replay_with_model(model_path, capture, tmp_path, monkeypatch):
    """Replay a run with `model_path` under the first model's identity, as on another machine."""
    first = capture(max_tokens=60)
    shutil.rmtree(tmp_path / "cache/arrays")
    monkeypatch.setattr("hedgelens.inference.model_handle.fetch_gguf_file", lambda *_: model_path)
    return first, capture(max_tokens=60)


def test_replay_keeps_stored_tokens_and_reports_near_ties(
    capture, write_tiny_gguf, tmp_path, monkeypatch, capsys
):
    def perturb_weights(weights):
        weights["lm_head"] += np.random.default_rng(0).normal(0, 0.01, weights["lm_head"].shape)

    first, second = replay_with_model(
        write_tiny_gguf(edit_weights=perturb_weights), capture, tmp_path, monkeypatch
    )
    assert first.tokens.equals(second.tokens)
    assert "stored tokens are not the top choice" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model_options", "message"),
    [
        ({"seed": 1}, "logits below the top"),
        ({"template": "{{ messages[0].content }}"}, "other tokens"),
    ],
)
def test_replay_rejects_response_of_another_model(
    capture, write_tiny_gguf, tmp_path, monkeypatch, model_options, message
):
    with pytest.raises(HedgelensError, match=message):
        replay_with_model(write_tiny_gguf(**model_options), capture, tmp_path, monkeypatch)
    assert not list(tmp_path.glob("cache/arrays/activations/*"))


@pytest.mark.parametrize(("outlier_interval", "passes"), [(100, True), (20, False)])
def test_replay_audit_limits_fraction_of_outlier_tokens(
    capture, tmp_path, monkeypatch, outlier_interval, passes
):
    first, calls = capture(max_tokens=60), itertools.count(1)
    shutil.rmtree(tmp_path / "cache/arrays")

    def get_logit_gap(*_):
        return 9.0 if next(calls) % outlier_interval == 0 else 0.0

    monkeypatch.setattr("hedgelens.backend.sampling.Distribution.compute_logit_gap", get_logit_gap)
    with (
        contextlib.nullcontext() if passes else pytest.raises(HedgelensError, match="below the top")
    ):
        assert capture(max_tokens=60).tokens.equals(first.tokens)


def test_activation_beyond_float16_range_is_preserved(capture, write_tiny_gguf):
    def set_large_embedding(weights):
        tiny.build_successor_edit({NEWLINE: A, A: END})(weights)
        weights["model.embed_tokens"][NEWLINE, 0] = 70_000

    assert (
        capture(write_tiny_gguf(edit_weights=set_large_embedding)).activations(2)[:, 0].tolist()
        == [70_000] * 3
    )


def test_empty_response_has_no_rows(capture, write_tiny_gguf):
    run = capture(write_tiny_gguf(edit_weights=tiny.build_successor_edit({NEWLINE: END})))
    assert run.activations(0).shape == (0, tiny.WIDTH)
    assert run.prompts["response"].tolist() == [""] * 3


@pytest.mark.parametrize(
    ("template_suffix", "successors", "reasoning_length", "response"),
    [
        ("<think></think>", {END_THINK: B, B: B}, 0, "bbb"),
        ("", {NEWLINE: THINK, THINK: A, A: END_THINK, END_THINK: B, B: B}, 3, "bbb"),
        ("<think>", {THINK: A, A: END_THINK, END_THINK: B, B: END}, 2, "b"),
        ("", {NEWLINE: THINK, THINK: A, A: A}, 7, ""),
    ],
    ids=["closed in the prompt", "closed in the output", "opened in the prompt", "never closed"],
)
def test_response_starts_after_reasoning_block(
    capture, write_tiny_gguf, capsys, template_suffix, successors, reasoning_length, response
):
    model = write_tiny_gguf(
        has_reasoning_tokens=True,
        template=tiny.TEMPLATE + template_suffix,
        edit_weights=tiny.build_successor_edit(successors),
    )
    run = capture(model, ["Is <think> a tag?"], max_tokens=3, max_thought_tokens=7)
    assert run.prompts["response"][0] == response
    assert run.tokens["in_response"].tolist() == [False] * reasoning_length + [True] * len(response)
    assert len(run.activations(0)) == len(run.tokens)
    assert run.prompts["unclosed_thought"][0] == (not response)
    assert ("1 responses never closed" in capsys.readouterr().err) == (not response)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layers": [3]}, "Layer 3 is out of range"),
        ({"layers": [-1]}, "Layer -1 is out of range"),
        ({"layers": "12"}, "capture: layers"),
        ({"prompts": None}, "list of prompts"),
        ({"prompts": {"a", "b"}}, "not a set"),
        ({"prompts": [("q1", "Why?")]}, "a message needs"),
        ({"prompts": [{"role": "user", "content": "Why?"}]}, "a list of its own"),
        ({"prompts": ["\ud800"]}, "half of a Unicode character"),
        ({"system": "\ud800"}, "system: it holds half"),
        ({"cache": 7}, "capture: cache"),
        ({"model": None}, "capture: model"),
        ({"temperature": float("nan")}, "temperature.*finite"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"weights": "q3"}, "weights.*q8_0"),
        ({"prompts": "one string"}, "list of prompts"),
        ({"prompts": ["fine", "long " * 500]}, "Prompt 2 is too long"),
        ({"model": "no/such/model.gguf"}, "Model not found"),
    ],
)
def test_invalid_argument_writes_nothing(capture, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        capture(**options)
    assert not list(tmp_path.rglob("manifest.json"))


def test_capture_command_and_function_share_cache(capture, tiny_gguf_path, tmp_path, decode_counts):
    from hedgelens.cli import main

    (tmp_path / "prompts.txt").write_text("\n".join(PROMPTS))
    options = [
        "--layer",
        "0",
        "--layer",
        "2",
        "--max-tokens",
        "9",
        "--cache",
        str(tmp_path / "cache"),
    ]
    with pytest.raises(SystemExit, match="0"):
        main(["capture", str(tiny_gguf_path), str(tmp_path / "prompts.txt"), *options])
    capture()
    assert decode_counts == {"generated": 3, "replayed": 0}
