"""Activation patching between two prompts of a corpus, one layer and position at a time."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hedgelens.backend.edits import shift_edits
from hedgelens.backend.requests import Request
from hedgelens.errors import InputError
from hedgelens.inference.activation_patching import build_replacement_edits
from hedgelens.inference.corpus import Corpus
from hedgelens.progress import track_token_progress
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.backend.decoder import decode_in_order
lazy from hedgelens.backend.loaded_model import Model
lazy from hedgelens.backend.vocabulary import Vocabulary

_PLACEHOLDER_TOKEN_ID = 0  # forced last, to get the logits before it; it is never read


@dataclass(frozen=True)
class PatchingGrid:
    """The logit differences of all single patches.

    Attributes:
        cells: A row per `layer` and `position` (from 0), with its `logit_difference`.
        source_difference: The logit difference of the source prompt.
        target_difference: The logit difference of the target prompt without a patch.
        source_pieces: The bytes of the source's token at each position.
        target_pieces: The bytes of the target's token at each position.
        compared_pieces: The bytes of the two tokens whose logits are compared.
    """

    cells: pd.DataFrame
    source_difference: float
    target_difference: float
    source_pieces: list[bytes]
    target_pieces: list[bytes]
    compared_pieces: list[bytes]


def compute_patching_grid(
    corpus: Corpus,
    source_index: int,
    target_index: int,
    tokens: tuple[str | int, str | int],
    forced: str | tuple[int, ...] = (),
) -> PatchingGrid:
    """Replace each activation of the target prompt by the source's, and compare two logits.

    Args:
        corpus: The prompts. Each is read with its own edits, and a patch applies after those.
        source_index: The index of the prompt that supplies the activations.
        target_index: The index of the prompt that is patched.
        tokens: The texts or ids of two next tokens. The second logit is subtracted from the first.
        forced: Text or token ids that follow both prompts. Their positions are patched too.

    Raises:
        InputError: If the prompts differ in length, or `tokens` are not two distinct tokens.
    """
    with corpus.model_handle.load() as model:
        chat = ChatTokenizer(model)
        first_id, second_id = (_resolve_token(model, chat.vocabulary, token) for token in tokens)
        if first_id == second_id:
            raise InputError(f"`tokens` has token {first_id} twice; expected two distinct tokens.")
        source, target = (
            _build_request(corpus, chat, index, forced) for index in (source_index, target_index)
        )
        if len(source.prompt) != len(target.prompt):
            raise InputError(
                f"Prompt {source.name} has {len(source.prompt)} tokens and prompt {target.name} "
                f"has {len(target.prompt)}; expected equal lengths, so that positions correspond."
            )
        patched_requests = dict(_build_patched_requests(model, source, target))
        requests = [target, *patched_requests.values(), source]
        with track_token_progress("Patching", len(requests)) as on_tokens:
            outputs = decode_in_order(
                model,
                requests,
                summarize_logits=lambda logits: float(logits[first_id] - logits[second_id]),
                on_tokens=on_tokens,
            )
        target_difference, *patched_differences, source_difference = (
            output.logit_summaries[0] for output in outputs
        )
        differences = np.full((model.layer_count, len(target.prompt)), target_difference)
        for cell, difference in zip(patched_requests, patched_differences, strict=True):
            differences[cell] = difference
        layers, positions = np.indices(differences.shape).reshape(2, -1)
        columns = {"layer": layers, "position": positions, "logit_difference": differences.ravel()}
        get_piece = chat.vocabulary.get_piece
        return PatchingGrid(
            pd.DataFrame(columns),
            source_difference,
            target_difference,
            list(map(get_piece, source.prompt)),
            list(map(get_piece, target.prompt)),
            [get_piece(first_id), get_piece(second_id)],
        )


def _resolve_token(model: Model, vocabulary: Vocabulary, token: str | int) -> int:
    token_ids = vocabulary.tokenize_continuation(token) if isinstance(token, str) else [token]
    if len(token_ids) != 1:
        texts = list(map(vocabulary.get_text, token_ids))
        raise InputError(
            f"`tokens` has {token!r}, which is the tokens {texts}; expected one token."
        )
    [token_id] = token_ids
    if not 0 <= token_id < vocabulary.size or token_id in model.get_suppressed_tokens():
        raise InputError(
            f"`tokens` has token id {token_id}, which the model cannot generate; expected an "
            f"unsuppressed id from 0 to {vocabulary.size - 1}."
        )
    return token_id


def _build_request(
    corpus: Corpus, chat: ChatTokenizer, index: int, forced: str | tuple[int, ...]
) -> Request:
    """Return the request for the logits after prompt `index` and `forced`."""
    forced_ids = (
        chat.vocabulary.tokenize_continuation(forced) if isinstance(forced, str) else forced
    )
    response_request = corpus.build_replay_request(chat, index)
    token_ids = [*response_request.prompt, *forced_ids]
    edits = corpus.shift_edits(index, len(token_ids), 1)
    return Request(response_request.name, token_ids, [_PLACEHOLDER_TOKEN_ID], edits=edits)


def _build_patched_requests(
    model: Model, source: Request, target: Request
) -> Iterator[tuple[tuple[int, int], Request]]:
    """Yield the layer, position and request of each patch that can change the logits.

    The last position comes first, so that each request finds its unpatched prefix in the KV cache.
    """
    last_layer, last_position = model.layer_count - 1, len(target.prompt) - 1
    layers = range(model.layer_count)
    capture_requests = [
        Request(
            request.name,
            request.prompt[:1],
            [*request.prompt[1:], *request.forced_tokens],
            edits=shift_edits(request.edits, -last_position, last_position + 1),
        )
        for request in (source, target)
    ]
    source_output, target_output = decode_in_order(
        model, capture_requests, layers, stop_layer=last_layer
    )
    for position in range(last_position, -1, -1):
        for layer in layers:
            rows = source_output.activations[layer][position : position + 1]
            is_read = layer < last_layer or position == last_position
            if is_read and (rows != target_output.activations[layer][position]).any():
                patch = build_replacement_edits(layer, rows, position - last_position)
                yield (layer, position), replace(target, edits=[*target.edits, *patch])
