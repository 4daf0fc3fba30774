"""A copy of one sequence's KV cells, which a loaded model keeps for its next call.

Only cells from exact kernels are kept. They equal what a prefill would compute, bit for bit, so no
result depends on an earlier call.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

from hedgelens.backend.context import Context
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.prefix_cache import PrefixCache

_MAX_SAVED_BYTES = 2.5e8
_MEMO_KEY = "saved prefix"
_SLOT = 0


class SavedPrefix(NamedTuple):
    """The unedited `token_ids` of a sequence, and llama.cpp's `state` after them."""

    token_ids: list[int]
    state: ctypes.Array

    def count_shared_tokens(self, token_ids: Sequence[int]) -> int:
        """Return the length of the common prefix with `token_ids`."""
        for index, (saved_id, token_id) in enumerate(zip(self.token_ids, token_ids, strict=False)):
            if saved_id != token_id:
                return index
        return min(len(self.token_ids), len(token_ids))


def find_saved_prefix(model: Model, prefix: Sequence[int]) -> SavedPrefix | None:
    """Return the sequence that `model` has saved, if it starts as `prefix` does."""
    saved = model.memo.get(_MEMO_KEY)
    return saved if saved and saved.count_shared_tokens(prefix) else None


def restore_prefix(
    saved: SavedPrefix, prefix: Sequence[int], context: Context, prefix_cache: PrefixCache
) -> None:
    """Put the cells that `saved` shares with `prefix` into the empty `context`.

    `context` must have room for all of `saved`.
    """
    if context.load_slot(_SLOT, saved.state):
        prefix_cache.adopt_cells(_SLOT, prefix[: saved.count_shared_tokens(prefix)])


def save_prefix(
    model: Model, prefix: Sequence[int], context: Context, prefix_cache: PrefixCache
) -> None:
    """Save a finished sequence of `context`, unless the saved one holds all of `prefix`."""
    saved = find_saved_prefix(model, prefix)
    if saved and saved.count_shared_tokens(prefix) == len(prefix):
        return
    token_ids = prefix_cache.get_unedited_tokens(_SLOT)
    is_small = len(token_ids) * model.shape.kv_bytes_per_token <= _MAX_SAVED_BYTES
    if token_ids and is_small and context.is_exact and not model.is_recurrent:
        context.truncate_slot(_SLOT, len(token_ids))
        if context.has_first_position(_SLOT):
            model.memo[_MEMO_KEY] = SavedPrefix(token_ids, context.save_slot(_SLOT))
