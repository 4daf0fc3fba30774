"""A given response has the tokens of its whole conversation, and spans index the given text."""

import shutil

import pandas as pd
import pytest

import hedgelens
from hedgelens import HedgelensError, Run
from hedgelens.backend.tokenization import GgufTokenizer
from hedgelens.cache.hashing import hash_json
from hedgelens.inference import corpus
from hedgelens.models.convert import convert_to_gguf
from hedgelens.probing.events import EventSpec, find_events
from tests import architectures, tiny
from tests.models import tokenizer_directories

SPACE_A, BOS, START, END, THINK, END_THINK = range(256, 262)
TURNS = "{% for m in messages %}{{ m.role[0] }}:CONTENT<|im_end|>{% endfor %}"
PLAIN = TURNS.replace("CONTENT", "{{ m.content }}") + "{{ 'a:' if add_generation_prompt }}"
SPACED = PLAIN.replace("{{ m.content }}", " {{ m.content | trim }} ")
OPENS_BLOCK = PLAIN.replace("'a:'", "'a:<think>'")
STRIPS_REASONING = OPENS_BLOCK.replace("m.content", "m.content.split('</think>')[-1]")
ALWAYS_OPENS_BLOCK = PLAIN.replace(":{{ m.c", ":{{ '<think>' if m.role == 'assistant' }}{{ m.c")
ADDS_EMPTY_BLOCK = ALWAYS_OPENS_BLOCK.replace(
    "'<think>' if", "'<think></think>' if '</think>' not in m.content and"
)
HEADER = [*b"u:Q", END, *b"a:"]
TRACE, TRACE_IDS = "<think>x</think>y", [THINK, *b"x", END_THINK]


@pytest.fixture
def capture(tmp_path):
    def capture_responses(model, responses, prompt="Q", **options):
        options |= {"responses": responses, "cache": tmp_path / "cache"}
        return hedgelens.capture(model, [prompt] * len(responses), [1], **options)

    return capture_responses


@pytest.mark.parametrize(
    ("template", "response", "prompt_ids", "reasoning_ids", "response_ids"),
    [
        (PLAIN, "y", HEADER, [], [*b"y"]),
        (PLAIN, "", HEADER, [], []),
        (PLAIN, "y<|im_end|>", HEADER, [], [*b"y", END]),
        (PLAIN, "y <think>", HEADER, [], [*b"y ", THINK]),
        (PLAIN, TRACE, HEADER, TRACE_IDS, [*b"y"]),
        (SPACED, "\na b\n", [*b"u: Q ", END, *b"a:"], [], [SPACE_A, *b" b"]),
        (SPACED, "b", [*b"u: Q ", END, *b"a: "], [], [*b"b"]),
        (OPENS_BLOCK, "y", HEADER, [], [*b"y"]),
        (STRIPS_REASONING, "y", HEADER, [], [*b"y"]),
        (STRIPS_REASONING, TRACE, HEADER, TRACE_IDS, [*b"y"]),
        (STRIPS_REASONING, "x</think>y", [*HEADER, THINK], TRACE_IDS[1:], [*b"y"]),
        (ALWAYS_OPENS_BLOCK, "y", [*HEADER, THINK, END_THINK], [], [*b"y"]),
        (ALWAYS_OPENS_BLOCK, TRACE, HEADER, TRACE_IDS, [*b"y"]),
        (ADDS_EMPTY_BLOCK, "y", [*HEADER, THINK, END_THINK], [], [*b"y"]),
        (ADDS_EMPTY_BLOCK, TRACE, HEADER, TRACE_IDS, [*b"y"]),
        ("{{ messages[0].content }}>", "y", [*b"Q>"], [], [*b"y"]),
    ],
)
def test_given_response_has_tokens_of_whole_conversation(
    capture, write_tiny_gguf, template, response, prompt_ids, reasoning_ids, response_ids
):
    run = capture(write_tiny_gguf(template=template, has_reasoning_tokens=True), [response])
    in_response = run.tokens["in_response"]
    assert run.prompts["prompt_tokens"][0] == prompt_ids
    assert run.tokens["token"][~in_response].tolist() == reasoning_ids
    assert run.tokens["token"][in_response].tolist() == response_ids
    assert run.prompts["response"][0] == response


