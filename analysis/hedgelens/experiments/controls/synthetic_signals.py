"""A positive control: whether the detector recovers a synthetic signal in real activations."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, NamedTuple

import numpy as np
import pandas as pd
from pydantic import Field, PositiveFloat, PositiveInt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings
from hedgelens.config.settings import Settings
from hedgelens.config.study_schema import StudyConfig
from hedgelens.errors import InputError
from hedgelens.experiments.controls import PART, tuning
from hedgelens.experiments.controls.tuning import build_tuned_probe
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import OutOfFoldPredictions, ProbeSpec, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.categories import (
    DiagonalSummary,
    compute_distance_to_nearest,
    mask_targeted_events,
)
from hedgelens.probing.labels import Labels
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_list, format_percent
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results


class SignalGrid(Settings):
    """The table `[controls.planted]`: a signal for each lead and strength."""

    leads: tuple[PositiveInt, ...]
    strengths: tuple[PositiveFloat, ...]
    cancellation_rate: float = Field(ge=0, lt=1)


class SyntheticSignalSettings(ExperimentSettings):
    """The synthetic signals, which `[controls]` requires."""

    section: ClassVar[str] = "controls"

    planted: SignalGrid

    def validate_in_study(self, study: StudyConfig) -> None:
        max_lead = max(self.planted.leads, default=0)
        if max_lead > study.probes.offsets:
            raise ValueError(
                f"controls.planted.leads has {max_lead}; expected at most probes.offsets "
                f"({study.probes.offsets})"
            )


class Signal(NamedTuple):
    """How many tokens before its target a signal starts, and its norm in standardised units."""

    lead: int
    strength: float


@dataclass(frozen=True)
class SignalRecovery:
    """What the detector finds of one synthetic signal.

    Attributes:
        recall: The share of the signals before real events that have a diagonal.
        cancellation_recall: The same share of the cancelled signals.
        lead_bias: The mean of the measured lead minus the true one.
    """

    recall: Estimate
    cancellation_recall: Estimate
    lead_bias: Estimate


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield each probe's signal targets, and its heatmap, diagonals and recovery of each signal."""
    for probe in build_probes(context).values():
        yield build_signal_targets(probe)
        for signal in list_signals(context):
            predictions = build_signal_predictions(probe, signal)
            yield predictions.heatmap
            yield predictions.detect_diagonals()
            yield build_recovery(probe, signal)


def build_probes(context: StudyContext) -> dict[str, ProbeSpec]:
    """Return the probes that are tested, by name."""
    return {"untuned": build_untuned_probe(context), "tuned": build_tuned_probe(context)}


def list_signals(context: StudyContext) -> list[Signal]:
    """Return the signal for each of the study's leads and strengths."""
    grid = context.config.get_settings(SyntheticSignalSettings).planted
    return list(itertools.starmap(Signal, itertools.product(grid.leads, grid.strengths)))


def build_signal_targets(probe: ProbeSpec) -> Stage[pd.DataFrame]:
    """Return the record of the positions that signals point to, in the rows of `probe`."""
    config = probe.dataset.context.config
    return probe.dataset.add_record(
        f"{probe.name}-planted-events",
        sample_signal_targets,
        cancellation_rate=config.get_settings(SyntheticSignalSettings).planted.cancellation_rate,
        min_distance=config.diagonals.near_within,
    )


def build_signal_predictions(probe: ProbeSpec, signal: Signal) -> OutOfFoldPredictions:
    """Return the predictions of `probe`, refitted on its activations with `signal` added."""
    name = f"{probe.name}-planted-{signal.lead}-at-{signal.strength:g}"
    activations = probe.dataset.context.graph.add_view(
        f"{name}-states",
        add_synthetic_signal,
        activations=probe.features,
        labels=probe.dataset.labels,
        targets=build_signal_targets(probe),
        lead=signal.lead,
        strength=signal.strength,
    )
    return replace(probe, name=name, features=activations).predictions


def build_recovery(probe: ProbeSpec, signal: Signal) -> Stage[SignalRecovery]:
    """Return the record of what the diagonals of `probe` recover of `signal`."""
    predictions = build_signal_predictions(probe, signal)
    return probe.dataset.add_record(
        f"{predictions.name}-recovered-diagonals",
        measure_recovery,
        summary=predictions.detect_diagonals(),
        targets=build_signal_targets(probe),
        lead=signal.lead,
        max_distance=probe.dataset.context.config.diagonals.hit_within,
    )


