"""The diagonal detector against chance, against an n-gram model, and under other settings."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings
from hedgelens.config.study_schema import Detector, Threshold
from hedgelens.experiments.controls import PART, calibration, tuning
from hedgelens.experiments.controls.tuning import build_confirmation_probe, build_text_baseline
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import ProbeSpec, build_untuned_probe
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.categories import (
    CATEGORIES,
    categorise_diagonals,
    find_corpus_diagonals,
    mask_targeted_events,
)
from hedgelens.probing.heatmaps import build_dense_heatmap, build_rate_matched_heatmap
from hedgelens.probing.labels import Labels
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, Verdict
from hedgelens.reporting.numbers import format_count
from hedgelens.stats.estimates import Estimate, summarise_statistic
lazy from hedgelens.reporting.results import Results

_SIGNIFICANCE_LEVEL = 0.05
_COUNT_TOLERANCE = 0.1  # the relative difference up to which two counts are called about equal


class NullSettings(ExperimentSettings):
    """The number of random shifts, and the detector settings of the sensitivity table."""

    section: ClassVar[str] = "controls"

    shifts: PositiveInt = 200
    thresholds: tuple[Threshold, ...]
    min_lengths: tuple[PositiveInt, ...]


@dataclass(frozen=True)
class NullTest:
    """One count, against its null distribution and against an n-gram model.

    Attributes:
        probe: The count under the probe.
        ngrams: The count under a model of the last three tokens, at the probe's firing rate.
        shifted: The mean and the central 95% of the count over the random shifts.
        p: The one-sided p-value of `probe` among those shifts.
    """

    probe: int
    ngrams: int
    shifted: Estimate
    p: float


@dataclass(frozen=True)
class NullTests:
    """The tests of one probe's diagonals.

    Attributes:
        diagonals: Their count, against shifts of each offset's column.
        hits: The count of hits, against shifts of the events.
    """

    diagonals: NullTest
    hits: NullTest


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield each probe's n-gram heatmap, null tests and sensitivity table."""
    for probe in build_probes(context).values():
        yield build_ngram_heatmap(probe)
        yield build_null_tests(probe)
        yield build_sensitivity_table(probe)


def build_probes(context: StudyContext) -> dict[str, ProbeSpec]:
    """Return the probes that are tested, by label."""
    return {
        "Untuned": build_untuned_probe(context),
        "Controlled": build_confirmation_probe(context),
    }


def build_ngram_heatmap(probe: ProbeSpec) -> Stage[pd.DataFrame]:
    """Return the record of an n-gram model's heatmap that fires as often as that of `probe`."""
    return probe.dataset.add_record(
        f"{probe.name}-ngram-heatmap",
        build_rate_matched_heatmap,
        logits=build_text_baseline(probe, "ngrams").scores,
        other=probe.predictions.heatmap,
    )


def build_null_tests(probe: ProbeSpec) -> Stage[NullTests]:
    """Return the record of the null tests of the diagonals of `probe`."""
    config = probe.dataset.context.config
    return probe.dataset.add_record(
        f"{probe.name}-null-diagonals",
        run_null_tests,
        heatmap=probe.predictions.heatmap,
        ngram_heatmap=build_ngram_heatmap(probe),
        detector=config.diagonals,
        shift_count=config.get_settings(NullSettings).shifts,
    )


def build_sensitivity_table(probe: ProbeSpec) -> Stage[pd.DataFrame]:
    """Return the record of the diagonal counts of `probe` under other detector settings."""
    config = probe.dataset.context.config
    settings = config.get_settings(NullSettings)
    return probe.dataset.add_record(
        f"{probe.name}-varied-diagonals",
        count_diagonals_by_setting,
        heatmap=probe.predictions.heatmap,
        detector=config.diagonals,
        thresholds=settings.thresholds,
        min_lengths=settings.min_lengths,
        censor=probe.censor,
    )


