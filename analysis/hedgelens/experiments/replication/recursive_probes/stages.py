"""The settings and stages of the recursive probes."""

from collections.abc import Iterator
from dataclasses import replace
from typing import ClassVar

import pandas as pd

from hedgelens.cache.deferred import derive_setting
from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings, Probability
from hedgelens.experiments.replication.recursive_probes.fitting import LOGISTIC_VARIANTS
from hedgelens.experiments.replication.recursive_probes.measures import (
    RIDGE_VARIANTS,
    ChainFits,
    FiringSummary,
    fit_logistic_chains,
    fit_ridge_chains,
    get_label_counts,
    select_variant_logits,
    summarise_firing,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import (
    LabeledDataset,
    OutOfFoldPredictions,
    ProbeSpec,
    build_first_dataset,
    build_untuned_probe,
)
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import Labels
from hedgelens.probing.nulls import sample_placebo_sets

RATE_CAPPED_VARIANTS = ("held", "placebo", "cross_fitted")  # only these have diagonals


class RecursiveProbeSettings(ExperimentSettings):
    """When a recursive probe fires.

    Attributes:
        chain_threshold: A probe fires at an anchor whose probability is above this.
        held_to: The largest share of training anchors at which a rate-capped probe fires.
    """

    section: ClassVar[str] = "followup"

    chain_threshold: Probability = 0.2
    held_to: Probability = 0.015


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the placebo's labels, each variant's AUC and firing rates, and the diagonals."""
    yield _build_placebo_words(context)
    yield _build_placebo_dataset(context).labels
    yield build_label_counts(context)
    for name in (*LOGISTIC_VARIANTS, *RIDGE_VARIANTS):
        predictions = build_chain_predictions(context, name)
        yield predictions.auc
        yield build_firing_summary(context, name)
        if name in RATE_CAPPED_VARIANTS:
            yield predictions.heatmap
            yield predictions.detect_diagonals()
            yield detect_relaxed_diagonals(predictions)


def build_chain_predictions(context: StudyContext, name: str = "held") -> OutOfFoldPredictions:
    """Return the predictions of the variant `name` on the first corpus's main layer.

    `name` is one of `LOGISTIC_VARIANTS` or `RIDGE_VARIANTS`. "held" is the rate-capped variant.
    """
    probe = build_untuned_probe(context)
    dataset = _build_placebo_dataset(context) if name == "placebo" else probe.dataset
    if name in RIDGE_VARIANTS:
        fits = dataset.add_array(
            "ridge-chains", fit_ridge_chains, features=probe.features, C=probe.C
        )
        variant_index = RIDGE_VARIANTS.index(name)
    else:
        fits = _build_all_logistic_fits(context)
        variant_index = LOGISTIC_VARIANTS.index(name)
    return _select_variant(f"{name}-chain", dataset, fits, variant_index)


def build_rate_capped_chain(probe: ProbeSpec) -> OutOfFoldPredictions:
    """Return rate-capped recursive probes with the rows, features and first penalty of `probe`."""
    fits = _build_logistic_fits(f"{probe.name}-chains", probe, placebo_labels=None)
    return _select_variant(f"{probe.name}-chain", probe.dataset, fits, variant_index=0)


def detect_relaxed_diagonals(predictions: OutOfFoldPredictions) -> Stage[DiagonalSummary]:
    """Return the diagonals of `predictions` whose cells need not be peaks, with one gap allowed."""
    return predictions.detect_diagonals("relaxed", peaks_only=False, max_gaps=1)


def build_firing_summary(context: StudyContext, name: str) -> Stage[FiringSummary]:
    """Return the record of how often the variant `name` fires at each offset."""
    predictions = build_chain_predictions(context, name)
    return predictions.dataset.add_record(
        f"{name}-chain-links",
        summarise_firing,
        logits=predictions.scores,
        threshold=context.config.get_settings(RecursiveProbeSettings).chain_threshold,
    )


def build_label_counts(context: StudyContext) -> Stage[pd.DataFrame]:
    """Return the record of the rate-capped variant's `ChainFits.label_counts`."""
    fits = _build_all_logistic_fits(context)
    return context.graph.add_record("held-chain-lessons", get_label_counts, fits=fits)


def _build_placebo_words(context: StudyContext) -> Stage[tuple[tuple[str, ...], ...]]:
    return build_first_dataset(context).add_record(
        "chain-placebo-words",
        sample_placebo_sets,
        response_table=context.datasets.first_corpus,
        excluded_words=context.datasets.event_spec.words,
        set_count=1,
    )


def _build_placebo_dataset(context: StudyContext) -> LabeledDataset:
    event_spec = derive_setting(_build_placebo_event_spec, _build_placebo_words(context))
    return replace(build_first_dataset(context), name="chain-placebo", event_spec=event_spec)


def _build_placebo_event_spec(word_sets: tuple[tuple[str, ...], ...]) -> EventSpec:
    return EventSpec(word_sets[0])


def _build_all_logistic_fits(context: StudyContext) -> Stage[ChainFits]:
    placebo_labels = _build_placebo_dataset(context).labels
    return _build_logistic_fits("logistic-chains", build_untuned_probe(context), placebo_labels)


def _build_logistic_fits(
    name: str, probe: ProbeSpec, placebo_labels: Stage[Labels] | None
) -> Stage[ChainFits]:
    settings = probe.dataset.context.config.get_settings(RecursiveProbeSettings)
    return probe.dataset.add_array(
        name,
        fit_logistic_chains,
        features=probe.features,
        placebo_labels=placebo_labels,
        C=probe.C,
        threshold=settings.chain_threshold,
        max_positive_rate=settings.held_to,
    )


def _select_variant(
    name: str, dataset: LabeledDataset, fits: Stage[ChainFits], variant_index: int
) -> OutOfFoldPredictions:
    scores = dataset.context.graph.add_view(
        f"{name}-scores", select_variant_logits, fits=fits, variant_index=variant_index
    )
    return OutOfFoldPredictions(name, dataset, scores)
