"""The most probable tokens at each position of a response, from the logits or the logit lens."""

import ctypes
import functools
from dataclasses import replace

import numpy as np
import pandas as pd

from hedgelens.inference.activation_patching import build_replacement_edits
from hedgelens.inference.corpus import Corpus
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.backend.decoder import decode_in_order
lazy from hedgelens.backend.sampling import Distribution

_COLUMN_TYPES = {"position": int, "rank": int, "token": int, "piece": object, "probability": float}


def compute_top_tokens(corpus: Corpus, index: int, count: int, layer: int | None) -> pd.DataFrame:
    """Return a row for each of the `count` most probable tokens at each position of a response.

    With a `layer`, its output replaces that of the last layer, so the model's own final norm and
    output matrix decode it: the logit lens.

    Returns:
        The columns `position` (from 1), `rank` (from 1), `token`, `piece` and `probability`.
    """
    with corpus.model_handle.load() as model:
        chat = ChatTokenizer(model)
        request = corpus.build_replay_request(chat, index)
        if layer is not None:
            [captured] = decode_in_order(model, [request], [layer], stop_layer=layer)
            lens_edits = build_replacement_edits(model.layer_count - 1, captured.activations[layer])
            request = replace(request, edits=lens_edits)
        select_tokens = functools.partial(_select_top_tokens, count=count)
        [output] = decode_in_order(model, [request], summarize_logits=select_tokens)
        rows = [
            (position, rank, token_id, chat.vocabulary.get_piece(token_id), probability)
            for position, top_tokens in enumerate(output.logit_summaries, 1)
            for rank, (token_id, probability) in enumerate(top_tokens, 1)
        ]
    return pd.DataFrame(rows, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)


def _select_top_tokens(logits: np.ndarray, count: int) -> list[tuple[int, float]]:
    """Return the ids and probabilities of the `count` highest logits. Ties go to the lower id."""
    count = min(count, len(logits))
    candidate_ids = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    top_ids = candidate_ids[np.argsort(-logits[candidate_ids], stable=True)[:count]]
    distribution = Distribution(logits)
    return [
        (token_id, distribution.sum_probabilities((ctypes.c_int64 * 1)(token_id)))
        for token_id in top_ids.tolist()
    ]
