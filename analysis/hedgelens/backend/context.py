"""A llama.cpp context: a KV cache shared by numbered slots, decoded one batch at a time."""

import contextlib
import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np

from hedgelens.backend.activation_hook import ActivationHook, LayerOperations
from hedgelens.backend.bindings import limit_barrier_spinning, llama_cpp
from hedgelens.backend.exactness import count_fallbacks, may_be_exact
from hedgelens.backend.loaded_model import Model, pop_logged_error
from hedgelens.backend.requests import HookPoint
from hedgelens.backend.row_edits import NO_EDITS, Operation, RowEdits
from hedgelens.errors import HedgelensError, InputError
from hedgelens.threads import get_thread_count

MAX_BATCH_ROWS = 256  # also llama.cpp's limit on sequences


class BatchRow(NamedTuple):
    slot: int
    position: int  # zero-based, in the whole sequence including the prompt
    token: int
    edits: RowEdits = NO_EDITS

    @property
    def input_id(self) -> int:
        """An id of the token and the edits. After equal prefixes, equal ids give equal results."""
        return self.edits.id << 32 | self.token


class Context:
    """A KV cache of `cell_count` cells for `slot_count` sequences, with an activation hook.

    With a `stop_layer`, later layers may be skipped and no logits are returned.

    Either all rows of a batch are flagged for output or none is. Some layers keep only the flagged
    rows, and some pad those with duplicates, so the rows of a mixed batch would be ambiguous.
    """

    def __init__(
        self, model: Model, slot_count: int, cell_count: int, stop_layer: int | None = None
    ) -> None:
        self._model = model
        self._has_logits = stop_layer is None
        self._final_layer = model.layer_count - 1 if stop_layer is None else stop_layer
        if model.placement.gpu_layer_count:
            stop_layer = None  # a graph that is split across devices cannot be aborted
        self._hook = ActivationHook(model.width, stop_layer)
        shared_kv_layers = model.get_metadata(f"{model.architecture}.attention.shared_kv_layers")
        self._has_shared_kv = has_shared_kv = shared_kv_layers not in ("", "0")
        self._needs_outputs = stop_layer in (None, model.layer_count - 1) or has_shared_kv
        self._suppressed_tokens = model.get_suppressed_tokens()
        self.is_exact = may_be_exact(model)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = max(cell_count, MAX_BATCH_ROWS)
        params.n_batch = params.n_ubatch = MAX_BATCH_ROWS
        params.n_seq_max = slot_count
        params.n_threads = params.n_threads_batch = get_thread_count()
        params.kv_unified = params.swa_full = True
        self._hook.install_callback(params)
        handle = llama_cpp.llama_init_from_model(model.handle, params)
        if not handle:
            raise model.create_memory_error(f"a batch of {cell_count} tokens", pop_logged_error())
        self._handle = handle
        memory = llama_cpp.llama_get_memory(handle)
        assert memory is not None
        self._memory = memory
        self._batch = llama_cpp.llama_batch_init(MAX_BATCH_ROWS, 0, 1)
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._exit_stack.enter_context(limit_barrier_spinning())
        return self

    def __exit__(self, *_: object) -> None:
        llama_cpp.llama_batch_free(self._batch)
        llama_cpp.llama_free(self._handle)
        self._exit_stack.close()

    def truncate_slot(self, slot: int, length: int) -> None:
        """Remove the cells of `slot` from position `length` on."""
        llama_cpp.llama_memory_seq_rm(self._memory, slot, length, -1)

    def share_cells(self, source_slot: int, target_slot: int, start: int, stop: int) -> None:
        """Let `target_slot` attend to positions `[start, stop)` of `source_slot`, with no copy."""
        llama_cpp.llama_memory_seq_cp(self._memory, source_slot, target_slot, start, stop)

    def save_slot(self, slot: int) -> ctypes.Array:
        """Return a copy of the cells of `slot`."""
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._handle, slot))()
        llama_cpp.llama_state_seq_get_data(self._handle, state, len(state), slot)
        return state

    def load_slot(self, slot: int, state: ctypes.Array) -> bool:
        """Put a `state` from `save_slot` into `slot`, and return whether llama.cpp accepted it."""
        return llama_cpp.llama_state_seq_set_data(self._handle, state, len(state), slot) > 0

    def has_first_position(self, slot: int) -> bool:
        """Return False once llama.cpp has evicted cells outside the sliding window of `slot`."""
        return llama_cpp.llama_memory_seq_pos_min(self._memory, slot) == 0

    def prefill_rows(self, rows: Sequence[BatchRow]) -> None:
        """Add `rows` to the KV cache, with their edits, without capturing anything."""
        # No KV cell that is read depends on the final layer's output.
        operations = _group_operations(rows, self._final_layer - 1)
        self._run_hooked_batch(rows, (), operations, bool(operations) and self._has_shared_kv)

    def forward(
        self, rows: Sequence[BatchRow], hook_points: Sequence[HookPoint]
    ) -> tuple[np.ndarray | None, dict[HookPoint, np.ndarray]]:
        """Decode `rows`, with their edits.

        Returns:
            The logits, shape `(row_count, vocabulary_size)` and valid until the next batch, or
            `None` with a `stop_layer`; and activations by hook point, shape `(row_count, width)`.
        """
        operations = _group_operations(rows, self._final_layer)
        activations = self._run_hooked_batch(rows, hook_points, operations, self._needs_outputs)
        if not self._has_logits:
            return None, activations
        shape = len(rows), self._model.vocabulary_size
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._handle), shape)
        logits[:, self._suppressed_tokens] = -np.inf
        return logits, activations

    def _run_hooked_batch(
        self,
        rows: Sequence[BatchRow],
        hook_points: Sequence[HookPoint],
        operations: LayerOperations,
        output: bool,
    ) -> dict[HookPoint, np.ndarray]:
        self._hook.prepare_batch(hook_points, len(rows), operations)
        self._decode_batch(rows, output)
        activations = self._hook.collect_activations()
        if activations is None:
            raise InputError(
                f"The {self._model.architecture} architecture does not produce one activation "
                "vector per token and layer, so it cannot be probed."
            )
        return activations

    def _decode_batch(self, rows: Sequence[BatchRow], output: bool) -> None:
        batch = self._batch
        batch.n_tokens = len(rows)
        for index, row in enumerate(rows):
            batch.token[index] = row.token
            batch.pos[index] = row.position
            batch.logits[index] = output
            batch.n_seq_id[index] = 1
            batch.seq_id[index][0] = row.slot
        previous_fallback_count = count_fallbacks()
        if status := llama_cpp.llama_decode(self._handle, batch):
            raise HedgelensError(f"llama_decode failed with status {status}: {pop_logged_error()}")
        if count_fallbacks() != previous_fallback_count:
            self.is_exact = False


def _group_operations(rows: Sequence[BatchRow], max_layer: int) -> LayerOperations:
    """Return the operations of `rows` on the layers up to `max_layer`."""
    grouped: dict[int, list[tuple[int, Operation]]] = {}
    for row_index, row in enumerate(rows):
        for layer, operations in row.edits.operations_by_layer.items():
            if layer <= max_layer:
                grouped.setdefault(layer, []).extend((row_index, item) for item in operations)
    return grouped
