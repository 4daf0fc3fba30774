"""Activation patching between two prompts that are followed by the same forced prefix."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.backend.requests import Edit, Output, Request
from hedgelens.cache.deferred import list_stored_inputs
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.stages import Input
from hedgelens.datasets.conversations import Messages
from hedgelens.errors import InputError
from hedgelens.inference.code_keys import Part
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.target_tokens import TargetTokens, describe_unscorable_words
from hedgelens.progress import track_token_progress
lazy from hedgelens.backend.chat_tokenizer import ChatTokenizer
lazy from hedgelens.backend.decoder import decode_in_order

PAIRS_PER_BATCH = 12
_MIN_TARGET_PROBABILITY = 1e-30
_MIN_COMPLEMENT_PROBABILITY = 1e-7
_UNPATCHED = -1
_COLUMN_TYPES = {"pair": int, "recipient": int, "arm": int, "log_odds": float}

type _Decode = Callable[[list[Request], Sequence[int]], list[Output]]


@dataclass(frozen=True)
class PatchSpec:
    """Which of the recipient's activations are replaced by the donor's.

    Attributes:
        offset: Anchors at least this many tokens before the word choice are patched.
        band: The patched layers, as fractions of the model's depth. Other layers are clamped to
            the recipient's unpatched activations, so the patch cannot propagate to them.
        is_self_patch: Whether the recipient is its own donor, as a control.
    """

    offset: int
    band: tuple[float, float] = (0.0, 1.0)
    is_self_patch: bool = False


@dataclass(frozen=True)
class PromptPair:
    """Two prompts, the text or token ids forced after both, and the patches to apply."""

    prompts: tuple[Messages, Messages]
    forced_prefix: str | tuple[int, ...]
    patches: tuple[PatchSpec, ...]


@dataclass(frozen=True)
class WordChoice:
    """A choice of any of `words` over `alternative`, or over all other tokens if that is None."""

    words: tuple[str, ...]
    alternative: str | None = None


class PatchedRuns(Input[pd.DataFrame]):
    """The log odds of `choice` in each unpatched and patched run of some prompt pairs.

    Every token is forced, so nothing is stored here: a stage stores what it needs. `build_pairs` is
    called on first use, and `dependencies` are the inputs that it loads.
    """

    def __init__(
        self,
        name: str,
        model_handle: ModelHandle,
        choice: WordChoice,
        build_pairs: Callable[[], Sequence[PromptPair]],
        *,
        dependencies: Sequence[Input] = (),
    ) -> None:
        self.name, self._model_handle, self._choice = name, model_handle, choice
        self._build_pairs, self._dependencies = build_pairs, dependencies

    @cached_property
    def _pairs(self) -> Sequence[PromptPair]:
        return self._build_pairs()

    def list_inputs(self) -> list[Input]:
        return list_stored_inputs(self._dependencies)

    def list_stored_inputs(self) -> list[Input]:
        return self.list_inputs()

    def get_identity(self) -> dict[str, Any]:
        pairs_hash = hash_json([asdict(self._choice), *map(asdict, self._pairs)])
        return {
            "behaviour": self._model_handle.get_run_keys([Part.PATCHING, Part.EDITS, Part.SCORES]),
            "model": self._model_handle.identity,
            "pairs": pairs_hash,
        }

    def load(self) -> pd.DataFrame:
        """Run the model, and return a row per run.

        The columns are `pair`, `recipient` (0 or 1), `arm` (an index into the pair's `patches`, or
        -1 for the unpatched run) and `log_odds`. A pair is omitted if its prompts differ in token
        count, or if its forced prefix is too short for the offset of one of its patches.

        Raises:
            InputError: If a word of `choice` cannot be scored with the model's vocabulary.
        """
        rows = []
        with self._model_handle.load() as model:
            chat = ChatTokenizer(model)
            target_tokens = TargetTokens(chat.vocabulary, self._choice.words)
            if words := target_tokens.unscorable_words:
                reason = describe_unscorable_words(words, self._model_handle.name)
                raise InputError(f"{self.name}: {reason}.")
            pair_requests = list(self._build_requests(chat))
            token_count = sum(
                len(request.forced_tokens) * (1 + len(self._pairs[pair_index].patches))
                for pair_index, requests in pair_requests
                for request in requests
            )
            with track_token_progress(self.name, token_count) as on_tokens:

                def decode(requests: list[Request], layers: Sequence[int]) -> list[Output]:
                    return decode_in_order(
                        model,
                        requests,
                        layers,
                        target_token_ids=target_tokens.select,
                        on_tokens=on_tokens,
                    )

                for batch in itertools.batched(pair_requests, PAIRS_PER_BATCH, strict=False):
                    rows += self._run_batch(batch, decode, model.layer_count)
        return pd.DataFrame(rows, columns=list(_COLUMN_TYPES)).astype(_COLUMN_TYPES)

    def _build_requests(self, chat: ChatTokenizer) -> Iterator[tuple[int, list[Request]]]:
        """Yield the index and the two unpatched requests of each usable pair."""
        final_token_id = chat.vocabulary.tokenize_continuation(self._choice.alternative or ".")[0]
        for index, pair in enumerate(self._pairs):
            prompt_ids = [chat.get_prompt_ids(messages) for messages in pair.prompts]
            if isinstance(pair.forced_prefix, str):
                prefix_ids = list(chat.vocabulary.tokenize_continuation(pair.forced_prefix))
            else:
                prefix_ids = list(pair.forced_prefix)
            forced_ids = [*prefix_ids, final_token_id]
            has_equal_lengths = len(prompt_ids[0]) == len(prompt_ids[1])
            offsets_fit = all(patch.offset <= len(forced_ids) for patch in pair.patches)
            if has_equal_lengths and offsets_fit:
                yield index, [Request(f"pair {index}", ids, forced_ids) for ids in prompt_ids]

    def _run_batch(
        self, batch: Sequence[tuple[int, list[Request]]], decode: _Decode, layer_count: int
    ) -> list[tuple[int, int, int, float]]:
        """Return the rows of the unpatched runs of `batch`, and then those of its patched runs."""
        unpatched_requests = [request for _, requests in batch for request in requests]
        unpatched_outputs = decode(unpatched_requests, range(layer_count))
        output_pairs = itertools.batched(unpatched_outputs, 2, strict=True)
        rows, run_keys, patched_requests = [], [], []
        for (pair_index, requests), outputs in zip(batch, output_pairs, strict=True):
            for recipient in (0, 1):
                log_odds = self._compute_log_odds(outputs[recipient])
                rows.append((pair_index, recipient, _UNPATCHED, log_odds))
                for patch_index, patch in enumerate(self._pairs[pair_index].patches):
                    edits = _build_edits(patch, outputs[recipient], outputs[1 - recipient])
                    patched_requests.append(replace(requests[recipient], edits=edits))
                    run_keys.append((pair_index, recipient, patch_index))
        for run_key, output in zip(run_keys, decode(patched_requests, ()), strict=True):
            rows.append((*run_key, self._compute_log_odds(output)))
        return rows

    def _compute_log_odds(self, output: Output) -> float:
        """Return the log odds at the last token, rounded because `math.log` varies by platform."""
        probability = output.target_probability[-1]
        if self._choice.alternative:
            log_alternative = output.log_probability[-1]
        else:
            log_alternative = math.log(max(1 - probability, _MIN_COMPLEMENT_PROBABILITY))
        return round(math.log(max(probability, _MIN_TARGET_PROBABILITY)) - log_alternative, 6)


def _build_edits(patch: PatchSpec, recipient: Output, counterpart: Output) -> list[Edit]:
    """Return the edits of `patch`. The choice is the last token; the last anchor has offset 1."""
    layer_count = len(recipient.activations)
    donor = recipient if patch.is_self_patch else counterpart
    start_layer, stop_layer = (round(fraction * layer_count) for fraction in patch.band)
    anchor_count = len(recipient.tokens) - patch.offset + 1
    edits = []
    for layer in range(layer_count):
        source = donor if start_layer <= layer < stop_layer else recipient
        edits += build_replacement_edits(layer, source.activations[layer][:anchor_count])
    return edits


def build_replacement_edits(layer: int, rows: np.ndarray, first_anchor: int = 0) -> list[Edit]:
    """Return the edits that replace the output of `layer` with `rows`, from `first_anchor` on.

    `rows` has the shape `(anchor_count, width)`.
    """
    return [
        Edit(anchor, layer, row, replaces=True) for anchor, row in enumerate(rows, first_anchor)
    ]
