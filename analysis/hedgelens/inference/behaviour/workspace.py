"""The random models, prompts and caches that the parts of the job share."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd

from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import AnyEdit, Request
from hedgelens.cache.entries import Cache
from hedgelens.config.settings import Decoding, ModelSettings
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.models.convert import convert_to_gguf
from hedgelens.models.random_models import write_random_model

type Overrides = Mapping[str, Mapping[str, Any]]

# The tokens that the shared model may sample, so that it often writes a target word, closes a
# reasoning block or ends its turn: seven bytes, " a" to " May", "</s>" and "</think>".
_SAMPLED_TOKEN_IDS = {13, 64, 65, 66, 102, 127, 220, *range(256, 261), 262, 264}
SHARED_MODEL: Overrides = {
    "config.json": {"rope_scaling": None},
    "generation_config.json": {"suppress_tokens": sorted(set(range(265)) - _SAMPLED_TOKEN_IDS)},
}
_PROMPT_TEXTS = ["Why?", "In May é <s>", "How " * 30, "Why?", "A b", "How " * 29 + "so?", "May I?"]
PROMPTS = pd.DataFrame({"id": list("pqrstuv"), "prompt": _PROMPT_TEXTS, "group": list("ghghijg")})


class Workspace:
    """A temporary `directory` for the job."""

    def __init__(self, directory: Path) -> None:
        self._directory, self._counter = directory, itertools.count()

    def create_path(self) -> Path:
        """Return a path that nothing uses yet."""
        return self._directory / f"item-{next(self._counter)}"

    def write_model(self, family: str, overrides: Overrides | None = None) -> Path:
        """Write a random model, as `write_random_model` does, and return its directory."""
        return write_random_model(family, self.create_path(), overrides)

    def convert_model(self, model_directory: Path, weights: str = "q8_0") -> Path:
        """Convert the model in `model_directory`, and return the path of the GGUF file."""
        path = self.create_path().with_suffix(".gguf")
        convert_to_gguf(model_directory, path, weights)
        return path

    @cached_property
    def shared_model_directory(self) -> Path:
        """The model that every kind of request runs on."""
        return self.write_model("llama", SHARED_MODEL)

    def create_cache(self) -> Cache:
        """Return an empty cache."""
        return Cache(self.create_path())

    def create_corpus(
        self,
        cache: Cache,
        prompts: pd.DataFrame = PROMPTS,
        *,
        model_path: Path | None = None,
        responses: Sequence[str] | None = None,
        edits: Sequence[Sequence[AnyEdit]] | None = None,
        targets: Sequence[CaptureTarget] = (),
        seed: int = 3,
        **decoding_fields: Any,
    ) -> Corpus:
        """Return a corpus that captures `targets`, by default of the shared model."""
        settings = ModelSettings(name=str(model_path or self.shared_model_directory))
        model_handle = ModelHandle(settings, self._directory, cache)
        decoding = Decoding(**{"max_tokens": 9, "max_thought_tokens": 7, **decoding_fields})
        prompts = prompts.reset_index(drop=True)
        corpus = Corpus("job", model_handle, cache, prompts, decoding, seed, responses, edits)
        return corpus.with_capture_targets(lambda: targets)


def list_outputs(
    model: Model, requests: Sequence[Request], *arguments: Any, **options: Any
) -> Iterator[Any]:
    """Yield the fields of each output of `decode_requests`, in the order of `requests`."""
    outputs = decode_requests(model, requests, *arguments, **options)
    for output in sorted(outputs, key=lambda output: output.index):
        yield output.index, output.tokens, output.ended, output.activations
        yield output.logit_gap, output.margin, output.log_probability, output.entropy
        yield output.target_probability, output.is_target
