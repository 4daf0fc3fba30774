"""Reading a model directory as transformers does: which files count, and their settings."""

import json
from pathlib import Path
from typing import Any

from hedgelens.errors import InputError

Config = dict[str, Any]

CONFIG_FILE = "config.json"
INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_FILE = "model.safetensors"
METADATA_GLOBS = (
    CONFIG_FILE,
    INDEX_FILE,
    "generation_config.json",
    "adapter_config.json",
    "*token*.json",
    "*.jinja",
)


def build_unsupported_error(feature: str) -> InputError:
    """Return the error for a model with a `feature` that the converter does not support."""
    return InputError(
        f"Cannot convert a model with {feature}. Give a GGUF instead: a hub repo as REPO:QUANT "
        "(the model's page lists them under Quantizations), or a file from llama.cpp's "
        "convert_hf_to_gguf.py."
    )


def read_json(path: Path, *, required: bool = False) -> Config:
    """Return the JSON object in `path`, or an empty one if an optional file is absent."""
    if not path.exists():
        if required:
            raise build_unsupported_error(f"no {path.name}")
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise InputError(f"{path} is truncated or incomplete: {error}") from None


def list_weight_files(directory: Path, has_single_file: bool) -> list[str]:
    """Return the file that the config names, else `WEIGHTS_FILE`, else the index's shards."""
    filename = read_json(directory / CONFIG_FILE).get("transformers_weights")
    if not filename:
        filename = WEIGHTS_FILE if has_single_file else INDEX_FILE
    if filename.endswith(".index.json"):
        if not (directory / filename).exists():
            raise build_unsupported_error(f"no {WEIGHTS_FILE} and no {filename}")
        filenames = sorted({*read_json(directory / filename).get("weight_map", {}).values()})
    else:
        filenames = [filename]
    for name in filenames:
        if Path(name).name != name:
            raise build_unsupported_error(f"weights outside its directory, in {name}")
    return filenames


def list_optional_files(directory: Path) -> list[str]:
    """Return the files that change the conversion of `directory` if present, but may be absent."""
    filenames = ["generation_config.json", "tokenizer_config.json", "chat_template.jinja"]
    if "added_tokens_decoder" not in read_json(directory / "tokenizer_config.json"):
        filenames.append("special_tokens_map.json")
    return filenames


def read_generation_settings(directory: Path) -> dict[str, list[int]]:
    """Return the ids of the end-of-turn tokens (`ends`) and the never-sampled (`suppressed`).

    Sampling settings are ignored: the study sets them.
    """
    model_config = read_json(directory / CONFIG_FILE)
    generation_config = read_json(directory / "generation_config.json")
    for key in ("stop_strings", "bad_words_ids", "begin_suppress_tokens", "forced_bos_token_id"):
        if generation_config.get(key):
            raise build_unsupported_error(f"{key} in its generation_config.json")
    end_token_ids = parse_token_ids(generation_config.get("eos_token_id"))
    if not end_token_ids:
        end_token_ids = parse_token_ids(model_config.get("eos_token_id"))
    suppressed_ids = parse_token_ids(generation_config.get("suppress_tokens"))
    return {"ends": end_token_ids, "suppressed": suppressed_ids}


def parse_token_ids(value: Any) -> list[int]:
    """Return the sorted ids in `value`, an id or a list. None and negative ids mean no token."""
    values = value if isinstance(value, list) else [value]
    return sorted({token_id for token_id in values if isinstance(token_id, int) and token_id >= 0})


def read_tokenizer_config(directory: Path) -> Config:
    """Return tokenizer_config.json, with special_tokens_map.json merged into the legacy format."""
    tokenizer_config = read_json(directory / "tokenizer_config.json")
    if "added_tokens_decoder" in tokenizer_config:
        return tokenizer_config
    return tokenizer_config | read_json(directory / "special_tokens_map.json")


def get_special_tokens(tokenizer_config: Config) -> dict[str, str]:
    """Return the text of each special token, by its template variable, such as `bos_token`."""
    tokens = {key: value for key, value in tokenizer_config.items() if key.endswith("_token")}
    extra_tokens = tokenizer_config.get("extra_special_tokens")
    if isinstance(extra_tokens, dict):
        tokens |= extra_tokens
    special_tokens = {}
    for name, token in tokens.items():
        text = token.get("content") if isinstance(token, dict) else token
        if isinstance(text, str):
            special_tokens[name] = text
    return special_tokens


def read_chat_template(directory: Path, tokenizer_config: Config) -> str | None:
    """Return chat_template.jinja, else the default template in `tokenizer_config`, else None."""
    template_path = directory / "chat_template.jinja"
    if template_path.exists():
        return template_path.read_text(encoding="utf-8")
    template = tokenizer_config.get("chat_template")
    if isinstance(template, list):
        template = {entry["name"]: entry["template"] for entry in template}
    if not isinstance(template, dict):
        return template
    if "default" not in template:
        raise build_unsupported_error(f"the chat templates {', '.join(template)} and no default")
    return template["default"]
