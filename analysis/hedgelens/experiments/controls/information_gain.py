"""The information that activations add to the text baseline and to a cross-model probe."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import Capability
from hedgelens.experiments.controls import PART, tuning
from hedgelens.experiments.controls.tuning import (
    TUNED_PREDICTOR_LABELS,
    TuningSettings,
    build_confirmation_probe,
    build_cross_model_probe,
    build_text_baseline,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import select_token_scores
from hedgelens.pipeline.probe_stages import ProbeSpec
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing import crossfit, metrics
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_count
from hedgelens.stats.estimates import Curve
lazy from hedgelens.reporting.results import Results

# For each baseline, the predictor that also has the activations. Records store these keys.
WITH_ACTIVATIONS = {
    "text": "text_and_state",
    "observer": "observer_and_state",
    "text_and_observer": "text_and_observer_and_state",
}
PREDICTOR_LABELS = {
    "position": TUNED_PREDICTOR_LABELS["position"],
    "ngrams": TUNED_PREDICTOR_LABELS["ngrams"],
    "text": TUNED_PREDICTOR_LABELS["text"],
    "observer": TUNED_PREDICTOR_LABELS["observer"],
    "text_and_observer": "Text and cross-model",
    "state": TUNED_PREDICTOR_LABELS["state"],
    "text_and_state": "Text and activations",
    "observer_and_state": "Cross-model and activations",
    "text_and_observer_and_state": "All three",
    "logits": "Logits",
}
TEXT_LABEL, CROSS_MODEL_LABEL, BOTH_LABEL = "Text baseline", "Cross-model probe", "Both"

_BASELINE_COLOURS = {
    TEXT_LABEL: charts.BASELINE_COLOUR,
    CROSS_MODEL_LABEL: charts.SKY,
    BOTH_LABEL: charts.INDIGO,
}
# By the name that the record stores.
_RANKING_METRICS = {
    "auc": metrics.compute_auc,
    "auc_within_responses": metrics.compute_auc_within_responses,
    "average_precision": metrics.compute_average_precision,
}
_METRIC_LABELS = {"auc": "AUC", "auc_within_responses": "Within", "average_precision": "AP"}
_TABLE_OFFSETS = (1, 2, 5, 10)


@dataclass(frozen=True)
class InformationGain:
    """The held-out bits per event that the activations save over each baseline, by offset.

    Attributes:
        over_text: Over the n-gram and bag-of-words baseline.
        over_observer: Over the cross-model probe, if the study has one.
        over_both: Over those two together, likewise.
        within_responses: The gain over the text baseline as an AUC within responses.
    """

    over_text: Curve
    over_observer: Curve | None
    over_both: Curve | None
    within_responses: Curve

    def get_curves_by_label(self) -> dict[str, Curve]:
        """Return the gain in bits over each baseline that the study has, by its label."""
        curves = {
            TEXT_LABEL: self.over_text,
            CROSS_MODEL_LABEL: self.over_observer,
            BOTH_LABEL: self.over_both,
        }
        return {label: curve for label, curve in curves.items() if curve is not None}


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the confirmation corpus, its labels, and the comparisons of its predictors."""
    probe = build_confirmation_probe(context)
    yield probe.dataset.corpus
    yield probe.dataset.labels
    yield build_information_gain(probe)
    yield build_predictor_comparison(context)


def build_predictor_scores(
    probe: ProbeSpec, *, with_observer: bool = True
) -> dict[str, Stage[np.ndarray]]:
    """Return the out-of-fold logits of `probe`, of its baselines, and of their combinations.

    The keys are those of `PREDICTOR_LABELS`. All predictors are calibrated in the same way, so
    none gains from calibration alone. With `with_observer` they include the cross-model probe,
    if the study has one.
    """
    text = build_text_baseline(probe)
    scores = {"state": probe.scores, "text": text.scores}
    scores[WITH_ACTIVATIONS["text"]] = text.stack_with(probe)
    if with_observer and probe.dataset.context.config.get_settings(TuningSettings).observer:
        cross_model = build_cross_model_probe(probe)
        scores["observer"] = cross_model.scores
        scores[WITH_ACTIVATIONS["observer"]] = cross_model.stack_with(probe)
        scores["text_and_observer"] = text.stack_with(cross_model)
        scores[WITH_ACTIVATIONS["text_and_observer"]] = text.stack_with(cross_model, probe)
    return scores


def build_information_gain(probe: ProbeSpec) -> Stage[InformationGain]:
    """Return the record of what `probe` adds to each of its baselines."""
    return probe.dataset.add_record(
        f"{probe.name}-bits", measure_information_gain, scores=build_predictor_scores(probe)
    )


def build_predictor_comparison(context: StudyContext) -> Stage[pd.DataFrame]:
    """Return the record of every predictor's metrics on the confirmation corpus."""
    probe = build_confirmation_probe(context)
    scores = {name: build_text_baseline(probe, name).scores for name in ("position", "ngrams")}
    scores |= build_predictor_scores(probe)
    if context.has_capability(Capability.TARGET_PROBABILITY):
        scores["logits"] = probe.dataset.add_array(
            "logits-scores",
            fit_logit_baseline,
            token_scores=select_token_scores(context, probe.dataset.corpus),
            offset_count=probe.offset_count,
        )
    return probe.dataset.add_record("forecasters", compare_predictors, scores=scores)


