"""Responses and activations that another tool captured, as inputs of a study."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd

from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.cache.entries import CacheEntry
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.mapped_arrays import allocate_zeros
from hedgelens.cache.stages import Input, Record, Status
from hedgelens.datasets.activations.alignment import HAS_ACTIVATION
from hedgelens.datasets.activations.arrays import CHUNK_ROW_COUNT
from hedgelens.datasets.activations.directories import ActivationDirectory
from hedgelens.errors import InputError
from hedgelens.inference.code_keys import Part, get_part_keys
from hedgelens.inference.corpus import PROMPT_COLUMNS
from hedgelens.models.sources import hash_file
from hedgelens.probing.tokens import LACKS_FIRST_ANCHOR, attach_given_responses


def build_responses(tokens: pd.DataFrame, prompts: pd.DataFrame) -> pd.DataFrame:
    """Return a row per prompt, as `Corpus.load` does, with its `first_row` in `tokens`."""
    rows_by_id = tokens.groupby("id", sort=False).indices
    if "token" in tokens:
        token_ids = tokens["token"].to_numpy()
    else:
        token_ids = pd.factorize(tokens["piece"])[0]
    pieces = tokens["piece"].to_numpy()
    is_reasoning = ~tokens["in_response"].to_numpy()
    rows_by_prompt = [rows_by_id.get(prompt_id, np.empty(0, int)) for prompt_id in prompts["id"]]
    responses = prompts[PROMPT_COLUMNS].assign(
        tokens=[token_ids[rows] for rows in rows_by_prompt],
        pieces=[pieces[rows] for rows in rows_by_prompt],
        response_start=[int(is_reasoning[rows].sum()) for rows in rows_by_prompt],
        ended=prompts.get("ended", False),
        first_row=[rows[0] if len(rows) else 0 for rows in rows_by_prompt],
    )
    if HAS_ACTIVATION in tokens:
        lacks_activation = tokens["in_response"] & ~tokens[HAS_ACTIVATION]
        responses[LACKS_FIRST_ANCHOR] = responses["id"].isin(tokens["id"][lacks_activation])
    if "response" in prompts:
        return attach_given_responses(responses, prompts["response"])
    return responses


def gather_response_rows(
    responses: pd.DataFrame, arrays: Sequence[Any], scratch_directory: Path
) -> np.ndarray:
    """Return the rows of `arrays` for the tokens of `responses` outside any reasoning block.

    The arrays are concatenated by column, as float32 of shape `(token_count, total_width)`. A large
    result is memory-mapped in `scratch_directory`.
    """
    # `arrays` is untyped because resolving NumPy's overloads here costs mypy minutes.
    spans = responses[["first_row", "response_start", "tokens"]].itertuples(index=False)
    rows = np.concatenate([first + np.arange(start, len(tokens)) for first, start, tokens in spans])
    result = allocate_zeros((len(rows), sum(array.shape[1] for array in arrays)), scratch_directory)
    for start in range(0, len(rows), CHUNK_ROW_COUNT):
        chunk = slice(start, start + CHUNK_ROW_COUNT)
        result[chunk] = np.hstack([np.asarray(array[rows[chunk]], np.float32) for array in arrays])
    return result


@dataclass(frozen=True)
class ImportedModel:
    """The model of a study whose `model.name` is an activation directory."""

    directory: ActivationDirectory

    @property
    def name(self) -> str:
        return self.directory.name

    @property
    def layer_count(self) -> int:
        return self.directory.layer_count

    @cached_property
    def metadata(self) -> Mapping[str, Any]:
        """The model metadata that a manifest would hold."""
        return {
            "name": self.name,
            "architecture": "",
            "identity": {},
            "layers": self.directory.layer_count,
            "width": self.directory.width,
        }


class ImportedCorpus(Record[pd.DataFrame]):
    """The responses of an activation directory to `prompts`. Nothing is copied to the cache."""

    def __init__(
        self, name: str, model: ImportedModel, prompts: pd.DataFrame, scratch_directory: Path
    ) -> None:
        self.name, self.model_handle, self.scratch_directory = name, model, scratch_directory
        self.prompts = model.directory.select_prompts(prompts)
        saved_prompts = model.directory.prompts.set_index("id")
        if "response" in saved_prompts:  # Span offsets index these texts.
            texts = self.prompts["id"].map(saved_prompts["response"])
            self.prompts = self.prompts.assign(response=texts)

    def with_capture_targets(self, get_targets: Callable[[], Sequence[CaptureTarget]]) -> Self:
        """Return `self`: the capture targets of a directory are fixed."""
        return self

    def get_identity(self) -> dict[str, Any]:
        """Return the key material, which covers the decoded pieces and the removed padding."""
        directory = self.model_handle.directory
        table = directory.token_table
        column_names = [*PROMPT_COLUMNS, "ended", "response"]
        prompt_columns = self.prompts.filter(column_names).to_numpy().T.tolist()
        tokens_hash = hashlib.sha256(directory.tokens_file.read_bytes())
        tokens_hash.update(b"\0".join(table.tokens["piece"]))
        tokens_hash.update(table.input_rows.astype("<i8").tobytes())
        content = hash_json([tokens_hash.hexdigest(), table.alignment, *prompt_columns])
        return {"content": content, "behaviour": get_part_keys([Part.IMPORTED])}

    def load(self) -> pd.DataFrame:
        return build_responses(self.model_handle.directory.token_table.tokens, self.prompts)

    def get_status(self) -> Status:
        return Status(None, {})

    def list_entries(self) -> list[tuple[str, CacheEntry]]:
        return []

    def get_activations(self, *targets: CaptureTarget) -> Input[np.ndarray]:
        """Return the activations of the layers in `targets`, concatenated by column."""
        directory = self.model_handle.directory
        if missing_layers := [target for target in targets if target not in directory.layers]:
            raise InputError(
                f"{directory.path} has no layer {missing_layers[0]}. It has {directory.layers}."
            )
        return _ImportedActivations(self, [layer for layer in targets if isinstance(layer, int)])


class _ImportedActivations(Input[np.ndarray]):
    def __init__(self, corpus: ImportedCorpus, layers: list[int]) -> None:
        self.name, self._corpus, self._layers = f"{corpus.name}-states", corpus, layers
        self._directory = corpus.model_handle.directory

    def get_identity(self) -> dict[str, Any]:
        hashes = [hash_file(self._directory.array_files[layer]) for layer in self._layers]
        return self._corpus.get_identity() | {"files": hashes}

    def get_signature(self) -> tuple[Any, ...]:
        return *super().get_signature(), self._layers

    def list_inputs(self) -> list[Input]:
        return [self._corpus]

    def load(self) -> np.ndarray:
        arrays = [self._directory.load_activations(layer) for layer in self._layers]
        return gather_response_rows(self._corpus.load(), arrays, self._corpus.scratch_directory)
