"""Conversion of a model directory's tokenizer to GGUF metadata.

llama.cpp's tokenizers only approximate most tokenizer.json files, so the file itself is embedded
and used for encoding. llama.cpp gets the vocabulary that it needs for decoding.
"""

import json
import re
from pathlib import Path

import gguf
from gguf import TokenType

from hedgelens.models import model_directory
from hedgelens.models.control_tokens import (
    CONTROL_TOKEN_PREFIX,
    SPECIAL_TOKENS_KEY,
    TOKENIZER_KEY,
    is_control_token,
)
from hedgelens.models.encoders import load_encoder
from hedgelens.models.model_directory import Config, build_unsupported_error

_ADDED_TOKEN_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
# These end a turn in the channel format, whatever the config says.
_CHANNEL_END_TOKENS = ("<|return|>", "<|call|>")


def write_tokenizer(writer: gguf.GGUFWriter, directory: Path, vocabulary_size: int) -> None:
    """Add the tokenizer in `directory` to `writer`, padded or cut to `vocabulary_size` tokens."""
    model_config = model_directory.read_json(directory / model_directory.CONFIG_FILE)
    tokenizer_config = model_directory.read_tokenizer_config(directory)
    template = model_directory.read_chat_template(directory, tokenizer_config)
    special_tokens = model_directory.get_special_tokens(tokenizer_config)
    definition = _read_definition(directory, model_config, tokenizer_config, special_tokens)
    added_ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    ids_by_text = definition["model"]["vocab"] | added_ids
    texts_by_id = {token_id: text for text, token_id in ids_by_text.items()}
    for name in ("bos_token", "eos_token"):
        if token_ids := model_directory.parse_token_ids(model_config.get(f"{name}_id")):
            special_tokens.setdefault(name, texts_by_id.get(token_ids[0], ""))
    bos_id = ids_by_text.get(special_tokens.get("bos_token"))
    eos_id = ids_by_text.get(special_tokens.get("eos_token"))

    control_tokens = {
        token["content"]: token["id"]
        for token in definition["added_tokens"]
        if token["special"] or is_control_token(token["content"], template or "")
    }
    serialized = json.dumps(_mark_control_tokens(definition, control_tokens), ensure_ascii=False)
    generation_settings = model_directory.read_generation_settings(directory)
    end_ids = generation_settings["ends"] or model_directory.parse_token_ids(eos_id)
    if "<|channel|>" in ids_by_text:
        end_ids += [ids_by_text[text] for text in _CHANNEL_END_TOKENS if text in ids_by_text]
    prefix_ids = _find_prefix_ids(serialized, definition, tokenizer_config, bos_id, template)
    token_metadata = {
        "controls": control_tokens,
        "named": special_tokens,
        "ends": end_ids,
        "opening": prefix_ids,
    }
    writer.add_string(TOKENIZER_KEY, serialized)
    writer.add_string(SPECIAL_TOKENS_KEY, json.dumps(token_metadata))

    _write_vocabulary(writer, definition, texts_by_id, vocabulary_size)
    if template:
        writer.add_chat_template(template)
    suppressed_ids = [
        token_id for token_id in generation_settings["suppressed"] if token_id < vocabulary_size
    ]
    if suppressed_ids:
        writer.add_array("tokenizer.ggml.suppress_tokens", suppressed_ids)
    if bos_id is not None and bos_id < vocabulary_size:
        writer.add_bos_token_id(bos_id)
    if eos_id is not None and eos_id < vocabulary_size:
        writer.add_eos_token_id(eos_id)
    writer.add_add_bos_token(bool(prefix_ids))


