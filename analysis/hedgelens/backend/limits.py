"""Request validation and batch sizing. llama.cpp would abort on the input that is rejected here."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from hedgelens.backend.context import MAX_BATCH_ROWS
from hedgelens.backend.devices import Placement
from hedgelens.backend.edits import check_edits
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.errors import InputError

MAX_CELLS = 32_768  # unless the whole model is in dedicated GPU memory
_MAX_RECURRENT_SLOTS = 16
_MAX_REPLAY_ROWS = 8 * MAX_BATCH_ROWS  # in a replay, a few sequences already fill each batch


def check_layers(model: Model, layers: Iterable[int]) -> None:
    """Raise `InputError` unless `model` has all of `layers`."""
    for layer in layers:
        if not 0 <= layer < model.layer_count:
            raise InputError(
                f"Layer {layer} is out of range: this model has layers 0 to "
                f"{model.layer_count - 1}."
            )


def check_request(model: Model, request: Request) -> None:
    """Raise `InputError` unless `model` can decode `request`."""
    name = request.name
    prompt_length = len(request.prompt)
    if not prompt_length:
        raise InputError(f"Prompt {name} has no tokens.")
    if prompt_length + request.max_output_length > model.context_length:
        raise InputError(
            f"Prompt {name} is too long: {prompt_length} prompt tokens and "
            f"{request.max_output_length} response tokens exceed the model's context length of "
            f"{model.context_length}."
        )
    tokens = [*request.prompt, *request.forced_tokens]
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < model.vocabulary_size:
            raise InputError(
                f"Prompt {name} has token id {token}, which is outside the vocabulary; "
                f"expected 0 to {model.vocabulary_size - 1}."
            )
    if request.max_tokens < 0:
        raise InputError(
            f"`max_tokens` for prompt {name} is {request.max_tokens}; expected 0 or more."
        )
    if not 0 <= request.temperature < math.inf:
        raise InputError(
            f"`temperature` for prompt {name} is {request.temperature}; expected a finite "
            "number, 0 or more."
        )
    check_layers(model, {edit.layer for edit in request.edits})
    check_edits(request, model.width)


def get_max_cell_count(placement: Placement) -> float:
    """Return the limit on KV cells that applies beside `placement.max_kv_bytes`."""
    return MAX_CELLS if placement.main_memory_fraction else math.inf


def plan_slots(model: Model, requests: Sequence[Request], hook_point_count: int) -> tuple[int, int]:
    """Return how many `requests` to decode at once, and the most KV cells that so many can need."""
    output_lengths = np.array([request.max_output_length for request in requests])
    total_lengths = output_lengths + [len(request.prompt) for request in requests]
    sorted_output_lengths = np.sort(output_lengths)[::-1]
    # Element i of these arrays is the worst case for i + 1 slots.
    cell_counts = np.sort(total_lengths)[::-1].cumsum()
    row_counts = sorted_output_lengths.cumsum()
    is_within_limits = cell_counts <= get_max_cell_count(model.placement)
    is_within_limits &= cell_counts * model.shape.kv_bytes_per_token <= model.placement.max_kv_bytes
    activation_bytes = row_counts * hook_point_count * model.width * 4
    is_within_limits &= activation_bytes <= model.placement.max_activation_bytes
    if not any(request.max_tokens for request in requests):
        is_within_limits &= row_counts - sorted_output_lengths < _MAX_REPLAY_ROWS
    slot_limit = _MAX_RECURRENT_SLOTS if model.is_recurrent else MAX_BATCH_ROWS
    max_slot_count = int(np.clip(is_within_limits.sum(), 1, slot_limit))
    # Divide the requests evenly, so that the last round is not nearly empty.
    round_count = math.ceil(len(requests) / max_slot_count)
    slot_count = math.ceil(len(requests) / round_count)
    return slot_count, int(cell_counts[slot_count - 1])
