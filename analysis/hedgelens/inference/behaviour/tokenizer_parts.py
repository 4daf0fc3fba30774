"""The parts of the job for a converted model's tokenizer and for that of any other GGUF file."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf

from hedgelens.backend.chat_tokenizer import ChatTokenizer
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.inference.behaviour.workspace import Overrides, Workspace, list_outputs
from hedgelens.inference.target_tokens import TargetTokens

_TURNS = "{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content | trim }}</s>{% endfor %}"
_HEADER = "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
_TEMPLATES = (
    _TURNS + _HEADER,
    "{{ bos_token }}{{ strftime_now('%d %b %Y') }}{{ ['é<'] | tojson }}"
    + _TURNS
    + _HEADER
    + "{{ eos_token }}",
    "{% for m in messages %}\n  {% generation %}{{ m.content[0]['text'] + '' }}{% endgeneration %}"
    "{{ '.' if '/no_think' in m.content[0].text }}{% endfor %}",
)
_CONVERSATION = (
    {"role": "system", "content": "Be brief. /no_think"},
    {"role": "user", "content": " a b <s><|turn|>é\n<think>x</s> plain "},
)
_SENTENCEPIECE_TOKENS = [
    *("<unk>", "<s>", "</s>", "<|turn|>", "<think>", "plain"),
    *(f"<0x{byte:02X}>" for byte in range(256)),
    *("▁", "a", "▁a"),
]


def _build_sentencepiece_overrides(**tokenizer_config: Any) -> Overrides:
    ids = {text: token_id for token_id, text in enumerate(_SENTENCEPIECE_TOKENS)}
    return {
        "config.json": {
            "bos_token_id": 1,
            "eos_token_id": 2,
            "vocab_size": 268,
            "rope_scaling": None,
        },
        "tokenizer.json": {
            "model": {"vocab": ids, "merges": [["▁", "a"]], "byte_fallback": True},
            "added_tokens": [
                {"id": ids[text], "content": text, "special": ids[text] < 3}
                for text in _SENTENCEPIECE_TOKENS[:6]
            ],
            "pre_tokenizer": None,
            "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        },
        "tokenizer_config.json": {"chat_template": _TEMPLATES[0], **tokenizer_config},
    }


def _build_byte_level_overrides(**tokenizer_config: Any) -> Overrides:
    return {"config.json": {"rope_scaling": None}, "tokenizer_config.json": tokenizer_config}


def run_converted_tokenizer(workspace: Workspace) -> Iterator[Any]:
    """Convert tokenizers with each setting that transformers reads, and encode with them."""
    added_tokens = {
        str(265 + index): {"content": text}
        for index, text in enumerate(["<|channel|>", "<|return|>"])
    }
    post_processor = {
        "type": "TemplateProcessing",
        "single": [
            {"SpecialToken": {"id": "<s>", "type_id": 0}},
            {"Sequence": {"id": "A", "type_id": 0}},
        ],
        "pair": [{"Sequence": {"id": "A", "type_id": 0}}, {"Sequence": {"id": "B", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [261], "tokens": ["<s>"]}},
    }
    llama_class = "LlamaTokenizerFast"
    variants: list[Overrides] = [
        _build_byte_level_overrides(
            chat_template=[{"name": "default", "template": _TEMPLATES[1]}],
            eos_token={"content": "</think>"},
            add_prefix_space=True,
        ),
        _build_byte_level_overrides(
            chat_template=None,
            add_bos_token=True,
            extra_special_tokens={"image_token": "may", "audio_token": "absent"},
        ),
        {
            "config.json": {
                "rope_scaling": None,
                "vocab_size": 267,
                "bos_token_id": None,
                "eos_token_id": -1,
            },
            "tokenizer.json": {"post_processor": post_processor},
            "tokenizer_config.json": {"chat_template": None, "added_tokens_decoder": added_tokens},
            "generation_config.json": {"suppress_tokens": [*range(200), 999]},
        },
        {
            **_build_byte_level_overrides(chat_template=_TEMPLATES[2]),
            "generation_config.json": {"eos_token_id": [7, 263]},
            "special_tokens_map.json": {"bos_token": "Ġmay"},
        },
        _build_sentencepiece_overrides(unk_token="<unk>"),
        _build_sentencepiece_overrides(tokenizer_class=llama_class),
        _build_sentencepiece_overrides(tokenizer_class=llama_class, legacy=True),
        _build_sentencepiece_overrides(tokenizer_class=llama_class, add_prefix_space=False),
    ]
    for index, overrides in enumerate(variants):
        directory = workspace.write_model("llama", overrides)
        if index == len(variants) - 1:
            (directory / "chat_template.jinja").write_text(_TEMPLATES[1], encoding="utf-8")
        yield from _run_tokenizer(workspace.convert_model(directory))


def run_gguf_tokenizer(workspace: Workspace) -> Iterator[Any]:
    """Encode with llama.cpp's tokenizers, with and without BOS in the file and in the template."""
    variants = [
        _build_byte_level_overrides(add_bos_token=False, chat_template=_TEMPLATES[0]),
        _build_byte_level_overrides(add_bos_token=True, chat_template=None),
        _build_sentencepiece_overrides(add_bos_token=True),
        _build_sentencepiece_overrides(add_bos_token=True, chat_template=_TEMPLATES[1]),
    ]
    for overrides in variants:
        converted_path = workspace.convert_model(workspace.write_model("llama", overrides))
        yield from _run_tokenizer(remove_converter_metadata(converted_path))


def remove_converter_metadata(path: Path) -> Path:
    """Copy the converted model at `path` as another converter's file, and return the copy's path.

    The keys are renamed in place, and a SentencePiece vocabulary gets its unknown token's type.
    """
    copy_path = path.with_suffix(".other.gguf")
    content = path.read_bytes().replace(b"hedgelens.token", b"unrelated.token")
    types_key = gguf.Keys.Tokenizer.TOKEN_TYPE.encode()
    # The array's type, its element type and its length precede the first token's type.
    offset = content.index(types_key) + len(types_key) + 4 + 4 + 8
    if b"<unk>" in content:
        content = content[:offset] + bytes([gguf.TokenType.UNKNOWN]) + content[offset + 1 :]
    copy_path.write_bytes(content)
    return copy_path


def _run_tokenizer(path: Path) -> Iterator[Any]:
    with Model(path) as model:
        chat = ChatTokenizer(model)
        vocabulary, token_ids = chat.vocabulary, range(model.vocabulary_size)
        yield model.shape.conversion is None
        yield vocabulary.tokenizer.control_tokens, vocabulary.tokenizer.special_tokens
        yield [vocabulary.get_piece(token_id) for token_id in token_ids]
        yield list(filter(model.is_end_of_turn, token_ids)), model.get_suppressed_tokens()
        for text in (" a", "a b", "<s>é", "\n\n", "<think> plain"):
            yield (
                vocabulary.tokenize_continuation(text),
                vocabulary.tokenize(text, parse_special=True),
            )
        for messages in (_CONVERSATION, [{"role": "user", "content": "a"}]):
            yield chat.encode_prompt(messages)
            yield chat.encode_conversation(messages, " a b</s>é ")
        target_tokens = TargetTokens(vocabulary, ("a", "may", "plain"))
        yield target_tokens.unscorable_words
        request = Request("prompt", chat.get_prompt_ids(_CONVERSATION), [], 4, 1.0)
        yield from list_outputs(model, [request], target_token_ids=target_tokens.select)
