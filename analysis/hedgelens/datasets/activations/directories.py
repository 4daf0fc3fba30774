"""Read and write an activation directory: a table of tokens, and an array for each layer."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from hedgelens.datasets.activations.alignment import Alignment
from hedgelens.datasets.activations.array_files import open_array
from hedgelens.datasets.activations.arrays import Activations, align_activations, reshape_to_matrix
from hedgelens.datasets.activations.token_pieces import PieceEncoding
from hedgelens.datasets.activations.token_tables import (
    TokenTable,
    merge_duplicate_groups,
    parse_token_table,
)
from hedgelens.datasets.csv_output import format_csv, is_formula, unescape_formula
from hedgelens.datasets.tables.delimited import read_verbatim_cells
from hedgelens.datasets.textfiles import read_text
from hedgelens.datasets.typed_columns import decode_columns, encode_columns
from hedgelens.errors import InputError

_LAYER_FILE = re.compile(r"layer-(0|[1-9]\d*)\.(npy|safetensors)")
# The keys of model.json that describe the files and not the model. The first value is the default.
_OPTIONS = {"alignment": get_args(Alignment), "piece_encoding": get_args(PieceEncoding)}
# Version 0.3 wrote no columns.json. These are the columns that it added to a captured run.
_CAPTURED_DTYPES = {"messages": "object", "prompt_tokens": "object", "unclosed_thought": "bool"}


def write_activation_directory(
    directory: Path,
    prompts: pd.DataFrame,
    tokens: pd.DataFrame,
    activations: Mapping[int, Activations],
    model: Mapping[str, Any],
) -> None:
    """Write an activation directory. Row i of each of `activations` must have predicted token i.

    A piece can be a partial character, so the column `bytes` stores it in hexadecimal.
    """
    directory.mkdir(parents=True, exist_ok=True)
    encoded_prompts, dtypes = encode_columns(prompts)
    encoded_tokens = tokens.assign(bytes=["x" + piece.hex() for piece in tokens["piece"]])
    for name, table in (("prompts", encoded_prompts), ("tokens", encoded_tokens)):
        (directory / f"{name}.csv").write_bytes(format_csv(table).encode())
    for name, value in (("model", model), ("columns", dtypes)):
        text = json.dumps(value, indent=1) + "\n"
        (directory / f"{name}.json").write_text(text, encoding="utf-8")
    for layer in activations:
        array = np.asanyarray(activations[layer])
        if not issubclass(array.dtype.type, np.number):  # .npy cannot name bfloat16 or float8
            array = array.astype(np.float32)
        np.save(directory / f"layer-{layer}.npy", array)


def is_activation_directory(path: Path) -> bool:
    """Return whether `path` is a directory with the array of at least one layer."""
    return any(_LAYER_FILE.fullmatch(file.name) for file in path.glob("layer-*"))


@dataclass(frozen=True)
class ActivationDirectory:
    """An activation directory. Each file is read on first use."""

    path: Path

    @cached_property
    def array_files(self) -> dict[int, Path]:
        """The array file of each layer, in ascending order of layer."""
        files: dict[int, Path] = {}
        for file in sorted(self.path.glob("layer-*")):
            if match := _LAYER_FILE.fullmatch(file.name):
                other_file = files.setdefault(int(match[1]), file)
                if other_file != file:
                    raise InputError(f"{self.path} has both {other_file.name} and {file.name}.")
        if not files:
            raise InputError(
                f"{self.path} has no file named like layer-16.npy or layer-16.safetensors."
            )
        return dict(sorted(files.items()))

    @property
    def layers(self) -> list[int]:
        return list(self.array_files)

    @property
    def model(self) -> dict[str, Any]:
        """The entries of model.json that describe the model."""
        return {key: value for key, value in self._metadata.items() if key not in _OPTIONS}

    @cached_property
    def options(self) -> dict[str, Any]:
        """The `alignment` and `piece_encoding` of model.json, or their defaults."""
        options = {key: self._metadata.get(key, choices[0]) for key, choices in _OPTIONS.items()}
        for key, value in options.items():
            if value not in _OPTIONS[key]:
                raise InputError(
                    f"{self.path}: `{key}` in model.json is {value!r}; expected one of "
                    f"{', '.join(_OPTIONS[key])}."
                )
        return options

    @property
    def name(self) -> str:
        return str(self.model.get("name") or self.path.resolve().name)

    @property
    def layer_count(self) -> int:
        last_layer = self.layers[-1]
        layer_count = self.model.get("layers", last_layer + 1)
        if not isinstance(layer_count, int) or layer_count <= last_layer:
            raise InputError(
                f"{self.path}: `layers` in model.json is {layer_count!r}; expected an integer "
                f"greater than {last_layer}."
            )
        return layer_count

    @property
    def width(self) -> int:
        file = self.array_files[self.layers[0]]
        array = open_array(file, str(file))
        return reshape_to_matrix(array, self.token_table, str(file)).shape[1]

    @property
    def tokens_file(self) -> Path:
        return self.path / "tokens.csv"

    def load_activations(self, layer: int) -> Activations:
        """Map and validate the array of `layer`. Row i of the result predicted token i."""
        file = self.array_files[layer]
        is_captured = self._is_saved_run and "identity" in self.model
        array = open_array(file, str(file))
        return align_activations(array, self.token_table, str(file), not is_captured)

    @cached_property
    def token_table(self) -> TokenTable:
        table = self._token_cells.copy()
        if self._is_saved_run:
            for name in table.columns.intersection(["id", "group"]):
                table[name] = table[name].map(self._unescape_cell)
        if "bytes" in table:
            try:
                table["piece"] = [bytes.fromhex(text.removeprefix("x")) for text in table["bytes"]]
            except ValueError:
                raise InputError(f"{self.tokens_file}: `bytes` is not hexadecimal.") from None
        source = str(self.tokens_file)
        return parse_token_table(
            table, source, **self.options, detect_padding=not self._is_saved_run
        )

    @cached_property
    def prompts(self) -> pd.DataFrame:
        """The table of prompts.csv or, without that file, the ids with empty prompts."""
        file, token_table = self.path / "prompts.csv", self.token_table
        if not file.exists():
            return token_table.mark_ended(token_table.build_prompts())
        table = self._read_prompt_columns(file)
        ids = table["id"] = table["id"].str.strip()
        if len(duplicate_ids := ids[ids.duplicated()]):
            raise InputError(f"{file} has the id {duplicate_ids.iloc[0]} twice.")
        if len(missing_ids := token_table.input_lengths.index.difference(ids, sort=False)):
            raise InputError(f"{file} lacks the id {missing_ids[0]}, which tokens.csv has.")
        groups = merge_duplicate_groups(table, table.get("group", token_table.get_groups(ids)))
        return token_table.mark_ended(table.assign(prompt=table.get("prompt", ""), group=groups))

    def select_prompts(self, prompts: pd.DataFrame) -> pd.DataFrame:
        """Return `prompts` with this directory's `ended`. Each id must have a response here."""
        available = self.prompts[self.token_table.has_response(self.prompts)].set_index("id")
        if len(missing_ids := prompts["id"][~prompts["id"].isin(available.index)]):
            raise InputError(f"{self.tokens_file} has no tokens for the id {missing_ids.iloc[0]}.")
        return prompts.assign(ended=available["ended"][prompts["id"]].to_numpy())

    @cached_property
    def _metadata(self) -> dict[str, Any]:
        return _read_json_object(self.path / "model.json")

    @cached_property
    def _token_cells(self) -> pd.DataFrame:
        return read_verbatim_cells(self.tokens_file, ("id", "piece"))

    @cached_property
    def _is_saved_run(self) -> bool:
        """Whether `Run.save` wrote the tables. Other tools' cells are not escaped."""
        cells = self._token_cells
        return "bytes" in cells and all(text.startswith("x") for text in cells["bytes"])

    @cached_property
    def _has_column_dtypes(self) -> bool:
        return (self.path / "columns.json").exists()

    def _unescape_cell(self, text: str) -> str:
        if self._has_column_dtypes or is_formula(text[1:]):
            return unescape_formula(text)
        return text  # Version 0.3 did not escape text that already had an apostrophe.

    def _read_prompt_columns(self, file: Path) -> pd.DataFrame:
        table = read_verbatim_cells(file, ("id",))
        if not self._is_saved_run:
            return table.astype(str)
        table = table.map(self._unescape_cell).rename(columns=self._unescape_cell)
        dtypes = _read_json_object(self.path / "columns.json")
        if not self._has_column_dtypes and "identity" in self.model:
            dtypes = _CAPTURED_DTYPES
        return decode_columns(table, dtypes, str(file))


def _read_json_object(file: Path) -> dict[str, Any]:
    """Return the object in `file`, or an empty one if `file` does not exist."""
    try:
        return dict(json.loads(read_text(file))) if file.exists() else {}
    except InputError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{file} is not a JSON object: {error}.") from None