def test_markers_in_prompt_stay_text_before_given_response(capture, write_tiny_gguf):
    run = capture(
        write_tiny_gguf(template=PLAIN, has_reasoning_tokens=True), [TRACE], "<think><|im_end|>"
    )
    assert run.prompts["prompt_tokens"][0] == [*b"u:<think><|im_end|>", END, *b"a:"]


@pytest.mark.parametrize(
    ("prompt", "response", "prompt_ids", "response_ids"),
    [("Q: ", "ab", [BOS, *b"Q:"], [SPACE_A, *b"b"]), ("Q: ", "b", [BOS, *b"Q: "], [*b"b"])],
)
def test_base_model_tokenizes_joined_text(
    capture, write_tiny_gguf, prompt, response, prompt_ids, response_ids
):
    run = capture(write_tiny_gguf(template=None), [response], prompt)
    assert run.prompts["prompt_tokens"][0] == prompt_ids
    assert run.tokens["token"].tolist() == response_ids


def test_span_offsets_index_given_text_also_after_saving(capture, tmp_path):
    settings = {"chat_template": SPACED}
    source = tokenizer_directories.write_tokenizer_model(
        tmp_path / "model", settings, normalizer={"type": "NFC"}
    )
    convert_to_gguf(source, tmp_path / "model.gguf", "f32")
    texts = ["a 7", "\n\n  b 7 ", "e\u0301e\u0301 \u095c 7\r\n8", "<think>7 a</think>\n\nNo, 7."]
    run = capture(tmp_path / "model.gguf", texts)
    run.save(tmp_path / "saved")
    spans = [
        (str(n), text.rindex("7"), text.rindex("7") + 1, "7") for n, text in enumerate(texts, 1)
    ]
    start = texts[3].index("7")  # in the reasoning block
    spans.append(("4", start, start + 1, "7"))
    for loaded in (run, Run.from_folder(tmp_path / "saved")):
        assert loaded.prompts["response"].tolist() == texts
        pieces = loaded.tokens[loaded.tokens["in_response"]].groupby("id")["piece"].agg(list)
        for event_spec in (EventSpec(spans=tuple(spans)), EventSpec(pattern="7")):
            events = find_events(loaded.responses, event_spec)
            assert events["response"].tolist() == [0, 1, 2, 3]
            positions = zip(pieces, events["position"], strict=True)
            assert [row[position - 1] for row, position in positions] == [b"7"] * 4


def test_unrelated_response_column_does_not_replace_token_text():
    tokens = pd.DataFrame({"id": "q", "piece": ["It", " is", " Paris", " now", "."]})
    prompts = pd.DataFrame({"id": ["q"], "prompt": "Where?", "response": "Paris"})
    run = Run.from_arrays(tokens, {0: [[1.0]] * 5}, prompts=prompts)
    assert run.prompts["response"][0] == "It is Paris now."


def test_given_response_of_tokenization_version_1_is_not_reused(capture, tiny_gguf_path):
    run = capture(tiny_gguf_path, ["y"])
    messages = [{"role": "user", "content": "Q"}]
    fields = {"model": run.model["identity"], "thinking": False, "messages": messages}
    assert run._corpus.keys == [hash_json(fields | {"response": "y", "tokenization": 2})]


@pytest.mark.parametrize("layers", [[], [1]])
def test_response_generated_without_bos_is_refused_and_preserved(tmp_path, monkeypatch, layers):
    source = tiny.write_tiny_model(tmp_path / "source")
    settings = source / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("false", "true"))  # add_bos_token
    convert_to_gguf(source, tmp_path / "vocabulary.gguf", "f32")
    model = architectures.write_qwen3(tmp_path / "model.gguf", tmp_path / "vocabulary.gguf")
    cache = tmp_path / "cache"
    with monkeypatch.context() as patch:
        patch.setattr(GgufTokenizer, "encode_templated", GgufTokenizer.encode)
        patch.setattr(corpus, "_TOKENIZATION", {})
        hedgelens.capture(model, ["Q"], layers, 3, cache=cache)
    shutil.rmtree(cache / "arrays")  # a new version has other keys for its activations
    [shard] = cache.glob("records/transcripts/*")

    with pytest.raises(HedgelensError, match=f"without the BOS token.*{shard.name}"):
        hedgelens.capture(model, ["Q"], layers, 3, cache=cache)
    shutil.move(shard, tmp_path / "archived")
    run = hedgelens.capture(model, ["Q"], layers, 3, cache=cache)
    assert run.prompts["prompt_tokens"][0][:2] == [BOS, START]
