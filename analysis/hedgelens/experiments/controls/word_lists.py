"""The information gain and the untuned diagonals for other word lists, such as kinds of hedge."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.cache.stages import Record, Stage
from hedgelens.experiments.controls import PART, information_gain, tuning
from hedgelens.experiments.controls.relabelling import (
    RelabellingSettings,
    build_relabelling_arguments,
    read_word_lists,
    relabel_events,
)
from hedgelens.experiments.controls.tuning import build_confirmation_probe
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import OutOfFoldPredictions, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing import crossfit, metrics
from hedgelens.probing.events import EventSpec
from hedgelens.probing.labels import Labels
from hedgelens.probing.logistic import Matrix
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results


@dataclass(frozen=True)
class WordListSummary:
    """How well one list's words are predicted on the confirmation corpus.

    Attributes:
        events: The number of matches.
        auc: The probe's AUC by offset.
        added: The information gain over the text baseline by offset, in bits per event.
    """

    events: int
    auc: dict[int, Estimate]
    added: dict[int, Estimate]


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the summaries of all lists, and each list's labels, heatmap and diagonals."""
    yield build_summaries(context)
    for list_name in read_word_lists(context):
        predictions = build_list_predictions(context, list_name)
        yield predictions.dataset.labels
        yield predictions.heatmap
        yield predictions.detect_diagonals()


def build_summaries(context: StudyContext) -> Stage[dict[str, WordListSummary]]:
    """Return the record of each list's summary, by name."""
    return build_confirmation_probe(context).dataset.add_record(
        "word-lists",
        summarise_word_lists,
        word_lists=read_word_lists(context),
        **build_relabelling_arguments(context),
    )


def build_list_predictions(context: StudyContext, list_name: str) -> OutOfFoldPredictions:
    """Return the untuned probes' predictions of the words of `list_name` on the first corpus."""
    probe, event_spec = build_untuned_probe(context), EventSpec(read_word_lists(context)[list_name])
    dataset = replace(probe.dataset, name=f"words-{list_name}", event_spec=event_spec)
    return replace(probe, name=dataset.name, dataset=dataset).predictions


def summarise_word_lists(
    activations: np.ndarray,
    text_features: Matrix,
    responses: pd.DataFrame,
    labels: Labels,
    word_lists: dict[str, Sequence[str]],
    probe_C: Sequence[float],
    text_C: Sequence[float],
    offsets: Sequence[int],
) -> dict[str, WordListSummary]:
    """Probe each of `word_lists` on the rows and folds of `labels`.

    `build_relabelling_arguments` describes the other arguments.
    """
    list_labels = {
        name: relabel_events(labels, responses, words) for name, words in word_lists.items()
    }
    Y = np.hstack([target.build_label_matrix(offsets) for target in list_labels.values()])

    def fit_all_lists(features: Matrix, C: Sequence[float]) -> np.ndarray:
        fit = crossfit.make_logistic_fit(list(C) * len(word_lists))
        X = labels.select_anchor_rows(features)
        return crossfit.cross_fit_twice(X, Y, labels.row_folds, fit)

    def evaluate_metric(metric: metrics.Metric, *fits: np.ndarray) -> np.ndarray:
        """Return the statistic with shape `(list_count, len(offsets), 1 + resample_count)`."""
        scores = crossfit.stack_predictions(fits, Y, labels.row_folds)
        statistic = metrics.evaluate_metric_by_column(metric, scores, labels, Y)
        return statistic.T.reshape(len(word_lists), len(offsets), -1)

    def summarise_by_offset(statistics: np.ndarray) -> dict[int, Estimate]:
        return dict(zip(offsets, map(summarise_statistic, statistics), strict=True))

    text_fits = fit_all_lists(text_features, text_C)
    probe_fits = fit_all_lists(activations, probe_C)
    auc = evaluate_metric(metrics.compute_auc, probe_fits)
    text_bits = evaluate_metric(metrics.compute_bits_per_event, text_fits)
    gain = text_bits - evaluate_metric(metrics.compute_bits_per_event, text_fits, probe_fits)
    return {
        name: WordListSummary(
            len(target.hedges), summarise_by_offset(auc[index]), summarise_by_offset(gain[index])
        )
        for index, (name, target) in enumerate(list_labels.items())
    }


@table(
    "other-words",
    "Other lists of words.",
    "Events and the bits that the activations add to the text baseline are from the confirmation "
    "corpus. Hits and cancellations are from the untuned probes on the first.",
)
def tabulate_word_lists(results: Results) -> TableRows:
    for name, summary in results.read(build_summaries(results.context)).items():
        diagonals = results.read(build_list_predictions(results.context, name).detect_diagonals())
        row: dict[str, Any] = {"List": name.replace("_", " ").capitalize()}
        row["Events"] = summary.events
        for offset, gain in summary.added.items():
            row[f"Bits at {offset}"] = gain
        row["Hits"] = diagonals.hit.count.value
        row["Cancelled"] = diagonals.cancellation.count.value
        yield row


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings = results.study.get_settings(RelabellingSettings)
    list_count = format_count(len(settings.word_lists), "other word list")
    return (
        f"We labelled the same responses with {list_count} in place of the "
        f"{results.target.plural}. For each list we measured the information gain over the text "
        f"baseline at k = {format_list(settings.placebo_offsets)}, and counted the untuned "
        "probe's hits and cancellations."
    )


EXPERIMENT = Experiment(
    name="word_lists",
    settings=[RelabellingSettings],
    dependencies=[tuning.EXPERIMENT, information_gain.EXPERIMENT],
    condition=lambda context: bool(context.config.get_settings(RelabellingSettings).word_lists),
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=4),
    section=ReportSection(part=PART, title="Other word lists", describe=describe_experiment),
    exhibits=[tabulate_word_lists],
)
