"""Stage inputs that come from running a model: activations, probabilities and rollouts."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pandas as pd

from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.cache.deferred import DeferredInput, Setting, resolve_distinct_settings
from hedgelens.cache.stages import Input
from hedgelens.inference.activations import SequenceSource
from hedgelens.inference.corpus import Corpus
from hedgelens.inference.imported import ImportedCorpus
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.inference.teacher_forcing import TeacherForcing
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import AnyCorpus, require_runnable_model


def select_activations(
    source: SequenceSource | ImportedCorpus, target: Setting[CaptureTarget] | Setting[int]
) -> Input[np.ndarray]:
    """Return the activations of `source` at `target`, a layer or sublayer that may be deferred.

    The loaded array has shape `(token_count, width)`.
    """
    if not isinstance(target, Input):
        return source.get_activations(target)
    sources = [source] if isinstance(source, ImportedCorpus) else source.get_source_inputs()
    return DeferredInput(f"{source.name}-states", target, source.get_activations, sources)


def capture_layers(
    context: StudyContext, corpus: AnyCorpus, *layers: Setting[int], with_scores: bool = True
) -> AnyCorpus:
    """Return `corpus`, set to store `layers` whenever its model runs, which saves a replay.

    With `with_scores` it also stores the next-token probabilities of the study's events.
    """
    targets = context.datasets.list_capture_targets(*layers) if with_scores else list(layers)
    return corpus.with_capture_targets(lambda: resolve_distinct_settings(targets))


def select_token_scores(
    context: StudyContext, source: SequenceSource | ImportedCorpus
) -> Input[pd.DataFrame]:
    """Return a row per token of `source`, with the study's target probability in `mass`."""
    if isinstance(source, ImportedCorpus):
        source = require_runnable_model(source)
    return source.get_scores(context.datasets.event_spec.words, strict=isinstance(source, Corpus))


def add_rollouts(
    context: StudyContext,
    name: str,
    build_specs: Callable[[], Iterable[RolloutSpec]],
    dependencies: Sequence[Input],
    layers: Sequence[Setting[int]] = (),
) -> Rollouts:
    """Return the record `name` of rollouts from the first corpus.

    Args:
        context: The study.
        name: The record's name.
        build_specs: Returns the rollouts. It is called when they are first needed.
        dependencies: Every input that `build_specs` loads, other than the first corpus.
        layers: Layers to store during generation, beside the token scores.
    """

    def build_rollouts() -> Rollouts:
        corpus = require_runnable_model(context.datasets.first_corpus)
        targets = context.datasets.list_capture_targets(*layers)
        seed = context.config.seed
        return Rollouts(name, corpus, seed, build_specs, targets, dependencies=dependencies)

    return context.graph.share_input(name, build_rollouts)


def force_responses(
    context: StudyContext, reader: Corpus, writer: AnyCorpus, layers: Sequence[Setting[int]] = ()
) -> TeacherForcing:
    """Return the responses of `writer`, teacher-forced after the prompts of `reader` in its model.

    `layers` and the token scores are stored from one pass, if any `layers` are given.
    """
    targets = context.datasets.list_capture_targets(*layers) if layers else []
    return TeacherForcing(reader, require_runnable_model(writer), targets)


def force_responses_in_model(
    context: StudyContext, model: ModelHandle, corpus: AnyCorpus, layers: Sequence[int] = ()
) -> TeacherForcing:
    """Return the conversations of `corpus`, teacher-forced in `model`, which stores `layers`."""
    writer = require_runnable_model(corpus)
    reader = Corpus(
        "observer", model, writer.cache, writer.prompts, writer.decoding, context.config.seed
    )
    return TeacherForcing(reader, writer, layers)
