"""Small model directories whose tokenizers differ in the ways that published ones do."""

import json
from functools import partial

from tests import tiny

MESSAGES = [{"role": "user", "content": "a rain, or e\u0301 12 "}]
DEFAULT_FLAGS = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
BYTE_LEVEL_PRE_TOKENIZER = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": True,
}
PLAIN_TEMPLATE = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }} a"
LEGACY_NORMALIZER = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}
BOS_POST_PROCESSOR = {
    "type": "TemplateProcessing",
    "single": [
        {"SpecialToken": {"id": "<s>", "type_id": 0}},
        {"Sequence": {"id": "A", "type_id": 0}},
    ],
    "pair": [{"Sequence": {"id": sequence_id, "type_id": 0}} for sequence_id in "AB"],
    "special_tokens": {"<s>": {"id": "<s>", "ids": [257], "tokens": ["<s>"]}},
}


def write_tokenizer_model(
    directory,
    tokenizer_config,
    sentencepiece=False,
    flags=None,
    extra_files=None,
    model_type="llama",
    **overrides,
):
    """Write a tiny model and return `directory`. `overrides` go into tokenizer.json."""
    tiny.write_tiny_model(directory, model_type=model_type)
    if sentencepiece:
        byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
        # The model has no embedding for the last two bytes, which UTF-8 never uses.
        texts = [*byte_tokens[:254], "a", "▁", "▁a", *tiny.SPECIAL_TOKENS, *byte_tokens[254:]]
        merges = ["▁ a"]
    else:
        texts, merges = [*tiny.build_byte_alphabet(), "Ġa", *tiny.SPECIAL_TOKENS], ["Ġ a"]
    ids = {text: token_id for token_id, text in enumerate(texts)}
    definition = {
        "version": "1.0",
        "model": {"type": "BPE", "vocab": ids, "merges": merges, "byte_fallback": sentencepiece},
        "added_tokens": [
            {"id": ids[text], "content": text, "special": True} | DEFAULT_FLAGS | (flags or {})
            for text in tiny.SPECIAL_TOKENS
        ],
        "normalizer": LEGACY_NORMALIZER if sentencepiece else None,
        "pre_tokenizer": None if sentencepiece else BYTE_LEVEL_PRE_TOKENIZER,
    }
    default_config = {
        "bos_token": "<s>",
        "eos_token": "<|im_end|>",
        "unk_token": "<|im_start|>",
        "tokenizer_class": "LlamaTokenizer" if sentencepiece else "PreTrainedTokenizerFast",
    }
    files = {
        "tokenizer.json": definition | overrides,
        "tokenizer_config.json": default_config | tokenizer_config,
    }
    for filename, content in (files | (extra_files or {})).items():
        text = content if isinstance(content, str) else json.dumps(content)
        (directory / filename).write_text(text)
    return directory


def bind_writer(tokenizer_config, **options):
    return partial(write_tokenizer_model, tokenizer_config=tokenizer_config, **options)


# The keys name arrays in reference.npz.
DIRECTORY_WRITERS = {
    "legacy pieces": bind_writer(
        {"chat_template": PLAIN_TEMPLATE, "legacy": True}, sentencepiece=True
    ),
    "newer pieces": bind_writer(
        {"chat_template": PLAIN_TEMPLATE, "legacy": False}, sentencepiece=True
    ),
    "pieces with no prefix": bind_writer(
        {"add_prefix_space": False}, sentencepiece=True, post_processor=BOS_POST_PROCESSOR
    ),
    "pieces of a base model": bind_writer(
        {}, sentencepiece=True, post_processor=BOS_POST_PROCESSOR
    ),
    "mistral's pieces": bind_writer(
        {"chat_template": PLAIN_TEMPLATE, "legacy": False}, sentencepiece=True, model_type="mistral"
    ),
    "normalised bytes": bind_writer({"chat_template": tiny.TEMPLATE}, normalizer={"type": "NFC"}),
    "stripping tokens": bind_writer(
        {"chat_template": PLAIN_TEMPLATE}, flags={"lstrip": True, "rstrip": True}
    ),
    "a template in a file": bind_writer(
        {"chat_template": PLAIN_TEMPLATE}, extra_files={"chat_template.jinja": tiny.TEMPLATE}
    ),
    "named templates": bind_writer(
        {
            "chat_template": [
                {"name": "tool_use", "template": PLAIN_TEMPLATE},
                {"name": "default", "template": tiny.TEMPLATE},
            ]
        }
    ),
    "a map of special tokens": bind_writer(
        {"chat_template": PLAIN_TEMPLATE + "{{ pad_token }}"},
        extra_files={"special_tokens_map.json": {"eos_token": "<|im_start|>", "pad_token": "<s>"}},
    ),
}
