"""Decoding that streams its rows to disk, so that memory does not grow with the corpus."""

import functools
import hashlib
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from hedgelens.backend.capture_targets import (
    SUBLAYER_PARTS,
    SUBLAYER_TENSORS,
    CaptureTarget,
    Sublayer,
    TokenScores,
    get_capture_file_name,
)
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import HookPoint, Output, Request, TargetSelector


def record_capture_targets(
    model: Model,
    requests: Sequence[Request],
    capture_targets: Sequence[CaptureTarget],
    output_directory: Path,
    on_tokens: Callable[[int], object],
    *,
    target_token_ids: Sequence[int] | TargetSelector | None = None,
    needs_logits: bool = True,
    hashed_layers: Sequence[int] = (),
) -> list[tuple[Output, int]]:
    """Decode `requests`, and write a float32 file per capture target to `output_directory`.

    Args:
        model: The loaded model.
        requests: The sequences to decode.
        capture_targets: What to write, one row per output token.
        output_directory: An existing directory.
        on_tokens: Called after each batch with the number of tokens that it decoded.
        target_token_ids: Those of a `TokenScores` target, as for `decode_requests`.
        needs_logits: If false, and there are no target token ids, the model stops
            after the highest captured layer, and all tokens must be forced.
        hashed_layers: Further layers whose activations are hashed, but not written.

    Returns:
        In request order, each output and the index of its first row in the files. An output holds
        a hash of each layer's activations instead of the activations.
    """
    layers = sorted(
        {*hashed_layers, *(target for target in capture_targets if isinstance(target, int))}
    )
    sublayers = [target for target in capture_targets if isinstance(target, Sublayer)]
    tensor_names = {name for sublayer in sublayers for name in _get_tensor_names(model, sublayer)}
    hook_points: list[HookPoint] = [*layers, *sorted(tensor_names)]
    highest_layer = max([*layers, *(sublayer.layer for sublayer in sublayers)], default=0)
    stop_layer = None if needs_logits or target_token_ids is not None else highest_layer
    results = []
    first_row = 0
    with ExitStack() as stack:
        files = {
            target: stack.enter_context(
                (output_directory / get_capture_file_name(target)).open("wb")
            )
            for target in capture_targets
        }
        outputs = decode_requests(
            model,
            requests,
            hook_points,
            target_token_ids=target_token_ids,
            stop_layer=stop_layer,
            reuses_prefix=True,
            on_tokens=on_tokens,
        )
        for output in outputs:
            for target, file in files.items():
                file.write(_build_rows(model, target, output).data)
            for layer in layers:
                output.activation_hashes[layer] = hashlib.sha256(
                    output.activations[layer].data
                ).hexdigest()[:20]
            output.activations.clear()
            results.append((output, first_row))
            first_row += len(output.tokens)
    return sorted(results, key=lambda result: result[0].index)


def _get_tensor_names(model: Model, sublayer: Sublayer) -> list[str]:
    templates = SUBLAYER_TENSORS[model.architecture][SUBLAYER_PARTS.index(sublayer.part)]
    return [name.format(layer=sublayer.layer, previous=sublayer.layer - 1) for name in templates]


def _build_rows(model: Model, target: CaptureTarget, output: Output) -> np.ndarray:
    if isinstance(target, TokenScores):
        columns = (
            output.log_probability,
            output.target_probability,
            output.is_target,
            output.entropy,
            output.margin,
        )
        shape = len(output.tokens), 2 * len(target.other_word_lists)
        other_columns = np.reshape(output.other_target_scores, shape)
        return np.column_stack([*columns, other_columns]).astype(np.float32)
    if isinstance(target, Sublayer):
        tensors = (output.activations[name] for name in _get_tensor_names(model, target))
        return functools.reduce(np.subtract, tensors)
    return output.activations[target]
