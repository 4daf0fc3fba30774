"""The tokens in each slot of the KV cache, so that a shared prefix is computed once."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from hedgelens.backend.context import MAX_BATCH_ROWS, BatchRow, Context
from hedgelens.backend.row_edits import EditSchedule

_MIN_EARLY_PREFILL_TOKENS = 8  # sharing this many queued tokens justifies an extra batch
_EMPTY = -1  # matches no input id


def split_into_batches(
    rows: Sequence[BatchRow], one_slot_per_batch: bool
) -> Iterator[Sequence[BatchRow]]:
    """Yield `rows` in order, in batches of at most `MAX_BATCH_ROWS`."""
    groups = itertools.groupby(rows, lambda row: row.slot if one_slot_per_batch else None)
    for _, group in groups:
        yield from itertools.batched(group, MAX_BATCH_ROWS, strict=False)


class PrefixCache:
    """Tracks `slot_count` slots of `context`, each of at most `max_length` tokens.

    A finished slot keeps its cells until it is reassigned, so that a later prompt can share them.
    Cells are shared only between prefixes with the same tokens and the same edits.
    """

    def __init__(
        self, context: Context, slot_count: int, max_length: int, is_recurrent: bool
    ) -> None:
        self._context = context
        self._is_recurrent = is_recurrent
        self._input_ids = np.full((slot_count, max_length + 1), _EMPTY, np.int64)
        self._computed_lengths = np.zeros(slot_count, int)
        self._queued_rows: list[BatchRow] = []

    def assign_prefix(self, slot: int, prefix: Sequence[int], schedule: EditSchedule) -> None:
        """Make `slot` hold exactly `prefix`, at the latest after the next `flush_queue`.

        The last token of `prefix` has anchor -1 in `schedule`.
        """

        def build_row(position: int) -> BatchRow:
            edits = schedule.get_row_edits(position - len(prefix))
            return BatchRow(slot, position, prefix[position], edits)

        input_ids = np.array(prefix, np.int64)
        for anchor in schedule.edits_by_anchor:
            if anchor < 0:
                input_ids[anchor] = build_row(len(prefix) + anchor).input_id
        source_slot, shared_length = self._find_longest_match(input_ids)
        self._context.truncate_slot(slot, shared_length if source_slot == slot else 0)
        if shared_length and source_slot != slot:
            self._context.share_cells(source_slot, slot, 0, shared_length)
        self._input_ids[slot] = _EMPTY
        self._input_ids[slot, : len(prefix)] = input_ids
        self._computed_lengths[slot] = shared_length
        self._queued_rows += map(build_row, range(shared_length, len(prefix)))

    def adopt_cells(self, slot: int, token_ids: Sequence[int]) -> None:
        """Record that `slot` starts with the cells of unedited `token_ids`, and drop the rest."""
        self._context.truncate_slot(slot, len(token_ids))
        self._input_ids[slot, : len(token_ids)] = token_ids
        self._computed_lengths[slot] = len(token_ids)

    def get_unedited_tokens(self, slot: int) -> list[int]:
        """Return the tokens that `slot` has computed, up to its first edited row."""
        input_ids = self._input_ids[slot, : self._computed_lengths[slot]].tolist()
        return list(itertools.takewhile(lambda input_id: input_id < 2**32, input_ids))

    def flush_queue(self) -> None:
        """Prefill all queued rows."""
        for batch in split_into_batches(self._queued_rows, one_slot_per_batch=self._is_recurrent):
            self._context.prefill_rows(batch)
        for row in self._queued_rows:
            self._computed_lengths[row.slot] = row.position + 1
        self._queued_rows.clear()

    def record_row(self, row: BatchRow) -> None:
        """Record a computed `row`."""
        self._input_ids[row.slot, row.position] = row.input_id
        self._computed_lengths[row.slot] = row.position + 1

    def get_prefix_key(self, row: BatchRow) -> bytes:
        """Return a hashable key of the tokens and edits that precede `row` in its slot."""
        return self._input_ids[row.slot, : row.position].tobytes()

    def _find_longest_match(self, input_ids: np.ndarray) -> tuple[int, int]:
        """Return the slot that has computed most of `input_ids`, and the shareable length."""
        if self._is_recurrent:
            return 0, 0
        is_equal = self._input_ids[:, : len(input_ids)] == input_ids
        match_lengths = np.logical_and.accumulate(is_equal, axis=1).sum(axis=1)
        computed_length = np.minimum(match_lengths, self._computed_lengths).max()
        if match_lengths.max() - computed_length >= _MIN_EARLY_PREFILL_TOKENS:
            self.flush_queue()
        shareable_lengths = np.minimum(match_lengths, self._computed_lengths)
        source_slot = int(shareable_lengths.argmax())
        if not self._context.has_first_position(source_slot):
            return source_slot, 0
        return source_slot, int(shareable_lengths[source_slot])
