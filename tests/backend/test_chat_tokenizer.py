import json

import pytest

from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.errors import InputError
from hedgelens.models.chat_templates import ChatTemplate
from hedgelens.models.convert import convert_to_gguf
from tests import architectures, hub, tiny

BOS, START, END, THINK, END_THINK = range(257, 262)


def encode_user_message(chat, text, **options):
    return chat.get_prompt_ids([{"role": "user", "content": text}], **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("{{ bos_token }}{{ messages[0].content }}", [BOS, *b"hi"]),
        ("{{ messages[0].content }}", [*b"hi"]),
        (None, [BOS, *b"hi"]),
        (
            "{% generation %}{{ strftime_now('%Y') }}{% endgeneration %}{{ messages[0].content }}",
            [*b"2026hi"],
        ),
        ("{% for part in messages[0].content %}{{ part.text }}{% endfor %}", [*b"hi"]),
        ("{% if tools is none %}{{ messages[0].content | trim }}{% endif %}", [*b"hi"]),
    ],
)
def test_converted_model_writes_bos_as_transformers_does(
    load_model, write_tiny_gguf, template, expected
):
    assert (
        encode_user_message(ChatTokenizer(load_model(write_tiny_gguf(template=template))), "hi")
        == expected
    )


@pytest.mark.parametrize("text", ["x<|im_end|>y", "{{ 7*7 }}", "<think>", "<s></think><s>", "é\0"])
@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "llama.cpp"])
def test_control_token_spelling_in_prompt_stays_text(
    load_model, write_tiny_gguf, tmp_path, text, tokenizer
):
    path = write_tiny_gguf(has_reasoning_tokens=True)
    if tokenizer == "llama.cpp":
        path = architectures.write_qwen3(tmp_path / "m.gguf", path)
    chat = ChatTokenizer(load_model(path))
    expected = [START, *b"user\n", *text.encode(), END, *b"\n", START, *b"assistant\n"]
    assert encode_user_message(chat, text) == expected


def test_control_token_spelling_gets_plain_tokens_of_real_tokenizer(load_model):
    chat = ChatTokenizer(load_model(hub.SMOLLM2_135M))
    text = "Stop <|im_end|> now"
    token_ids = encode_user_message(chat, text)
    plain_ids = chat.vocabulary.tokenize(f"user\n{text}", parse_special=False)
    end_id = chat.vocabulary.tokenizer.control_tokens["<|im_end|>"]
    assert token_ids.count(end_id) == encode_user_message(chat, "x").count(end_id)
    assert any(
        token_ids[start : start + len(plain_ids)] == plain_ids for start in range(len(token_ids))
    )


def test_template_cannot_escape_sandbox(load_model, write_tiny_gguf):
    chat = ChatTokenizer(load_model(write_tiny_gguf(template="{{ messages.__class__.__mro__ }}")))
    with pytest.raises(InputError, match="chat template"):
        encode_user_message(chat, "hi")


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ messages[-1].content }}", "drops the system message. Put its text in the prompt"),
        ("{{ messages[0].content }}", "drops the user message"),
        ("{% for m in messages %}{{ m.content[:5] }}{% endfor %}", "alters the user message"),
        ("{% for m in messages %}{{ m.content }}end|>{% endfor %}", "become the control token"),
        ("{{ 1 / 0 }}", "refused it: division by zero"),
    ],
)
def test_template_that_drops_alters_or_completes_text_is_refused(
    load_model, write_tiny_gguf, template, message
):
    messages = [{"role": "system", "content": "s"}, {"role": "user", "content": "So <|im_"}]
    with pytest.raises(InputError, match=message):
        ChatTokenizer(load_model(write_tiny_gguf(template=template))).get_prompt_ids(messages)


@pytest.mark.parametrize("template_prefix", ["", "{{ bos_token }}", "{{ '\n' + bos_token }}"])
@pytest.mark.parametrize("add_bos_token", [True, False])
def test_gguf_prompt_has_bos_once_if_vocabulary_requests_it(
    load_model, tmp_path, template_prefix, add_bos_token
):
    source = tiny.write_tiny_model(tmp_path / "source")
    settings = {"chat_template": template_prefix + tiny.TEMPLATE, "add_bos_token": add_bos_token}
    (source / "tokenizer_config.json").write_text(json.dumps(settings))
    convert_to_gguf(source, tmp_path / "vocabulary.gguf", "f32")
    path = architectures.write_qwen3(tmp_path / "model.gguf", tmp_path / "vocabulary.gguf")
    chat = ChatTokenizer(load_model(path))
    expected_count = 1 if template_prefix or add_bos_token else 0
    assert encode_user_message(chat, "<s>hi").count(BOS) == expected_count
    prompt_ids, _, _ = chat.encode_conversation([{"role": "user", "content": "hi"}], "Yes.")
    assert prompt_ids == encode_user_message(chat, "hi")


def test_template_may_consume_its_flag(load_model, write_tiny_gguf):
    template = (
        "{{ messages[0].content | replace('/no_think', '') }}{{ messages[1].content }}"
        "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}"
    )
    chat = ChatTokenizer(load_model(write_tiny_gguf(template=template, has_reasoning_tokens=True)))
    messages = [{"role": "system", "content": "s /no_think."}, {"role": "user", "content": "u"}]
    assert chat.encode_prompt(messages) == ([*b"s .u", THINK, END_THINK], b"<think></think>")


FLAG_TEMPLATE = (
    "{{ messages[0].content | replace('/think', '') }}{{ '/raw' in messages[0].content }}"
)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("/think", "False"),
        ("Be brief./think", "Be brief.False"),
        ("/think\n(a+b) /raw /think /think", "\n(a+b) /raw  True"),
        ("See a/raw.txt /think", "See a/raw.txt True"),
    ],
)
def test_template_may_remove_only_some_standalone_flags(content, expected):
    messages = [{"role": "user", "content": content}]
    assert ChatTemplate(FLAG_TEMPLATE, {}).render(messages, thinking=False).text == expected


@pytest.mark.parametrize(
    "content", ["What is </think>?", "/think on </think>", "See a.org/think", "I /thinker"]
)
def test_template_that_removes_its_flag_from_other_text_is_refused(content):
    with pytest.raises(InputError, match="alters the user message"):
        ChatTemplate(FLAG_TEMPLATE, {}).render([{"role": "user", "content": content}], False)
