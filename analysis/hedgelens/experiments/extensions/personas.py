"""The effect of a persona on the untuned probes' diagonals, and on activations for fixed text."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.conditions import Condition
from hedgelens.config.sections import Capability
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.extensions import PART, conditions
from hedgelens.experiments.extensions.conditions import SIDES
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import require_runnable_model
from hedgelens.pipeline.model_inputs import force_responses, select_activations
from hedgelens.pipeline.probe_stages import OutOfFoldPredictions, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.categories import DiagonalSummary, mask_targeted_events
from hedgelens.probing.fold_probes import FoldProbes
from hedgelens.probing.labels import Labels
from hedgelens.probing.offset_ranges import (
    NEAR_OFFSETS,
    Comparison,
    compare_statistics_by_key,
    compute_range_aucs,
)
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_list
lazy from hedgelens.reporting.results import Results


@dataclass(frozen=True)
class DiagonalComparison:
    """The diagonals under a persona, against those of its reference.

    Attributes:
        count: The number of diagonals.
        length: Their mean length.
        coverage: The share of events that a diagonal targets.
    """

    count: Comparison
    length: Comparison
    coverage: Comparison


@dataclass(frozen=True)
class ReplayComparison:
    """The same responses and probes, teacher-forced under a persona against as generated.

    Attributes:
        signal: The probes' mean logit before an event minus that elsewhere, over `NEAR_OFFSETS`.
        log2_probability: The mean log2 of the target probability at the positions of events.
        auc: The mean AUC over `NEAR_OFFSETS`.
    """

    signal: Comparison
    log2_probability: Comparison
    auc: Comparison


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield each persona's diagonals, and the replay of each condition that sets `reread`."""
    for name in select_personas(context):
        for predictions in _build_matched_predictions(context, name).values():
            yield predictions.heatmap
            yield predictions.detect_diagonals()
        yield build_diagonal_comparison(context, name)
    for name in select_replayed_conditions(context):
        yield tuning.build_fold_probes(context)
        yield build_replay_comparison(context, name)


def select_personas(context: StudyContext) -> dict[str, Condition]:
    """Return the conditions of the kind "persona", by name."""
    return {
        name: condition
        for name, condition in conditions.get_conditions(context).items()
        if condition.kind == "persona"
    }


def select_replayed_conditions(context: StudyContext) -> dict[str, Condition]:
    """Return the conditions that set `reread`, or none if there is no target probability."""
    if not context.has_capability(Capability.TARGET_PROBABILITY):
        return {}
    return {
        name: condition
        for name, condition in conditions.get_conditions(context).items()
        if condition.reread
    }


def build_diagonal_comparison(context: StudyContext, name: str) -> Stage[DiagonalComparison]:
    """Return the record that compares the diagonals of the persona `name` with its reference's."""
    predictions = _build_matched_predictions(context, name)
    return context.graph.add_record(
        f"condition-{name}-compared-diagonals",
        compare_diagonals,
        summaries={side: predictions[side].detect_diagonals() for side in SIDES},
        labels={side: predictions[side].dataset.labels for side in SIDES},
        hit_within=context.config.diagonals.hit_within,
    )


def build_replay_comparison(context: StudyContext, name: str) -> Stage[ReplayComparison]:
    """Return the record of the first corpus's responses, forced under the condition `name`."""
    reference, probe = conditions.build_condition_sides(context, name)
    layer, words = tuning.get_tuned_layer(context), context.datasets.event_spec.words
    corpus = require_runnable_model(context.datasets.first_corpus)
    replay = force_responses(context, require_runnable_model(probe.dataset.corpus), corpus, [layer])
    sources = dict(zip(SIDES, (corpus, replay), strict=True))
    return reference.dataset.add_record(
        f"condition-{name}-reread",
        compare_replays,
        activations={side: select_activations(source, layer) for side, source in sources.items()},
        token_scores={side: source.get_scores(words) for side, source in sources.items()},
        probes=tuning.build_fold_probes(context),
    )


def _build_matched_predictions(context: StudyContext, name: str) -> dict[str, OutOfFoldPredictions]:
    """Use the untuned penalty, because tuned probes give too few diagonals to compare."""
    probes, untuned = conditions.build_condition_sides(context, name), build_untuned_probe(context)
    predictions = {}
    for side, probe, other in zip(SIDES, probes, reversed(probes), strict=True):
        prefix = f"condition-{name}-{side}"
        probe = replace(probe, penalties=untuned.penalties, offset_count=untuned.offset_count)
        scores = conditions.build_matched_scores(prefix, probe, other)
        predictions[side] = OutOfFoldPredictions(prefix, probe.dataset, scores)
    return predictions


