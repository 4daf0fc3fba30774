"""The information gain on each half of the confirmation corpus, and its findings."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from hedgelens.cache.stages import Record, Stage
from hedgelens.experiments.controls import PART, information_gain, tuning
from hedgelens.experiments.controls.information_gain import (
    TEXT_LABEL,
    InformationGain,
    build_information_gain,
    load_information_gain,
)
from hedgelens.experiments.controls.tuning import build_half_probes
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.offset_ranges import FAR_OFFSETS, LAST_OFFSET, NEAR_OFFSETS
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.stats.bootstrap import divide_or_nan
from hedgelens.stats.estimates import Curve
lazy from hedgelens.reporting.results import Results


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the labels and the information gain of each half, and the spread between them."""
    for probe in build_half_probes(context):
        yield probe.dataset.labels
        yield build_information_gain(probe)
    yield build_spread(context)


def build_spread(context: StudyContext) -> Stage[float]:
    """Return the record of the difference between the halves, in standard errors."""
    first, second = map(build_information_gain, build_half_probes(context))
    return context.graph.add_record("halves-spread", compute_spread, first=first, second=second)


def compute_spread(first: InformationGain, second: InformationGain) -> float:
    """Return the root mean square, over offsets, of the z-score of the halves' difference.

    It is about 1 if the intervals, which omit the variance of refitting, have the right width.
    """
    differences = (first.over_text - second.over_text).resamples.astype(float)
    z_scores = divide_or_nan(differences[0], differences[1:].std(axis=0))
    return np.sqrt(np.mean(z_scores**2))


def load_half_gains(results: Results) -> list[InformationGain]:
    """Return the information gain on each half of the confirmation corpus."""
    probes = build_half_probes(results.context)
    return [results.read(build_information_gain(probe)) for probe in probes]


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the activations add to each baseline, on all data and on each half."""
    return judge_information_gains([load_information_gain(results), *load_half_gains(results)])


def judge_information_gains(gains: Sequence[InformationGain]) -> Iterator[Finding]:
    """Yield a finding for each baseline of `gains`: those on all data, then on each half."""
    first_offset, last_offset = NEAR_OFFSETS
    baselines: list[tuple[str, str, list[Curve | None]]] = [
        ("adds_to_text", "the n-gram and bag-of-words baseline", [g.over_text for g in gains]),
        ("adds_to_observer", "a cross-model probe", [g.over_observer for g in gains]),
        ("adds_to_both", "those two baselines together", [g.over_both for g in gains]),
    ]
    for name, baseline, curves in baselines:
        estimates = [
            curve.over(first_offset, min(last_offset, len(curve.curve)))
            for curve in curves
            if curve is not None
        ]
        if estimates:
            yield judge_estimates(
                name,
                f"Do the activations add to {baseline}?",
                f"bits per {{hedge}} at k = {first_offset} to {last_offset}",
                build_exceedance_rule(0),
                estimates,
            )


@table(
    "in-halves",
    "Bits added in each half of the confirmation corpus, with probes of its own.",
    "The horizon is the last offset up to which every interval from k = 2 is above zero; the "
    f"halves stop at k = {LAST_OFFSET}. Their spread is about 1 if the intervals are as wide as "
    "they should be.",
)
def tabulate_halves(results: Results) -> TableRows:
    whole_gain, (first_gain, second_gain) = load_information_gain(results), load_half_gains(results)
    gains = {"Whole": whole_gain, "First half": first_gain, "Second half": second_gain}
    for sample, gain in gains.items():
        for baseline, curve in gain.get_curves_by_label().items():
            yield _build_row(sample, baseline, curve) | {"Horizon": curve.horizon()}
    yield _build_row("Whole, as AUC within responses", TEXT_LABEL, whole_gain.within_responses)
    yield {
        "Sample": "Spread of the halves",
        "Over": TEXT_LABEL,
        _format_offset_range(NEAR_OFFSETS): results.read(build_spread(results.context)),
    }


def _build_row(sample: str, baseline: str, curve: Curve) -> dict[str, Any]:
    row: dict[str, Any] = {"Sample": sample, "Over": baseline}
    for offset_range in (NEAR_OFFSETS, FAR_OFFSETS):
        row[_format_offset_range(offset_range)] = curve.over(*offset_range)
    return row


def _format_offset_range(offset_range: tuple[int, int]) -> str:
    return f"k = {offset_range[0]}–{offset_range[1]}"


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    last_offset = min(LAST_OFFSET, results.study.probes.offsets)
    return (
        "We split the confirmation corpus into two halves by group of prompts, and fitted the "
        f"probes and the baselines again within each half, up to k = {last_offset}. The halves "
        "share no response, so a finding that holds in both has been replicated. Their "
        "difference also tests the intervals, which omit the variance of refitting."
    )


EXPERIMENT = Experiment(
    name="halves",
    dependencies=[tuning.EXPERIMENT, information_gain.EXPERIMENT],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=3),
    section=ReportSection(
        part=PART, title="The information gain in each half", describe=describe_experiment
    ),
    exhibits=[tabulate_halves],
    evaluate_findings=evaluate_findings,
    result_members={"added_in_halves": load_half_gains},
)
