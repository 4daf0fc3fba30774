"""Compiling a request's edits to the operations that the activation hook applies to each row."""

import enum
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hedgelens.backend.requests import Ablation, AnyEdit, Edit


class OperationKind(enum.IntEnum):
    """Mirrors `enum operation_kind` in `native/activation_hook.c`."""

    ADD = 0
    REPLACE = 1
    PROJECT_OUT = 2


class Operation(NamedTuple):
    kind: OperationKind
    vector: np.ndarray  # contiguous float32, shape (width,)


class RowEdits(NamedTuple):
    """The edits of one row. Within one `EditCompiler`, equal ids imply equal operations."""

    id: int
    operations_by_layer: dict[int, list[Operation]]


NO_EDITS = RowEdits(0, {})


class EditSchedule(NamedTuple):
    """The edits of each row of one request."""

    edits_by_anchor: dict[int, RowEdits]
    response_edits: RowEdits  # for the other anchors from 0 on

    def get_row_edits(self, anchor: int) -> RowEdits:
        """Return the edits of the row at `anchor`."""
        return self.edits_by_anchor.get(anchor, self.response_edits if anchor >= 0 else NO_EDITS)


class EditCompiler:
    """Compiles the edits of the requests that share a KV cache."""

    def __init__(self) -> None:
        self._ids_by_signature: dict[tuple, int] = {(): NO_EDITS.id}

    def compile_schedule(self, edits: Sequence[AnyEdit]) -> EditSchedule:
        """Return the schedule of `edits`. Those of one row and layer apply in the given order."""
        signatures = [(edit.layer, _get_operation_kind(edit), edit.vector_hash) for edit in edits]

        @functools.cache
        def compile_row(indices: tuple[int, ...]) -> RowEdits:
            signature = tuple(signatures[index] for index in indices)
            edits_id = self._ids_by_signature.setdefault(signature, len(self._ids_by_signature))
            return RowEdits(edits_id, _build_operations([edits[index] for index in indices]))

        response_indices = [index for index, edit in enumerate(edits) if edit.anchors is None]
        indices_by_anchor: dict[int, set[int]] = {}
        for index, edit in enumerate(edits):
            for anchor in edit.anchors or ():
                initial_indices = set(response_indices if anchor >= 0 else ())
                indices_by_anchor.setdefault(anchor, initial_indices).add(index)
        edits_by_anchor = {
            anchor: compile_row(tuple(sorted(indices)))
            for anchor, indices in indices_by_anchor.items()
        }
        return EditSchedule(edits_by_anchor, compile_row(tuple(response_indices)))


def _get_operation_kind(edit: AnyEdit) -> OperationKind:
    if isinstance(edit, Ablation):
        return OperationKind.PROJECT_OUT
    if isinstance(edit, Edit) and edit.replaces:
        return OperationKind.REPLACE
    return OperationKind.ADD


def _build_operations(edits: Sequence[AnyEdit]) -> dict[int, list[Operation]]:
    """Return the operations of one row by layer.

    Consecutive additions are summed before they are applied. Stored rollouts have that rounding.
    """
    operations_by_layer: dict[int, list[Operation]] = {}
    for edit in edits:
        operations = operations_by_layer.setdefault(edit.layer, [])
        kind, vector = _get_operation_kind(edit), edit.vector
        is_after_constant = operations and operations[-1].kind != OperationKind.PROJECT_OUT
        if kind == OperationKind.ADD and is_after_constant:
            kind, previous_vector = operations.pop()
            vector = previous_vector + vector
        operations.append(Operation(kind, np.ascontiguousarray(vector, np.float32)))
    return operations_by_layer
