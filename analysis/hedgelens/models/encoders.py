"""Loading a tokenizer.json."""

from collections.abc import Callable
from typing import Any

import tokenizers


def load_encoder(tokenizer_json: str) -> Callable[..., tokenizers.Encoding]:
    """Return the `encode` method of the tokenizer that `tokenizer_json` describes."""
    tokenizer: Any = tokenizers.Tokenizer.from_str(tokenizer_json)
    if hasattr(tokenizer, "compile"):  # absent before version 1, which transformers pins
        tokenizer = tokenizer.compile()
    return tokenizer.encode
