"""The part of the job that every model run uses: batching, prefix sharing and row storage."""

from collections.abc import Iterator
from typing import Any
from unittest import mock

import numpy as np

from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.cache import mapped_arrays
from hedgelens.inference.behaviour.workspace import Workspace, list_outputs


def run_decoder(workspace: Workspace) -> Iterator[Any]:
    """Decode requests that share prefixes, reuse slots and span batches."""
    prefix = [(7 * index) % 251 for index in range(270)]
    requests = [
        Request("long", prefix, max_tokens=3),
        Request("shared", [*prefix[:40], 5, 6], [9, 8, 7], 4, 0.7, 1),
        *(Request("sample", prefix[:11], [], 12, 1.0, seed) for seed in range(5)),
        Request("forced", [3], prefix[5:]),
        Request("empty", prefix[:3]),
        Request("single", [4], [5]),
        Request("cold", prefix[:2], [], 3, 1e-35, 2),
        Request("stopped", prefix[:12], [1], 9, 1.5, 3, should_stop=lambda ids: len(ids) == 4),
        Request("shorter", prefix[:39], [2, 2]),
        Request("longer", [*prefix[:39], 2, 2, 6], [7, 1]),
    ]
    forced_requests = [request for request in requests if not request.max_tokens]
    with Model(workspace.convert_model(workspace.shared_model_directory)) as model:
        yield model.layer_count, model.width, model.vocabulary_size, model.context_length
        yield from list_outputs(model, requests, [0, 2], target_token_ids=[64, 257])
        yield from list_outputs(
            model, requests[1:], [1], target_token_ids=lambda ids: tuple(set(ids)), max_slot_count=3
        )
        yield from list_outputs(model, [])
        for layer in range(model.layer_count):
            yield from list_outputs(model, forced_requests, [layer], stop_layer=layer)
        model.is_recurrent = True  # only selects a schedule, which any model can run
        yield from list_outputs(model, requests[1:], [1], max_slot_count=4)
    yield from select_mapped_rows(workspace)


def select_mapped_rows(workspace: Workspace) -> Iterator[Any]:
    """Index a matrix that is treated as too large for memory."""
    values = np.arange(18_000, dtype=np.float32).reshape(-1, 2)
    directory = workspace.create_path()
    yield mapped_arrays.wrap_mapped_array(values, directory)[:3]
    with mock.patch.object(mapped_arrays, "MIN_MAPPED_BYTES", 1000):
        matrix = mapped_arrays.allocate_zeros(values.shape, directory)
        matrix[:] = values
        mask = np.arange(len(values)) % 3 != 1
        for index in (mask, np.array([5, 2, 2]), np.array([[1], [0]]), slice(3, 9)):
            yield np.asarray(matrix[index])
        yield np.asarray(matrix.view()[mask]), matrix + 1, matrix.max()
        yield mapped_arrays.wrap_mapped_array(values.astype(np.float64), directory)
