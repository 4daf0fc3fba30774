"""Whether the study's events are easier to predict than other words of the same frequency."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import PositiveInt
lazy import altair as alt

from hedgelens.cache.stages import Stage
from hedgelens.config.sections import ExperimentSettings
from hedgelens.experiments.controls import PART, information_gain, tuning
from hedgelens.experiments.controls.relabelling import (
    RelabellingSettings,
    build_relabelling_arguments,
    read_word_lists,
    relabel_events,
)
from hedgelens.experiments.controls.tuning import build_confirmation_probe
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing import crossfit, metrics
from hedgelens.probing.labels import Labels
from hedgelens.probing.logistic import Matrix
from hedgelens.probing.nulls import sample_placebo_sets
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, figure
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.stats.bootstrap import compute_interval
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results

_PLACEBO_LABEL = "Placebo words"
_METRIC_TITLES = {"auc": "The probe's AUC", "gain": "The probe's AUC less the text's"}


class PlaceboSettings(ExperimentSettings):
    """The number of placebo word sets."""

    section: ClassVar[str] = "controls"

    placebo_sets: PositiveInt = 20


@dataclass(frozen=True)
class PlaceboRanking:
    """One statistic for the study's events, against its values for the placebo sets.

    Attributes:
        hedges: For the study's events.
        placebos: The mean over the placebo sets.
        excess: `hedges` minus `placebos`.
        rank: The rank of the study's events among all sets, from 1 for the highest.
    """

    hedges: Estimate
    placebos: Estimate
    excess: Estimate
    rank: Estimate


@dataclass(frozen=True)
class PlaceboComparison:
    """Means over `controls.placebo_offsets`.

    Attributes:
        sets: A row per `set` and `metric`. Set 0 is the study's events.
        auc: The probe's AUC.
        gain: The probe's AUC minus the text baseline's.
    """

    sets: pd.DataFrame
    auc: PlaceboRanking
    gain: PlaceboRanking


def build_placebo_comparison(context: StudyContext) -> Stage[PlaceboComparison]:
    """Return the record of the comparison. No placebo word is in any list of the study."""
    listed_words = set(context.datasets.event_spec.words).union(*read_word_lists(context).values())
    return build_confirmation_probe(context).dataset.add_record(
        "placebos",
        compare_with_placebos,
        excluded_words=sorted(listed_words),
        set_count=context.config.get_settings(PlaceboSettings).placebo_sets,
        **build_relabelling_arguments(context),
    )


def compare_with_placebos(
    activations: np.ndarray,
    text_features: Matrix,
    responses: pd.DataFrame,
    labels: Labels,
    excluded_words: Sequence[str],
    set_count: int,
    probe_C: Sequence[float],
    text_C: Sequence[float],
    offsets: Sequence[int],
) -> PlaceboComparison:
    """Probe the events of `labels`, and `set_count` placebo sets that avoid `excluded_words`.

    `build_relabelling_arguments` describes the other arguments.
    """
    word_sets = sample_placebo_sets(responses, labels, excluded_words, set_count)
    set_labels = [labels, *(relabel_events(labels, responses, words) for words in word_sets)]
    Y = np.hstack([target.build_label_matrix(offsets) for target in set_labels])

    def compute_mean_auc(features: Matrix, C: Sequence[float]) -> np.ndarray:
        fit = crossfit.make_logistic_fit(list(C) * len(set_labels))
        scores = crossfit.cross_fit(labels.select_anchor_rows(features), Y, labels.row_folds, fit)
        auc = metrics.evaluate_metric_by_column(metrics.compute_auc, scores, labels, Y)
        return auc.reshape(len(auc), len(set_labels), -1).mean(axis=2)

    auc = compute_mean_auc(activations, probe_C)
    gain = auc - compute_mean_auc(text_features, text_C)
    set_columns = {
        "set": range(len(set_labels)),
        "words": ["", *map(", ".join, word_sets)],
        "events": [len(target.hedges) for target in set_labels],
    }
    tables = [
        pd.DataFrame({**set_columns, "metric": metric, **compute_interval(statistic)})
        for metric, statistic in (("auc", auc), ("gain", gain))
    ]
    return PlaceboComparison(pd.concat(tables), rank_among_placebos(auc), rank_among_placebos(gain))


def rank_among_placebos(statistic: np.ndarray) -> PlaceboRanking:
    """Compare column 0 of `statistic`, `(1 + resample_count, 1 + set_count)`, with the others.

    The rank is undefined in a resample in which any set's value is.
    """
    event_values, placebo_values = statistic[:, 0], statistic[:, 1:]
    ranks = 1 + (placebo_values >= event_values[:, None]).sum(axis=1)
    placebo_means = placebo_values.mean(axis=1)
    return PlaceboRanking(
        hedges=summarise_statistic(event_values),
        placebos=summarise_statistic(placebo_means),
        excess=summarise_statistic(event_values - placebo_means),
        rank=summarise_statistic(np.where(np.isnan(statistic).any(axis=1), np.nan, ranks)),
    )


def load_placebo_comparison(results: Results) -> PlaceboComparison:
    """Return the comparison of the study's events with the placebo sets."""
    return results.read(build_placebo_comparison(results.context))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the probe's gain over the text is specific to the study's events."""
    yield judge_estimates(
        "beats_placebos",
        "Does the probe gain more on the text for {hedges} than for words as frequent?",
        "difference in that gain in AUC",
        build_exceedance_rule(0),
        [load_placebo_comparison(results).gain.excess],
    )


@figure("placebos", "{Hedges} among sets of other words that are as frequent.")
def plot_placebos(results: Results) -> Figure:
    data, event_label = load_placebo_comparison(results).sets, results.target.heading
    colour = charts.encode_colour({event_label: charts.EVENT_COLOUR, _PLACEBO_LABEL: charts.GREY})
    y_options: dict[str, Any] = {"title": "Mean over offsets", "scale": alt.Scale(zero=False)}
    panels = []
    for metric, title in _METRIC_TITLES.items():
        sets = data[data["metric"] == metric].drop(columns="words").dropna(subset="value")
        sets["series"] = np.where(sets["set"] == 0, event_label, _PLACEBO_LABEL)
        sets["rank"] = sets["value"].rank(ascending=False, method="first")
        axis = alt.Axis(labelAngle=0, values=[1, *range(5, len(sets) + 1, 5)])
        base = alt.Chart(sets).encode(x=alt.X("rank:O", title="Rank", axis=axis), color=colour)
        intervals = base.mark_rule().encode(y=alt.Y("low:Q", **y_options), y2="high:Q")
        points = base.mark_point(filled=True, opacity=1).encode(y=alt.Y("value:Q", **y_options))
        panels.append((intervals + points).properties(title=title, width=270, height=160))
    return Figure(data, alt.hconcat(*panels))


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    set_count = results.study.get_settings(PlaceboSettings).placebo_sets
    offsets = results.study.get_settings(RelabellingSettings).placebo_offsets
    return (
        f"We fitted the controlled probe and the text baseline to {format_count(set_count, 'set')} "
        "of placebo words: arbitrary words that are about as frequent as the "
        f"{results.target.plural}. Each AUC is a mean over k = {format_list(offsets)}. If "
        f"{results.target.plural} are special, the probe should gain more on the text baseline "
        "for them than for the placebos."
    )


EXPERIMENT = Experiment(
    name="placebos",
    settings=[PlaceboSettings, RelabellingSettings],
    dependencies=[tuning.EXPERIMENT, information_gain.EXPERIMENT],
    build_stages=lambda context: [build_placebo_comparison(context)],
    estimate_work=lambda context: WorkEstimate(probe_fits=3),
    section=ReportSection(part=PART, title="Placebo words", describe=describe_experiment),
    exhibits=[plot_placebos],
    evaluate_findings=evaluate_findings,
    result_members={"placebos": load_placebo_comparison},
)
