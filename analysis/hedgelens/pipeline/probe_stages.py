"""The stages from a corpus to its labels, probes, heatmaps and diagonals."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.cache.deferred import Setting, derive_setting
from hedgelens.cache.stages import Input, Stage
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import AnyCorpus
from hedgelens.probing import crossfit
from hedgelens.probing.categories import DiagonalSummary, summarise_diagonals
from hedgelens.probing.events import EventSpec
from hedgelens.probing.heatmaps import build_sparse_heatmap
from hedgelens.probing.labels import (
    Labels,
    build_labels,
    list_offsets,
    select_half,
    truncate_after_first_event,
)
from hedgelens.probing.logistic import Matrix
from hedgelens.probing.metrics import compute_auc_curve
from hedgelens.probing.text_features import BASELINES, build_text_features
from hedgelens.stats.estimates import Curve


class LabelStage(Stage[Labels]):
    """The labels of `dataset`. Export and progress messages find them by this type."""

    def __init__(self, dataset: LabeledDataset) -> None:
        self.dataset = dataset
        graph, config = dataset.context.graph, dataset.context.config
        arguments = {
            "responses": dataset.corpus,
            "event_spec": dataset.event_spec,
            "cut_at_repeat": dataset.cut_at_repeat,
            "prompt_count": dataset.prompt_count,
            "first_event_only": dataset.first_event_only,
            "half": dataset.half,
            "fold_count": config.probes.folds,
            "seed": config.seed,
        }
        name = f"{dataset.name}-labels"
        super().__init__(graph.cache, graph.source_index, "records", name, label_dataset, arguments)


@dataclass(frozen=True)
class LabeledDataset:
    """The rows and labels that probes are fitted to. Derive another with `dataclasses.replace`.

    Attributes:
        context: The study.
        name: The prefix of its stages' names.
        corpus: The responses.
        event_spec: What is labelled as an event.
        cut_at_repeat: A response ends where its first repeated n-gram of this length starts.
        prompt_count: Only so many leading prompts are used.
        first_event_only: A response ends at its first event.
        half: Only this half of the groups, 0 or 1, is used.
    """

    context: StudyContext
    name: str
    corpus: AnyCorpus
    event_spec: Setting[EventSpec]
    cut_at_repeat: int | None = None
    prompt_count: int | None = None
    first_event_only: bool = False
    half: int | None = None

    @property
    def labels(self) -> Stage[Labels]:
        """The record of its labels and folds."""
        return self.context.graph.add_stage(LabelStage(self))

    def build_text_features(self, baseline: str, omitted_kind: str = "") -> Stage[Matrix]:
        """Return the features of the text baseline `baseline`, less those of `omitted_kind`."""
        name = f"{self.name}-{baseline}"
        if omitted_kind:
            name += f"-no-{omitted_kind}"
        return self.context.graph.add_view(
            f"{name}-features",
            build_text_features,
            responses=self.corpus,
            labels=self.labels,
            kinds=[kind for kind in BASELINES[baseline] if kind != omitted_kind],
            event_spec=self.event_spec,
        )

    def add_record[T](self, name: str, function: Callable[..., T], /, **arguments: Any) -> Stage[T]:
        """Return a committed stage whose `function` also receives these `labels`."""
        return self.context.graph.add_record(name, function, labels=self.labels, **arguments)

    def add_array[T](self, name: str, function: Callable[..., T], /, **arguments: Any) -> Stage[T]:
        """Return an uncommitted stage whose `function` also receives these `labels`."""
        return self.context.graph.add_array(name, function, labels=self.labels, **arguments)


@dataclass(frozen=True)
class ProbeSpec:
    """One probe for each offset, or one text baseline. Derive another with `dataclasses.replace`.

    Attributes:
        name: The prefix of its stages' names.
        dataset: The rows and labels.
        features: A row per response token.
        penalties: scikit-learn's C for each offset from 1, for at least `offset_count` offsets.
        offset_count: The number of offsets that are fitted.
        stop_early: Use scikit-learn's default iteration limit.
        calibrate: Calibrate the scores on held-out folds.
        censor: Censor diagonals whose window passes the end of a truncated response.
    """

    name: str
    dataset: LabeledDataset
    features: Input[Matrix]
    penalties: Setting[tuple[float, ...]]
    offset_count: int
    stop_early: bool = False
    calibrate: bool = False
    censor: bool = False

    @property
    def C(self) -> Setting[tuple[float, ...]]:
        """The penalties of the offsets that are fitted."""
        return derive_setting(_take_leading, self.penalties, self.offset_count)

    @property
    def fits(self) -> Stage[np.ndarray]:
        """The out-of-fold logits or, with `calibrate`, the doubly held-out ones."""
        return self.dataset.add_array(
            f"{self.name}-fits",
            fit_probes,
            features=self.features,
            C=self.C,
            stop_early=self.stop_early,
            twice=self.calibrate,
        )

    @property
    def scores(self) -> Stage[np.ndarray]:
        """The final out-of-fold logits, shape `(row_count, offset_count)`."""
        return self.stack_with() if self.calibrate else self.fits

    @property
    def predictions(self) -> OutOfFoldPredictions:
        """The stages that are derived from `scores`."""
        fits = self.fits if self.calibrate else None
        return OutOfFoldPredictions(self.name, self.dataset, self.scores, self.censor, fits)

    def limit_offsets(self, max_offset: int) -> ProbeSpec:
        """Return a copy under the same name that stops at `max_offset`."""
        return replace(self, offset_count=min(self.offset_count, max_offset))

    def stack_with(self, *others: ProbeSpec) -> Stage[np.ndarray]:
        """Return the out-of-fold logits of a logistic model of these calibrated probes' scores."""
        fits = {spec.name: spec.fits for spec in (self, *others)}
        return self.dataset.add_array(f"{'-with-'.join(fits)}-scores", stack_scores, fits=fits)