def run_null_tests(
    heatmap: pd.DataFrame,
    ngram_heatmap: pd.DataFrame,
    labels: Labels,
    detector: Detector,
    shift_count: int,
) -> NullTests:
    """Test the diagonals of the sparse `heatmap` against `shift_count` random shifts."""
    rng, row_count = np.random.default_rng(labels.seed), len(labels.row_responses)
    dense_heatmap = build_dense_heatmap(heatmap, row_count)
    diagonals = find_corpus_diagonals(dense_heatmap, labels, detector)
    ngram_diagonals = find_corpus_diagonals(
        build_dense_heatmap(ngram_heatmap, row_count), labels, detector
    )
    null_hit_counts = [
        count_hits(diagonals, shift_events(labels, rng), detector) for _ in range(shift_count)
    ]
    null_diagonal_counts = [
        len(find_corpus_diagonals(shift_columns(dense_heatmap, labels, rng), labels, detector))
        for _ in range(shift_count)
    ]
    return NullTests(
        diagonals=_compare_with_null(len(diagonals), len(ngram_diagonals), null_diagonal_counts),
        hits=_compare_with_null(
            count_hits(diagonals, labels, detector),
            count_hits(ngram_diagonals, labels, detector),
            null_hit_counts,
        ),
    )


def count_hits(diagonals: pd.DataFrame, labels: Labels, detector: Detector) -> int:
    """Count the `diagonals` that hit an event of `labels`."""
    categories = categorise_diagonals(diagonals, labels, detector, censor=False)["category"]
    return int((categories == "hit").sum())


def shift_events(labels: Labels, rng: np.random.Generator) -> Labels:
    """Return `labels` after a random circular shift of each response's events."""
    events = labels.hedges
    shifts = rng.integers(0, labels.lengths.clip(min=1))[events["response"]]
    positions = (events["position"] - 1 + shifts) % labels.lengths[events["response"]] + 1
    return replace(labels, hedges=events.assign(position=positions))


def shift_columns(heatmap: np.ndarray, labels: Labels, rng: np.random.Generator) -> np.ndarray:
    """Return `heatmap` after an independent circular shift of each response's every column.

    `heatmap` has shape `(row_count, offset_count)`. The shifts preserve each column's values.
    """
    lengths = labels.lengths.clip(min=1)
    shifts = rng.integers(0, lengths[:, None], (len(lengths), heatmap.shape[1]))
    rows, columns = np.nonzero(heatmap)
    responses = labels.row_responses[rows]
    anchors = (labels.row_anchors[rows] + shifts[responses, columns]) % lengths[responses]
    shifted_heatmap = np.zeros_like(heatmap)
    shifted_heatmap[labels.first_rows[responses] + anchors, columns] = heatmap[rows, columns]
    return shifted_heatmap


def _compare_with_null(probe_count: int, ngram_count: int, null_counts: list[int]) -> NullTest:
    p = (1 + np.greater_equal(null_counts, probe_count).sum()) / (1 + len(null_counts))
    shifted = summarise_statistic(np.array([np.mean(null_counts), *null_counts]))
    return NullTest(probe_count, ngram_count, shifted, p)


def count_diagonals_by_setting(
    heatmap: pd.DataFrame,
    labels: Labels,
    detector: Detector,
    thresholds: Sequence[float],
    min_lengths: Sequence[int],
    censor: bool,
) -> pd.DataFrame:
    """Return a row per `threshold` and `min_length`, with the count of each category.

    The column `covered` counts the events that a diagonal hits.
    """
    dense_heatmap = build_dense_heatmap(heatmap, len(labels.row_responses))
    rows = []
    for threshold in thresholds:
        for min_length in min_lengths:
            variant = detector.model_copy(update={"threshold": threshold, "min_length": min_length})
            diagonals = find_corpus_diagonals(dense_heatmap, labels, variant)
            diagonals = categorise_diagonals(diagonals, labels, variant, censor)
            counts = [(diagonals["category"] == category).sum() for category in CATEGORIES]
            is_covered = mask_targeted_events(labels.hedges, diagonals, detector.hit_within)
            rows.append((threshold, min_length, *counts, is_covered.sum()))
    return pd.DataFrame(rows, columns=["threshold", "min_length", *CATEGORIES, "covered"])