def compare_diagonals(
    summaries: dict[str, DiagonalSummary], labels: dict[str, Labels], hit_within: int
) -> DiagonalComparison:
    """Compare the diagonals of the two `SIDES`, which key `summaries` and `labels`.

    An event is covered if it is at most `hit_within` tokens from the target of a diagonal.
    """

    def compute_statistics(side: str) -> dict[str, np.ndarray]:
        diagonals, events = summaries[side].diagonals, labels[side].hedges
        is_covered = mask_targeted_events(events, diagonals, hit_within)
        return {
            "count": labels[side].compute_sum(diagonals["response"]),
            "length": labels[side].compute_mean(diagonals["response"], diagonals["length"]),
            "coverage": labels[side].compute_mean(events["response"], is_covered),
        }

    return DiagonalComparison(**compare_statistics_by_key(*map(compute_statistics, SIDES)))


def compare_replays(
    activations: dict[str, np.ndarray],
    token_scores: dict[str, pd.DataFrame],
    probes: FoldProbes,
    labels: Labels,
) -> ReplayComparison:
    """Compare two passes over the same responses, keyed by `SIDES`.

    Args:
        activations: Each pass's activations, shape `(token_count, width)`.
        token_scores: A row per token of each pass, with the target probability in `mass`.
        probes: The probes of each fold, which were fitted on the reference.
        labels: The labels of the responses.
    """
    first_offset, last_offset = NEAR_OFFSETS
    event_rows = labels.get_event_rows(labels.hedges)

    def compute_mean_logit(logits: np.ndarray, mask: np.ndarray) -> np.ndarray:
        return labels.compute_mean(labels.row_responses[np.nonzero(mask)[0]], logits[mask])

    def compute_statistics(side: str) -> dict[str, np.ndarray]:
        logits = probes.compute_logits(labels.select_anchor_rows(activations[side]), labels)
        near_logits = logits[:, first_offset - 1 : last_offset]
        Y = labels.build_label_matrix(range(first_offset, first_offset + near_logits.shape[1]))
        signal = compute_mean_logit(near_logits, Y == 1) - compute_mean_logit(near_logits, Y == 0)
        probabilities = labels.select_anchor_rows(token_scores[side]["mass"].to_numpy())[event_rows]
        log2_probabilities = np.log2(np.where(probabilities > 0, probabilities, np.nan))
        event_responses = labels.row_responses[event_rows]
        return {
            "signal": signal,
            "log2_probability": labels.compute_mean(event_responses, log2_probabilities),
            "auc": compute_range_aucs(logits, labels)["near"],
        }

    return ReplayComparison(**compare_statistics_by_key(*map(compute_statistics, SIDES)))


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the cost of one replay for each condition that sets `reread`, and of the fits."""
    response_count = sum(
        len(context.datasets.load_condition_corpus(name).prompts)
        for name in select_replayed_conditions(context)
    )
    token_count = response_count * context.config.decoding.max_tokens
    return WorkEstimate(teacher_forced_tokens=token_count, probe_fits=3)


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    sentences = ["A persona is a condition that tells the model how to respond."]
    if select_personas(results.context):
        sentences.append(
            "Its diagonals are compared with those of its reference, from probes at the tuned "
            f"layer that are trained on equally many {results.target.plural} with the untuned "
            f"penalty (C = {results.study.probes.C:g}), since the tuned penalties give too few."
        )
    if replayed_conditions := select_replayed_conditions(results.context).values():
        labels = format_list(f"“{condition.label}”" for condition in replayed_conditions)
        sentences.append(
            f"The first corpus's responses were also teacher-forced under {labels}, and scored by "
            "the same tuned probes. The text is then fixed, so any change is due to the persona."
        )
    return " ".join(sentences)


@table(
    "persona-diagonals",
    "The untuned probe's diagonals under each persona, minus those of its reference.",
    "Coverage is the share of {hedges} that a diagonal targets.",
    condition=lambda results: bool(select_personas(results.context)),
)
def tabulate_persona_diagonals(results: Results) -> TableRows:
    for name, condition in select_personas(results.context).items():
        comparison = results.read(build_diagonal_comparison(results.context, name))
        yield {
            "Persona": condition.label,
            "Diagonals": comparison.count.other.value,
            "Change in count": comparison.count.change,
            "Change in length": comparison.length.change,
            "Change in coverage": comparison.coverage.change,
        }


@table(
    "rereadings",
    "The same responses teacher-forced under a persona, minus as they were generated.",
    '"log2 p" is the log2 of the next-token probability of {a_hedge} where one occurs. "Signal" is '
    "the probe's logit before one, minus its logit elsewhere.",
    condition=lambda results: bool(select_replayed_conditions(results.context)),
)
def tabulate_replays(results: Results) -> TableRows:
    for name, condition in select_replayed_conditions(results.context).items():
        comparison = results.read(build_replay_comparison(results.context, name))
        yield {
            "Persona": condition.label,
            "Change in log2 p": comparison.log2_probability.change,
            "Signal as generated": comparison.signal.reference.value,
            "Change in signal": comparison.signal.change,
            "Change in AUC": comparison.auc.change,
        }


EXPERIMENT = Experiment(
    name="personas",
    dependencies=[tuning.EXPERIMENT, conditions.EXPERIMENT],
    condition=lambda context: bool(select_personas(context) or select_replayed_conditions(context)),
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(part=PART, title="Personas", describe=describe_experiment),
    exhibits=[tabulate_persona_diagonals, tabulate_replays],
)
