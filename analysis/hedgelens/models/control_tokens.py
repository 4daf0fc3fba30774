"""Control tokens, and the escapes that distinguish them from text with the same spelling."""

import re
from collections.abc import Iterable

# Unicode noncharacters, which are reserved for internal use.
ESCAPE_CHARACTER = "\ufdd0"  # inside a control token's spelling: tokenize it as plain text
CONTROL_TOKEN_PREFIX = (
    "\ufdd1"  # before a spelling: a converted model's tokenizer emits the control token
)

# GGUF metadata keys that hold a converted model's tokenizer.json and special tokens.
TOKENIZER_KEY, SPECIAL_TOKENS_KEY = "hedgelens.tokenizer", "hedgelens.tokens"

REASONING_MARKER_PATTERN = re.compile(
    r"^[<\[◁].*(think|thought|reason|channel|inner_)", re.IGNORECASE
)


def is_control_token(spelling: str, template: str) -> bool:
    """Return whether an added token without the `special` flag is a control token nonetheless.

    It is if `spelling` names a reasoning marker, or is a tag that the chat `template` contains.
    """
    if REASONING_MARKER_PATTERN.match(spelling):
        return True
    return spelling[:1] in "<[" and spelling in template


def build_alternation(literals: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of the non-empty `literals`."""
    longest_first = sorted(filter(None, literals), key=len, reverse=True)
    if not longest_first:
        return "(?!)"
    return "|".join(map(re.escape, longest_first))