def measure_information_gain(scores: dict[str, np.ndarray], labels: Labels) -> InformationGain:
    """Compare each baseline in `scores` with the predictor that also has the activations.

    Args:
        scores: By predictor, the out-of-fold logits with shape `(row_count, offset_count)`.
        labels: The labels of those rows.
    """
    gains = {
        baseline: metrics.compute_information_gain(scores[baseline], scores[joint], labels)
        for baseline, joint in WITH_ACTIVATIONS.items()
        if baseline in scores
    }
    text_auc, joint_auc = (
        metrics.evaluate_metric_by_column(
            metrics.compute_auc_within_responses, scores[name], labels
        )
        for name in ("text", WITH_ACTIVATIONS["text"])
    )
    return InformationGain(
        over_text=gains["text"],
        over_observer=gains.get("observer"),
        over_both=gains.get("text_and_observer"),
        within_responses=Curve.from_statistic(joint_auc - text_auc),
    )


def fit_logit_baseline(token_scores: pd.DataFrame, labels: Labels, offset_count: int) -> np.ndarray:
    """Predict events from the model's entropy and target probability at each anchor.

    Returns out-of-fold logits, shape `(row_count, offset_count)`.
    """
    entropy, probability = labels.select_anchor_rows(token_scores[["entropy", "mass"]].to_numpy()).T
    X = np.column_stack([entropy, probability, np.log(probability + 1e-12)])
    Y = labels.build_label_matrix(list_offsets(offset_count))
    return crossfit.cross_fit(X, Y, labels.row_folds, crossfit.make_logistic_fit(1.0))


def compare_predictors(scores: dict[str, np.ndarray], labels: Labels) -> pd.DataFrame:
    """Return a row per predictor (`forecaster`), `metric` and `offset`, with its estimate.

    `scores` is as in `measure_information_gain`. The metric "bits" is the information gain over
    the held-out base rate.
    """
    Y = labels.build_label_matrix(list_offsets(scores["state"].shape[1]))
    constant_feature = np.zeros((len(Y), 1), np.float32)
    base_rate_logits = crossfit.cross_fit(
        constant_feature, Y, labels.row_folds, crossfit.make_logistic_fit(1.0)
    )
    tables = []
    for predictor, logits in scores.items():
        curves = {"bits": metrics.compute_information_gain(base_rate_logits, logits, labels)}
        for metric_name, metric in _RANKING_METRICS.items():
            statistic = metrics.evaluate_metric_by_column(metric, logits, labels, Y)
            curves[metric_name] = Curve.from_statistic(statistic)
        for metric_name, curve in curves.items():
            tables.append(curve.curve.assign(forecaster=predictor, metric=metric_name))
    return pd.concat(tables, ignore_index=True)


def load_information_gain(results: Results) -> InformationGain:
    """Return the information gain on the whole confirmation corpus."""
    return results.read(build_information_gain(build_confirmation_probe(results.context)))


def load_confirmation_labels(results: Results) -> Labels:
    """Return the labels of the confirmation corpus."""
    return results.read(build_confirmation_probe(results.context).dataset.labels)


@figure(
    "bits",
    "What the activations add to each baseline.",
    "Held-out bits per {hedge} on the confirmation corpus, with paired intervals.",
    explorer_view=lambda results: "kind=hit",
)
def plot_information_gain(results: Results) -> Figure:
    curves = load_information_gain(results).get_curves_by_label()
    data = stack_tables({label: curve.curve for label, curve in curves.items()})
    chart = charts.plot_curves(
        data,
        _BASELINE_COLOURS,
        "The activations, added to…",
        f"Bits per {results.target.name} (square-root scale)",
        rule=0,
        scale={"type": "sqrt"},
        ticks=[-1, -0.1, 0, 0.1, 0.25, 0.5, 1, 2, 4, 8],
    )
    return Figure(
        data.rename(columns={"series": "baseline"}), chart.properties(width=480, height=220)
    )


@table(
    "forecasters",
    "Every predictor on the confirmation corpus.",
    'Bits are those saved per {hedge} over the base rate. "Within" is the AUC within responses, '
    'and "AP" the average precision. The logits are the model\'s own entropy and next-token '
    "probability of {a_hedge} at the anchor.",
)
def tabulate_predictors(results: Results) -> TableRows:
    comparison = results.read(build_predictor_comparison(results.context))
    values = comparison.set_index(["forecaster", "metric", "offset"])["value"]
    offsets = [offset for offset in _TABLE_OFFSETS if offset <= results.study.probes.offsets]
    ranking_offset = offsets[-2]
    for predictor, label in PREDICTOR_LABELS.items():
        if predictor not in values:
            continue
        row: dict[str, Any] = {"Predictor": label}
        for offset in offsets:
            row[f"Bits at {offset}"] = values[predictor, "bits", offset]
        for metric, metric_label in _METRIC_LABELS.items():
            row[f"{metric_label} at {ranking_offset}"] = values[predictor, metric, ranking_offset]
        yield row


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    prompt_count = len(tuning.load_confirmation_corpus(results.context).prompts)
    baselines = "the text baseline, an n-gram and bag-of-words model"
    if results.study.get_settings(TuningSettings).observer:
        baselines += ", to the cross-model probe, and to both together"
    return (
        "The controlled probe is the tuned probe refitted on the confirmation corpus: "
        f"{format_count(prompt_count, 'prompt')} that played no part in tuning. "
        f"We added its scores to {baselines}. The information gain is the held-out log loss that "
        f"this saves, in bits per {results.target.name}. It is zero if the activations hold "
        "nothing that the baseline lacks."
    )


EXPERIMENT = Experiment(
    name="information_gain",
    dependencies=[tuning.EXPERIMENT],
    build_stages=build_stages,
    uses_target_probability=True,
    estimate_work=lambda context: WorkEstimate(probe_fits=6),
    section=ReportSection(
        part=PART, title="What the activations add to the baselines", describe=describe_experiment
    ),
    exhibits=[plot_information_gain, tabulate_predictors],
    result_members={"added": load_information_gain, "confirmation": load_confirmation_labels},
)
