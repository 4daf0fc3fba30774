"""The part of the job for activation directories."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import pandas as pd
from safetensors.numpy import save_file

from hedgelens.datasets.activations.directories import (
    ActivationDirectory,
    write_activation_directory,
)
from hedgelens.inference.behaviour.decoder_part import select_mapped_rows
from hedgelens.inference.behaviour.workspace import Workspace
from hedgelens.inference.imported import ImportedCorpus, ImportedModel

_IDS = list("ppppqqqqqrrrr")
_IN_RESPONSE = [False, False, *[True] * 7, False, *[True] * 3]
_TEXT = ["It", " may", " be", ".", "Caf", "é", "\n", " a", "=", "So", " it", " is", "</s>"]
_BYTE_LEVEL = ["It", "Ġmay", "Ġbe", ".", "Caf", "Ã©", "Ċ", "Ġa", "中", "So", "Ġit", "Ġis", "</s>"]
_SENTENCEPIECE = [
    "It",
    "▁may",
    "▁be",
    ".",
    "Caf",
    "<0xC3>",
    "<0xA9>",
    "▁a",
    "=",
    "So",
    "▁it",
    "▁is",
    "<a▁b>",
]
_PADDED = [
    "<pad>",
    "It",
    " may",
    "</s>",
    "A",
    " b",
    "</s>",
    "</s>",
    "</s>",
    "So",
    " it",
    "<pad>",
    "<pad>",
]


def run_imported(workspace: Workspace) -> Iterator[Any]:
    """Load directories with both alignments, each file type, each piece encoding and padding."""
    tokens = pd.DataFrame({"id": _IDS, "piece": _TEXT})
    prompts = pd.DataFrame(
        {
            "id": list("rqps"),
            "prompt": ["-a", "b", "b", "c"],
            "response": ["So it is", "Cafe\u0301\n a=", None, ""],
            "ended": [True, False, False, True],
        }
    )
    token_columns = {
        "token": range(20, 33),
        "In Response": _IN_RESPONSE,
        "group": list("ggggggggghhhh"),
        "position": range(13),
    }
    reads = {"alignment": "reads"}
    cases: list[tuple[pd.DataFrame, pd.DataFrame | None, Mapping[str, Any], Any]] = [
        (tokens.assign(**token_columns), prompts, {"name": "model", "layers": 9}, np.float16),
        (
            tokens.assign(piece=_BYTE_LEVEL, in_response=_IN_RESPONSE, token="x"),
            None,
            reads,
            ml_dtypes.bfloat16,
        ),
        (
            tokens.assign(piece=_SENTENCEPIECE, attention_mask=[0, *[1] * 7, 0, 1, 1, 1, 1]),
            None,
            {},
            ml_dtypes.bfloat16,
        ),
        (tokens.assign(piece=_PADDED), None, reads, np.float64),
        (
            tokens.assign(piece=_BYTE_LEVEL),
            None,
            {"piece_encoding": "text"},
            ml_dtypes.float8_e4m3fn,
        ),
        (
            tokens.assign(piece=[repr(text.encode()) for text in _TEXT]),
            None,
            {},
            ml_dtypes.float8_e5m2,
        ),
    ]
    for token_table, prompt_table, metadata, dtype in cases:
        directory = workspace.create_path()
        directory.mkdir()
        token_table.to_csv(directory / "tokens.csv", index=False)
        if prompt_table is not None:
            prompt_table.to_csv(directory / "prompts.csv", index=False)
        (directory / "model.json").write_text(json.dumps(metadata), encoding="utf-8")
        save_file(
            {"rows": _build_rows(10).astype(dtype)},
            directory / "layer-10.safetensors"
            if "layers" not in metadata
            else directory / "layer-7.safetensors",
        )
        npy_dtype = dtype if np.dtype(dtype).itemsize > 1 else np.float32
        np.save(directory / "layer-2.npy", _build_rows(2).astype(npy_dtype)[None])
        yield from _load_directory(directory, workspace)

    directory = workspace.create_path()
    saved_tokens = tokens.assign(
        id=[f"={name}" for name in _IDS],
        piece=[text.encode()[:2] for text in _TEXT],
        in_response=_IN_RESPONSE,
    )
    saved_prompts = pd.DataFrame(
        {
            "id": ["=p", "=q", "=r"],
            "prompt": ["+a", "'b", "c"],
            "group": "g",
            "ended": [True, False, True],
        }
    )
    activations = {1: _build_rows(1), 3: _build_rows(3).astype(ml_dtypes.bfloat16)}
    write_activation_directory(
        directory, saved_prompts, saved_tokens, activations, {"identity": {}}
    )
    yield from _load_directory(directory, workspace)
    (directory / "columns.json").unlink()  # as version 0.3 wrote it
    yield from _load_directory(directory, workspace)
    yield from select_mapped_rows(workspace)


def _build_rows(seed: int) -> np.ndarray:
    """Return multiples of 1/8, whose sums are exact in any order, shape `(token_count, 4)`."""
    random_bits = np.random.PCG64(seed).random_raw((len(_IDS), 4))
    return ((random_bits % 255).astype(np.float32) - 127) / 8


def _load_directory(path: Path, workspace: Workspace) -> Iterator[Any]:
    directory = ActivationDirectory(path)
    model = ImportedModel(directory)
    prompts = directory.prompts[["id", "prompt", "group"]][::-1].reset_index(drop=True)
    corpus = ImportedCorpus("job", model, prompts, workspace.create_path()).with_capture_targets(
        tuple
    )
    yield directory.prompts, model.layer_count, model.metadata["width"], directory.layers
    yield corpus.load(), corpus.get_activations(*directory.layers[::-1]).load()
    yield np.asarray(directory.load_activations(directory.layers[0]), np.float32)