def sample_signal_targets(
    labels: Labels, cancellation_rate: float, min_distance: int
) -> pd.DataFrame:
    """Return every event, and enough other positions to make up `cancellation_rate` of the rows.

    The columns are `response`, `position` and `cancelled`. A cancelled position is more than
    `min_distance` tokens from every event and from the start of its response.
    """
    events = labels.hedges[["response", "position"]]
    positions = pd.DataFrame({"response": labels.row_responses, "position": labels.row_anchors + 1})
    distances = compute_distance_to_nearest(positions["response"], positions["position"], events)
    candidates = positions[(distances > min_distance) & (positions["position"] > min_distance)]
    cancelled_count = round(len(events) * cancellation_rate / (1 - cancellation_rate))
    cancelled = candidates.sample(min(cancelled_count, len(candidates)), random_state=labels.seed)
    return pd.concat([events.assign(cancelled=False), cancelled.assign(cancelled=True)])


def add_synthetic_signal(
    activations: np.ndarray, labels: Labels, targets: pd.DataFrame, lead: int, strength: float
) -> np.ndarray:
    """Return `activations`, `(token_count, width)`, with a signal before each of `targets`.

    Each offset up to `lead` has its own random direction, whose norm is `strength` once the columns
    are standardised. A cancelled target has no signal at offset 1.
    """
    directions = np.random.default_rng(labels.seed).standard_normal((lead, activations.shape[1]))
    directions *= strength / np.linalg.norm(directions, axis=1, keepdims=True)
    directions *= activations.std(axis=0)
    modified_activations = np.array(activations)
    for offset, direction in enumerate(directions, start=1):
        active = targets[targets["position"] >= offset]
        if offset == 1:
            active = active[~active["cancelled"]]
        rows = labels.first_rows[active["response"]] + active["position"] - offset
        modified_activations[labels.stored_rows[rows]] += direction
    return modified_activations


def measure_recovery(
    summary: DiagonalSummary, labels: Labels, targets: pd.DataFrame, lead: int, max_distance: int
) -> SignalRecovery:
    """Match `targets` with the diagonals of `summary` that point within `max_distance` of them.

    A target that is too near the start of its response for the whole `lead` is omitted.
    """
    targets = targets[targets["position"] >= lead].reset_index(drop=True)
    responses, is_cancelled = targets["response"], targets["cancelled"].to_numpy()
    is_detected = mask_targeted_events(targets, summary.diagonals, max_distance)
    pairs = targets[~is_cancelled].reset_index().merge(summary.diagonals, on="response")
    pairs = pairs[(pairs["target"] - pairs["position"]).abs() <= max_distance]
    measured_leads = (pairs["position"] - pairs["anchor"]).groupby(pairs["index"]).max()
    return SignalRecovery(
        recall=labels.estimate_proportion(responses[~is_cancelled], is_detected[~is_cancelled]),
        cancellation_recall=labels.estimate_proportion(
            responses[is_cancelled], is_detected[is_cancelled]
        ),
        lead_bias=summarise_statistic(
            labels.compute_mean(responses[measured_leads.index], measured_leads - lead)
        ),
    )


def load_recovery(results: Results, probe: str) -> SignalRecovery:
    """Return the recovery of the shortest and weakest signal by `probe`, "untuned" or "tuned"."""
    probes = build_probes(results.context)
    if probe not in probes:
        raise InputError(f"`probe` is {probe!r}; expected one of {list(probes)}.")
    return results.read(build_recovery(probes[probe], min(list_signals(results.context))))


@table(
    "planted-commitments",
    "Synthetic signals that were added to real activations, and the share that the detector found.",
    "Any count of real cancellations is only as good as the recall at the weakest strength.",
)
def tabulate_recovery(results: Results) -> TableRows:
    for name, probe in build_probes(results.context).items():
        for signal in list_signals(results.context):
            recovery = results.read(build_recovery(probe, signal))
            yield {
                "Probe": name.capitalize(),
                "Lead": signal.lead,
                "Strength": signal.strength,
                "Recall, kept": recovery.recall,
                "Recall, cancelled": recovery.cancellation_recall,
                "Error in lead": recovery.lead_bias,
            }


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    grid = results.study.get_settings(SyntheticSignalSettings).planted
    return (
        f"We added a synthetic signal to the activations before each {results.target.name} of the "
        "first corpus, and fitted the probes again. The signal is a random direction for each "
        f"offset up to its lead ({format_list(grid.leads)} tokens), and its strength is that "
        "direction's norm in standardised units. Up to "
        f"{format_percent(grid.cancellation_rate)} of the signals are cancelled: they point far "
        f"from any {results.target.name} and stop before k = 1. Recall is the share of signals "
        "for which the detector finds a diagonal."
    )


EXPERIMENT = Experiment(
    name="synthetic_signals",
    settings=[SyntheticSignalSettings],
    dependencies=[tuning.EXPERIMENT],
    condition=lambda context: bool(list_signals(context)),
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=6),
    section=ReportSection(part=PART, title="Synthetic signals", describe=describe_experiment),
    exhibits=[tabulate_recovery],
    result_members={"recovered": lambda results: functools.partial(load_recovery, results)},
)