def load_confirmation_null_tests(results: Results) -> NullTests:
    """Return the null tests of the controlled probe."""
    return results.read(build_null_tests(build_confirmation_probe(results.context)))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield how the hit counts compare with an n-gram model's, and with chance."""
    yield judge_ngram_hits(load_confirmation_null_tests(results).hits)
    untuned_tests = results.read(build_null_tests(build_untuned_probe(results.context)))
    yield judge_hits_against_chance(untuned_tests.hits)


def judge_ngram_hits(hits: NullTest) -> Finding:
    """Return whether the n-gram model's count in `hits` is about equal to the probe's."""
    if not hits.probe:
        verdict = Verdict.TOO_FEW
    elif abs(hits.ngrams / hits.probe - 1) <= _COUNT_TOLERANCE:
        verdict = Verdict.YES
    else:
        verdict = Verdict.NO
    return Finding(
        "trigram_hits_match",
        f"Is a trigram model's hit count within {_COUNT_TOLERANCE:.0%} of the controlled probe's?",
        f"its count, against the probe's {hits.probe}",
        [Estimate(hits.ngrams)],
        verdict,
    )


def judge_hits_against_chance(hits: NullTest) -> Finding:
    """Return whether the probe's count in `hits` is significantly above the null's."""
    if hits.p <= _SIGNIFICANCE_LEVEL:
        verdict = Verdict.YES
    elif hits.probe:
        verdict = Verdict.UNDECIDED
    else:
        verdict = Verdict.TOO_FEW
    question = "Do diagonals hit more often than they would by chance?"
    return Finding("hits_beat_chance", question, "one-sided p", [Estimate(hits.p)], verdict)


@table(
    "against-nulls",
    "Diagonals and hits against chance.",
    "For diagonals each offset's column is shifted, and for hits the {hedges} are. The model of "
    "the last three tokens is made to fire as often as the probe.",
)
def tabulate_null_tests(results: Results) -> TableRows:
    for label, probe in build_probes(results.context).items():
        tests = results.read(build_null_tests(probe))
        for quantity, test in (("Diagonals", tests.diagonals), ("Hits", tests.hits)):
            yield {
                "Probe": label,
                "Count of": quantity,
                "Found": test.probe,
                "Shifted": test.shifted,
                "p": test.p,
                "Last three tokens": test.ngrams,
            }


@table("sensitivity", "Hits / cancellations under other settings of the detector.")
def tabulate_sensitivity(results: Results) -> TableRows:
    for label, probe in build_probes(results.context).items():
        for threshold, counts in results.read(build_sensitivity_table(probe)).groupby("threshold"):
            row = {"Probe": label, "Threshold": f"{threshold:g}"}
            for setting in counts.itertuples():
                row[f"Length ≥ {setting.min_length}"] = f"{setting.hit} / {setting.cancellation}"
            yield row


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    shift_count = results.study.get_settings(NullSettings).shifts
    return (
        "We compared the counts of diagonals and of hits with those after each of "
        f"{format_count(shift_count, 'random circular shift')} within each response. A shift "
        "keeps how often the probe fires, and destroys the alignment between offsets or with "
        f"the {results.target.plural}. We also ran the detector on a trigram model, which sees "
        "only the last three tokens, and with other thresholds and minimum lengths."
    )


EXPERIMENT = Experiment(
    name="nulls",
    settings=[NullSettings],
    dependencies=[tuning.EXPERIMENT, calibration.EXPERIMENT],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=1),
    section=ReportSection(part=PART, title="Diagonals against nulls", describe=describe_experiment),
    exhibits=[tabulate_null_tests, tabulate_sensitivity],
    evaluate_findings=evaluate_findings,
    result_members={"controlled_nulls": load_confirmation_null_tests},
)