def _read_definition(
    directory: Path, model_config: Config, tokenizer_config: Config, special_tokens: dict[str, str]
) -> Config:
    """Return tokenizer.json with its defaults, and the overrides in `tokenizer_config` applied."""
    definition = model_directory.read_json(directory / "tokenizer.json", required=True)
    model = {"type": "BPE"} | definition.get("model", {})
    if model["type"] != "BPE" or "vocab" not in model:
        raise build_unsupported_error(f"a {model['type']} tokenizer")
    added_tokens = {token["content"]: token for token in definition.get("added_tokens", [])}
    for token_id, token in tokenizer_config.get("added_tokens_decoder", {}).items():
        added_tokens[token["content"]] = token | {"id": int(token_id)}
    for text in special_tokens.values():
        if text not in added_tokens and text in model["vocab"]:
            added_tokens[text] = {"id": model["vocab"][text]}
        if text in added_tokens:
            added_tokens[text] = added_tokens[text] | {"content": text, "special": True}
    default_flags = dict.fromkeys(_ADDED_TOKEN_FLAGS, False)
    definition |= {"model": model, "truncation": None, "padding": None}
    definition["added_tokens"] = [default_flags | token for token in added_tokens.values()]

    add_prefix_space = tokenizer_config.get("add_prefix_space")
    pre_tokenizer = definition.get("pre_tokenizer") or {}
    if pre_tokenizer.get("type") == "ByteLevel":
        pre_tokenizer = {"add_prefix_space": False, "trim_offsets": True} | pre_tokenizer
        if add_prefix_space is not None:
            pre_tokenizer["add_prefix_space"] = add_prefix_space
        definition["pre_tokenizer"] = pre_tokenizer
    is_llama_class = (tokenizer_config.get("tokenizer_class") or "").startswith("LlamaTokenizer")
    if is_llama_class and model_config["model_type"] == "llama" and model.get("byte_fallback"):
        # That class replaces the normalizer and the pre-tokenizer of tokenizer.json.
        scheme = "always" if tokenizer_config.get("legacy") else "first"
        if add_prefix_space is False:
            scheme = "never"
        definition["normalizer"] = None
        definition["pre_tokenizer"] = {
            "type": "Metaspace",
            "replacement": "▁",
            "prepend_scheme": scheme,
            "split": False,
        }
    return definition


def _mark_control_tokens(definition: Config, control_tokens: dict[str, int]) -> Config:
    """Return a `definition` in which a control token matches only when it follows MARK.

    Every added token is also put in the vocabulary, so that it keeps its id.
    """
    added_tokens = []
    for token in definition["added_tokens"]:
        prefix = CONTROL_TOKEN_PREFIX if token["content"] in control_tokens else ""
        added_tokens.append(token | {"content": prefix + token["content"]})
    added_ids = {token["content"]: token["id"] for token in added_tokens}
    model = definition["model"] | {"vocab": definition["model"]["vocab"] | added_ids}
    return definition | {"added_tokens": added_tokens, "model": model}


def _find_prefix_ids(
    serialized: str,
    definition: Config,
    tokenizer_config: Config,
    bos_id: int | None,
    template: str | None,
) -> list[int]:
    """Return the ids of the special tokens that precede a text when there is no template."""
    try:
        encode = load_encoder(serialized)
        ids_with_special = encode("a", add_special_tokens=True).ids
        plain_ids = encode("a", add_special_tokens=False).ids
    except Exception as error:  # `tokenizers` raises plain exceptions
        raise build_unsupported_error(f"a tokenizer.json that cannot be read ({error})") from None
    if definition.get("post_processor"):
        text_start = ids_with_special.index(plain_ids[0]) if plain_ids else len(ids_with_special)
        prefix_ids = ids_with_special[:text_start]
        has_suffix = len(ids_with_special) > text_start + len(plain_ids)
    else:
        adds_bos = tokenizer_config.get("add_bos_token")
        prefix_ids = model_directory.parse_token_ids(bos_id) if adds_bos else []
        has_suffix = bool(tokenizer_config.get("add_eos_token"))
    if has_suffix and not template:
        raise build_unsupported_error("a tokenizer that ends each text with a special token")
    return prefix_ids


def _write_vocabulary(
    writer: gguf.GGUFWriter, definition: Config, texts_by_id: dict[int, str], vocabulary_size: int
) -> None:
    model = definition["model"]
    steps = [definition.get("pre_tokenizer"), definition.get("normalizer")]
    serialized_steps = json.dumps(steps, ensure_ascii=False)
    is_byte_level = "ByteLevel" in serialized_steps
    if model.get("end_of_word_suffix") or not (is_byte_level or "▁" in serialized_steps):
        raise build_unsupported_error(
            "a tokenizer that is neither byte-level nor like SentencePiece"
        )
    is_special = {token["id"]: token["special"] for token in definition["added_tokens"]}

    def get_token_type(token_id: int) -> TokenType:
        if token_id in is_special:
            return TokenType.CONTROL if is_special[token_id] else TokenType.USER_DEFINED
        if token_id not in texts_by_id:
            return TokenType.UNUSED
        if model.get("byte_fallback") and re.fullmatch("<0x[0-9A-F]{2}>", texts_by_id[token_id]):
            return TokenType.BYTE
        return TokenType.NORMAL

    token_ids = range(vocabulary_size)
    writer.add_token_list([texts_by_id.get(token_id, f"[PAD{token_id}]") for token_id in token_ids])
    writer.add_token_types([get_token_type(token_id) for token_id in token_ids])
    if is_byte_level:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        merges = [
            merge if isinstance(merge, str) else " ".join(merge)
            for merge in model.get("merges", [])
        ]
        writer.add_token_merges(merges or ["Ġ Ġ"])  # llama.cpp requires at least one merge
    else:
        writer.add_tokenizer_model("llama")
