"""Capture targets: what can be stored per token. Importing this module does not load llama.cpp."""

import hashlib
from dataclasses import dataclass

# At temperature 1, in nats. `mass` is the target probability: that of the tokens that would be a
# whole target word at that position. `watched` is 1 if the token is one. These are stored names.
SCORE_COLUMNS = ("log_probability", "mass", "watched", "entropy", "margin")
SUBLAYER_PARTS = ("attention", "feed_forward")


@dataclass(frozen=True)
class TokenScores:
    """The per-token score columns, for the target `words`.

    Each of `other_word_lists` adds its own `mass` and `watched` after them.
    """

    words: tuple[str, ...]
    other_word_lists: tuple[tuple[str, ...], ...] = ()

    @property
    def column_count(self) -> int:
        """The number of stored columns."""
        return len(SCORE_COLUMNS) + 2 * len(self.other_word_lists)

    @property
    def probability_columns(self) -> list[int]:
        """The index of each word list's `mass`. Its `watched` is the next column."""
        return [SCORE_COLUMNS.index("mass"), *range(len(SCORE_COLUMNS), self.column_count, 2)]


@dataclass(frozen=True)
class Sublayer:
    """What the attention or feed-forward `part` of `layer` adds to the residual stream."""

    layer: int
    part: str


CaptureTarget = int | TokenScores | Sublayer  # an int is a layer index


# The tensors that hold a block's attention output and its feed-forward output, by architecture.
# Each output is the first tensor, minus the second if there is one.
_RESIDUAL_DIFFERENCES = (
    ("ffn_inp-{layer}", "l_out-{previous}"),
    ("l_out-{layer}", "ffn_inp-{layer}"),
)
SUBLAYER_TENSORS: dict[str, tuple[tuple[str, ...], ...]] = {
    **dict.fromkeys(
        ("llama", "gpt2", "qwen2", "qwen3", "qwen3moe", "smollm3"), _RESIDUAL_DIFFERENCES
    ),
    "gemma4": (("attn_post_norm-{layer}",), ("ffn_post_norm-{layer}",)),
}


def get_capture_file_name(target: CaptureTarget) -> str:
    """Return the name of the float32 file that stores `target`."""
    if isinstance(target, TokenScores):
        words = b"\xff".join(  # that byte is not in UTF-8
            "\n".join(word_list).encode() for word_list in (target.words, *target.other_word_lists)
        )
        return f"scores-{hashlib.sha256(words).hexdigest()[:12]}.f32"
    if isinstance(target, Sublayer):
        return f"{target.part}-{target.layer}.f32"
    return f"layer-{target}.f32"