@dataclass(frozen=True)
class OutOfFoldPredictions:
    """The records that are derived from out-of-fold logits.

    Attributes:
        name: The prefix of its stages' names.
        dataset: The rows and labels.
        scores: The logits, shape `(row_count, offset_count)`.
        censor: As in `ProbeSpec`.
        fits: The doubly held-out logits behind `scores`, if they were calibrated.
    """

    name: str
    dataset: LabeledDataset
    scores: Input[np.ndarray]
    censor: bool = False
    fits: Input[np.ndarray] | None = None

    @property
    def auc(self) -> Stage[Curve]:
        """The AUC by offset."""
        name = f"{self.name}-auc"
        return self.dataset.add_record(name, compute_auc_curve, scores=self.scores, fits=self.fits)

    @property
    def heatmap(self) -> Stage[pd.DataFrame]:
        """The cells whose probability is above the floor."""
        graph = self.dataset.context.graph
        return graph.add_record(f"{self.name}-heatmap", build_sparse_heatmap, logits=self.scores)

    def detect_diagonals(self, variant: str = "", **overrides: Any) -> Stage[DiagonalSummary]:
        """Return the diagonals under the study's detector, or its `variant` with `overrides`."""
        name = f"{self.name}-{variant}" if variant else self.name
        return self.dataset.add_record(
            f"{name}-diagonals",
            summarise_diagonals,
            heatmap=self.heatmap,
            detector=self.dataset.context.config.diagonals.model_copy(update=overrides),
            censor=self.censor,
        )


def build_first_dataset(context: StudyContext) -> LabeledDataset:
    """Return the whole first corpus, labelled with the study's events."""
    datasets = context.datasets
    return LabeledDataset(context, "corpus", datasets.first_corpus, datasets.event_spec)


def build_untuned_probe(context: StudyContext, *layers: int) -> ProbeSpec:
    """Return the probes of `[probes]` on the first corpus, at `layers` or else the main layer."""
    layers, settings = layers or (context.datasets.layers.main,), context.config.probes
    return ProbeSpec(
        name="layer-" + "-and-".join(map(str, layers)),
        dataset=build_first_dataset(context),
        features=context.datasets.first_corpus.get_activations(*layers),
        penalties=(settings.C,) * settings.offsets,
        offset_count=settings.offsets,
    )


def label_dataset(
    responses: pd.DataFrame,
    event_spec: EventSpec,
    cut_at_repeat: int | None,
    prompt_count: int | None,
    first_event_only: bool,
    half: int | None,
    fold_count: int,
    seed: int,
) -> Labels:
    """Return the labels and folds of `responses`. `LabeledDataset` describes the arguments."""
    labels = build_labels(responses[:prompt_count], event_spec, cut_at_repeat, fold_count, seed)
    if first_event_only:
        labels = truncate_after_first_event(labels)
    if half is not None:
        labels = select_half(labels, half)
    return labels


def fit_probes(
    features: Matrix, labels: Labels, C: Sequence[float], stop_early: bool, twice: bool
) -> np.ndarray:
    """Return out-of-fold logits for each penalty's offset, or with `twice` doubly held-out ones."""
    fit = crossfit.make_early_stopping_fit(C) if stop_early else crossfit.make_logistic_fit(C)
    score = crossfit.cross_fit_twice if twice else crossfit.cross_fit
    return score(
        labels.select_anchor_rows(features),
        labels.build_label_matrix(list_offsets(len(C))),
        labels.row_folds,
        fit,
    )


def stack_scores(fits: dict[str, np.ndarray], labels: Labels) -> np.ndarray:
    """Return calibrated logits from doubly held-out `fits`, shape `(row_count, offset_count)`."""
    arrays = list(fits.values())
    return crossfit.stack_predictions(
        arrays, labels.build_label_matrix(list_offsets(arrays[0].shape[2])), labels.row_folds
    )


def _take_leading(values: tuple[float, ...], count: int) -> tuple[float, ...]:
    return values[:count]
