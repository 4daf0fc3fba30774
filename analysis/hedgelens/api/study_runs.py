"""A study's first corpus as a `hedgelens.Run`, for a project's own experiments."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hedgelens.api.model_runs import ModelRun
from hedgelens.api.runs import Run
from hedgelens.cache.hashing import hash_json
from hedgelens.cache.stage_code import fingerprint_classes
from hedgelens.cache.stages import Input
from hedgelens.inference.code_keys import get_behaviour_key
from hedgelens.inference.imported import ImportedCorpus
from hedgelens.inference.rollouts import Rollouts
from hedgelens.pipeline.context import StudyContext


class StudyRun(Input[Run]):
    """The first corpus of `context`, with its probed layers.

    `on_rollouts` is called with each set of rollouts that the loaded run samples.
    """

    def __init__(self, context: StudyContext, on_rollouts: Callable[[Rollouts], None]) -> None:
        self.name, self._context, self._on_rollouts = "run", context, on_rollouts
        self._corpus = context.datasets.first_corpus
        self._layers = list(context.datasets.layers.probed)
        self._activations = self._corpus.get_activations(*self._layers)

    def get_identity(self) -> dict[str, Any]:
        """A run's methods are called on a value, which a source fingerprint cannot follow."""
        return {
            "corpus": self._corpus.get_identity(),
            "columns": hash_json(self._corpus.prompts.map(repr).to_dict("list")),
            "activations": self._activations.get_identity(),
            "seed": self._context.config.seed,
            "behaviour": get_behaviour_key(),
            "code": fingerprint_classes(self._context.graph.source_index, [ModelRun]),
        }

    def list_stored_inputs(self) -> list[Input]:
        return [self._corpus, self._activations]

    def load(self) -> Run:
        corpus = self._corpus
        if isinstance(corpus, ImportedCorpus):
            return _build_imported_run(corpus, self._layers)
        seed = self._context.config.seed
        return ModelRun(corpus, self._layers, seed, on_rollouts=self._on_rollouts)


def _build_imported_run(corpus: ImportedCorpus, layers: list[int]) -> Run:
    """The directory may also hold the responses of other corpora, whose rows are dropped."""
    directory, responses = corpus.model_handle.directory, corpus.load()
    token_counts = responses["tokens"].map(len).to_numpy()
    spans = zip(responses["first_row"], token_counts, strict=True)
    rows = np.concatenate([first_row + np.arange(count) for first_row, count in spans])
    activations = {layer: directory.load_activations(layer) for layer in layers}
    if not np.array_equal(rows, np.arange(len(directory.token_table.tokens))):
        activations = {layer: array[rows] for layer, array in activations.items()}
    responses = responses.assign(first_row=token_counts.cumsum() - token_counts)
    return Run(corpus.prompts, responses, activations, directory.model)
