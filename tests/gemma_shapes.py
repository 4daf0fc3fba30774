"""Gemma-4's dimensions. PyTorch's environment imports this module too, so it has no dependency."""

from dataclasses import dataclass


@dataclass(frozen=True)
class GemmaShape:
    """The defaults are Gemma-4-26B-A4B's. `full_` dimensions are of the full-attention layers."""

    layer_count: int = 30
    width: int = 2816
    vocabulary_size: int = 262_144
    feed_forward_width: int = 2112
    expert_count: int = 128
    used_expert_count: int = 8
    expert_width: int = 704
    head_count: int = 16
    head_width: int = 256
    kv_head_count: int = 8
    full_head_width: int = 512
    full_kv_head_count: int = 2
    sliding_window: int = 1024

    @property
    def sliding_pattern(self):
        return [layer % 6 != 5 for layer in range(self.layer_count)]


SMALL_SHAPE = GemmaShape(
    layer_count=6,
    width=256,
    vocabulary_size=1024,
    feed_forward_width=256,
    expert_count=4,
    used_expert_count=4,  # all, so that rounding cannot change which are selected
    expert_width=64,
    head_count=8,
    kv_head_count=4,
    full_kv_head_count=1,
    sliding_window=16,
)
