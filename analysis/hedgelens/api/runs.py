"""Responses with their activations, from this package or from another tool."""

import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.arguments import Text, validate_arguments
from hedgelens.cache.mapped_arrays import release_pages
from hedgelens.datasets.activations.alignment import Alignment
from hedgelens.datasets.activations.array_files import open_array
from hedgelens.datasets.activations.arrays import Activations, align_activations
from hedgelens.datasets.activations.directories import (
    ActivationDirectory,
    write_activation_directory,
)
from hedgelens.datasets.activations.token_pieces import PieceEncoding
from hedgelens.datasets.activations.token_tables import (
    TokenTable,
    merge_duplicate_groups,
    parse_token_table,
)
from hedgelens.datasets.prompts import convert_prompts
from hedgelens.errors import InputError
from hedgelens.inference.imported import build_responses, gather_response_rows
from hedgelens.locations import check_directory_is_empty
from hedgelens.probing.tokens import build_token_table, get_response_texts


class Run:
    """Responses and their activations.

    Attributes:
        prompts: A row per prompt, with its `response`.
        tokens: A row per token of the responses.
        layers: The layers that have activations, in ascending order.
        model: What is known of the model: any of `name`, `identity` and `layers`.
    """

    def __init__(
        self,
        prompts: pd.DataFrame,
        responses: pd.DataFrame,
        activations: Mapping[int, Activations],
        model: Mapping[str, Any],
    ) -> None:
        self.responses, self.model, self._activations = responses, dict(model), activations
        self.layers, self.tokens = sorted(activations), build_token_table(responses)
        self.prompts = prompts.assign(
            response=get_response_texts(responses), ended=responses["ended"]
        )

    @staticmethod
    @validate_arguments
    def from_arrays(
        tokens: Any,
        states: Any,
        *,
        prompts: Any = None,
        model: str | None = None,
        alignment: Alignment = "predicts",
        piece_encoding: PieceEncoding = "auto",
    ) -> Run:
        """Build a run from another tool's tokens and activations. Padding is removed.

        Args:
            tokens: A table with `id` and `piece`, and optionally `group`, `position`, `token`,
                `in_response` and `attention_mask`.
            states: By layer, an array, a tensor, or the path of a `.npy` or safetensors file,
                of shape `(len(tokens), width)`.
            prompts: The prompts with the ids of `tokens`, in any form that `capture` takes.
            model: The model's name, which a saved probe compares with its own.
            alignment: "predicts" if row i predicted token i, as in a generation loop, or "reads"
                if row i has read token i, as in one forward pass.
            piece_encoding: The notation of `str` pieces. "auto" infers it.
        """
        table = parse_token_table(tokens, "tokens", alignment, piece_encoding)
        if not (isinstance(states, Mapping) and states and all(map(_is_layer_index, states))):
            raise InputError("states: expected a dict of arrays by layer, such as {16: X}.")
        activations = {}
        for layer, value in states.items():
            source = f"Layer {layer}"
            activations[int(layer)] = align_activations(open_array(value, source), table, source)
        if prompts is None:
            prompt_table = table.build_prompts()
        else:
            prompt_table = _match_prompts(convert_prompts(prompts), table)
        prompt_table = table.mark_ended(prompt_table)
        responses = build_responses(table.tokens, prompt_table)
        return Run(prompt_table, responses, activations, {"name": model} if model else {})

    @staticmethod
    @validate_arguments
    def from_folder(path: Text | Path) -> Run:
        """Open the activation directory at `path`. Its arrays are memory-mapped."""
        directory = ActivationDirectory(Path(path).expanduser())
        activations = {layer: directory.load_activations(layer) for layer in directory.layers}
        table = directory.token_table
        prompts = table.sort_prompts(directory.select_prompts(directory.prompts))
        return Run(prompts, build_responses(table.tokens, prompts), activations, directory.model)

    @validate_arguments
    def save(self, path: Text | Path) -> None:
        """Write a new activation directory, which `from_folder` and studies can read."""
        directory = Path(path).expanduser()
        check_directory_is_empty(directory)
        write_activation_directory(
            directory, self.prompts, self.tokens, self._activations, self.model
        )

    @validate_arguments
    def activations(self, layer: int) -> np.ndarray:
        """Return float32 of shape `(len(tokens), width)`, in which row i predicted token i."""
        self._check_layer(layer)
        return np.asanyarray(self._activations[layer], np.float32)

    def get_response_activations(self, layer: int) -> np.ndarray:
        """Return the rows of `activations(layer)` for the tokens with `in_response` true."""
        self._check_layer(layer)
        activations = self._activations[layer]
        rows = gather_response_rows(self.responses, [activations], Path(tempfile.gettempdir()))
        if isinstance(activations, np.ndarray):
            release_pages(activations)
        return rows

    def _check_layer(self, layer: int) -> None:
        if layer not in self.layers:
            raise InputError(f"Layer {layer} was not captured: this run has layers {self.layers}.")

    def __repr__(self) -> str:
        size = f"{len(self.prompts)} responses and {len(self.tokens)} tokens"
        return f"<Run of {size}, layers {self.layers}>"


def _is_layer_index(key: object) -> bool:
    return isinstance(key, int | np.integer) and int(key) >= 0


def _match_prompts(prompts: pd.DataFrame, table: TokenTable) -> pd.DataFrame:
    """Return the `prompts` that have a response in `table`, with its order and any groups."""
    missing_ids = table.input_lengths.index.difference(prompts["id"], sort=False)
    if len(missing_ids):
        raise InputError(f"The prompts lack the id {missing_ids[0]}, which the tokens have.")
    matched = table.sort_prompts(prompts[table.has_response(prompts)])
    if "group" not in table.tokens:
        return matched
    groups = matched["id"].map(table.build_prompts().set_index("id")["group"]).fillna("")
    return matched.assign(group=merge_duplicate_groups(matched, groups))
