"""Each value of `paper/reported.toml`, paired with this study's estimate of it."""

from collections.abc import Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from pydantic import PositiveFloat

from hedgelens.config.sections import ExperimentSettings
from hedgelens.config.settings import Settings
from hedgelens.experiments.replication import probes, recursive_probes, temperature_sweep
from hedgelens.experiments.replication.original import (
    CHANCE,
    ORIGINAL_LAYER_COUNT,
    load_reported_values,
)
from hedgelens.experiments.replication.probes.measures import REACH_AUC
from hedgelens.probing.categories import CATEGORIES, CategorySummary, DiagonalSummary
from hedgelens.reporting.findings import Verdict, judge_replication
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate, summarise_statistic

_NOT_RUN = Estimate(why="not run")
_CATEGORY_PLURALS = {"hit": "hits", "near_miss": "near-misses", "cancellation": "cancellations"}

type _ReportedTable = dict[str, Any]


class Margins(Settings):
    """How far from a reported value an interval may lie, for each kind of statistic."""

    hedge_rate: PositiveFloat
    auc: PositiveFloat
    auc_at_offset_1: PositiveFloat
    auc_difference: PositiveFloat
    depth: PositiveFloat
    offsets: PositiveFloat
    share: PositiveFloat
    length: PositiveFloat
    firing_rate: PositiveFloat


class MarginSettings(ExperimentSettings):
    """The `[margins]` table. Without it the values are still compared, and get no verdict."""

    section: ClassVar[str] = ""

    margins: Margins | None = None


@dataclass(frozen=True)
class ReportedValue:
    """A value that the original study reported, and this study's estimate of the same statistic.

    Attributes:
        name: The statistic, which is also the name of a claim's finding.
        reported: A number or, only without a margin, a list of the two ends of a range.
        estimate: This study's estimate.
        margin: How far from `reported` the estimate may lie, or None if this is no claim.
    """

    name: str
    reported: Any
    estimate: Estimate
    margin: float | None

    @property
    def verdict(self) -> Verdict | None:
        """Whether the claim replicates, or None without a margin."""
        if self.margin is None:
            return None
        return judge_replication(self.estimate, self.reported, self.margin)


class _Comparison(NamedTuple):
    name: str
    reported: Any
    measured: Estimate | float
    margin_key: str | None = None  # a field of `Margins`


def compare_reported_values(results: Results) -> list[ReportedValue]:
    """Return every reported value that the study's enabled experiments also estimate."""
    comparers = [_compare_corpus, _compare_auc, _compare_batches, _compare_layers, _compare_direct]
    if temperature_sweep.EXPERIMENT in results.experiments:
        comparers.append(_compare_sweep)
    if recursive_probes.EXPERIMENT in results.experiments:
        comparers += [_compare_firing, _compare_recursive_diagonals, _compare_recursive_auc]
    reported_tables = load_reported_values(results)
    margins = results.study.get_settings(MarginSettings).margins
    values = []
    for compare in comparers:
        for name, reported, measured, margin_key in compare(results, reported_tables):
            estimate = measured if isinstance(measured, Estimate) else Estimate(measured)
            margin = getattr(margins, margin_key) if margins and margin_key else None
            values.append(ReportedValue(name, reported, estimate, margin))
    return values


def _compare_corpus(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported, statistics = tables["corpus"], probes.load_corpus_statistics(results)
    width = results.context.datasets.model.metadata["width"]
    yield _Comparison("Activation width", reported["width"], width)
    yield _Comparison("Hedges", reported["hedges"], statistics.hedges)
    yield _Comparison(
        "Hedges per token", reported["hedge_rate_per_token"], statistics.rate, "hedge_rate"
    )
    per_prompt = reported["hedges_per_prompt"]
    yield _Comparison(
        "Hedges per prompt, first batch", per_prompt["first_batch"], statistics.per_prompt_first
    )
    yield _Comparison(
        "Hedges per prompt, later batches", per_prompt["later_batches"], statistics.per_prompt_later
    )


def _compare_auc(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported, auc = tables["auc_layer_25"], probes.load_auc(results)
    for offset, value in reported["by_offset"].items():
        margin_key = "auc_at_offset_1" if offset == "1" else "auc"
        yield _Comparison(f"AUC at k = {offset}", value, auc.at(int(offset)), margin_key)
    yield _Comparison("AUC at k = 7–10", reported["offsets_7_to_10"], auc.over(7, 10), "auc")
    first_offset = reported["chance_from"]
    yield _Comparison(
        f"AUC from k = {first_offset} (chance)", CHANCE, auc.over(first_offset), "auc"
    )


def _compare_batches(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported = tables["data_scaling"]
    last_offset = reported["prompts_60_chance_beyond"]
    for prompt_count, description, offset_range, value in (
        (60, f"past k = {last_offset} (chance)", (last_offset + 1, None), CHANCE),
        (120, "at k = 7–15", (7, 15), fmean(reported["prompts_120_offsets_7_to_15"])),
        (240, "at k = 7–15", (7, 15), reported["prompts_240_offsets_7_to_15"]),
    ):
        estimate = _NOT_RUN
        if prompt_count in probes.list_batch_ends(results.context):
            probe = probes.build_batch_probe(results.context, prompt_count)
            estimate = results.read(probe.predictions.auc).over(*offset_range)
        yield _Comparison(f"AUC {description}, {prompt_count} prompts", value, estimate, "auc")


def _compare_layers(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported = tables["layers"]
    comparison = results.read(probes.build_layer_comparison(results.context))
    for statistic, layer, depth in (
        ("mean AUC", reported["broadest"], comparison.best_mean_depth),
        ("AUC at k = 1", reported["sharpest_at_offset_1"], comparison.best_next_token_depth),
    ):
        name = f"Relative depth with the best {statistic}"
        yield _Comparison(name, layer / ORIGINAL_LAYER_COUNT, depth, "depth")

    best_reach, reach_gain = comparison.best_reach, comparison.pair_reach_gain
    if results.study.probes.offsets in (best_reach.high, comparison.pair_reach.high):
        reason = "cut short by the last offset"
        best_reach = Estimate(best_reach.value, why=reason)
        reach_gain = Estimate(reach_gain.value, why=reason)
    reaches = reported["last_offset_with_auc_0_6"]
    name = f"Best single layer's reach at AUC {REACH_AUC}"
    yield _Comparison(name, reaches["best_single"], best_reach, "offsets")
    reported_gain = reaches["combined"] - reaches["best_single"]
    yield _Comparison("Reach gained from two layers", reported_gain, reach_gain, "offsets")


def _compare_direct(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported, summary = tables["diagonals"]["direct"], probes.load_diagonals(results)
    yield from _compare_categories("Direct", reported, summary)
    yield _Comparison(
        "Direct diagonals that are near-misses",
        reported["near_miss"]["count"] / _count_diagonals(reported),
        summary.near_miss.share,
        "share",
    )
    yield _Comparison(
        "Hedges with no diagonal",
        reported["non_diagonal_hedges"] / tables["corpus"]["hedges"],
        summary.non_diagonal_share,
        "share",
    )
    for category in ("hit", "cancellation"):
        yield _Comparison(
            f"Mean length of a {category}",
            reported[category]["mean_length"],
            getattr(summary, category).mean_length,
            "length",
        )
    yield _Comparison(
        "Gap B: a hit's mean lead, in tokens",
        fmean(reported["gap_b_tokens"]),
        summary.hit.lead,
        "offsets",
    )


def _compare_sweep(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported = tables["temperature_sweep"]
    outcomes = results.read(temperature_sweep.build_sweep_outcomes(results.context))
    for temperature, rate in zip(reported["temperatures"], reported["hit_rates"], strict=True):
        name = f"Rollouts from hits that hedge, T = {temperature:g}"
        yield _Comparison(name, rate, outcomes.rates["hit"].get(temperature, _NOT_RUN), "share")
    hits, cancellations = reported["hits"], reported["cancellations"]
    yield _Comparison(
        "Hits that hedge in every rollout",
        hits["stable"] / sum(hits.values()),
        outcomes.stable.share,
        "share",
    )
    yield _Comparison(
        "Cancellations that hedge in no rollout",
        cancellations["stable_zero"] / sum(cancellations.values()),
        outcomes.stable_zero.share,
        "share",
    )
    yield _Comparison(
        "Cancellations that hedge when greedy",
        cancellations["greedy_hedges"],
        outcomes.greedy_hedges.count,
    )
    yield _Comparison(
        "Cancellations that hedge only when sampled",
        cancellations["only_sampling_hedges"],
        outcomes.only_sampling_hedges.count,
    )


def _compare_firing(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    probability, logit, uncapped, capped = (
        results.read(recursive_probes.build_firing_summary(results.context, name))
        for name in ("probability", "logit", "literal", "held")
    )
    yield _Comparison(
        "Probability chain: firing left at k = 5", 0, probability.relative_firing_at_5, "share"
    )
    yield _Comparison(
        "Logit chain: firing left at the last k", 0, logit.relative_firing_at_last, "share"
    )
    rate = fmean(tables["chains"]["binary_firing_rate"])
    yield _Comparison(
        "Literal logistic chain: mean firing rate", rate, uncapped.firing.over(1), "firing_rate"
    )
    yield _Comparison("Rate-capped chain: mean firing rate", rate, capped.firing.over(1))


def _compare_recursive_diagonals(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported = tables["diagonals"]
    predictions = recursive_probes.build_chain_predictions(results.context)
    summary = results.read(predictions.detect_diagonals())
    yield from _compare_categories("Recursive", reported["recursive"], summary)
    relaxed_summary = results.read(recursive_probes.detect_relaxed_diagonals(predictions))
    yield from _compare_categories("Relaxed", reported["recursive_relaxed"], relaxed_summary)

    recursive_count = _count_diagonals(reported["recursive"])
    reported_share = recursive_count / (recursive_count + _count_diagonals(reported["direct"]))
    recursive_responses = summary.diagonals["response"].tolist()
    responses = recursive_responses + probes.load_diagonals(results).diagonals["response"].tolist()
    is_recursive = [index < len(recursive_responses) for index in range(len(responses))]
    share = probes.load_labels(results).estimate_proportion(responses, is_recursive)
    yield _Comparison("Recursive share of both probes' diagonals", reported_share, share, "share")


def _compare_recursive_auc(results: Results, tables: _ReportedTable) -> Iterator[_Comparison]:
    reported = tables["auc_direct_and_recursive"]
    auc = results.read(recursive_probes.build_chain_predictions(results.context).auc)
    difference = auc - probes.load_auc(results)
    yield _Comparison(
        "Recursive less direct AUC, from k = 2", 0, difference.over(2), "auc_difference"
    )
    yield _Comparison(
        "Largest difference between them",
        reported["largest_difference"],
        difference.curve["value"].abs().max(),
    )
    for offset, value in reported["by_offset"].items():
        yield _Comparison(f"Recursive AUC at k = {offset}", value, auc.at(int(offset)))
    yield _Comparison("Recursive AUC from k = 20", reported["from_offset_20"], auc.over(20))
    for level, key in ((0.75, "last_offset_above_0_75"), (0.55, "last_offset_above_0_55")):
        reach = summarise_statistic(auc.count_offsets_at_least(level))
        yield _Comparison(f"Its reach at AUC {level}", reported[key], reach)


def _compare_categories(
    method: str, reported: _ReportedTable, summary: DiagonalSummary
) -> Iterator[_Comparison]:
    """Yield each category's reported counts and lengths, and the share of cancellations."""
    for category, plural in _CATEGORY_PLURALS.items():
        category_summary: CategorySummary = getattr(summary, category)
        for key, suffix, measured in (
            ("count", "", category_summary.count.value),
            ("max_length", ", longest", category_summary.max_length),
            ("at_length_3", ", of minimum length", category_summary.min_length_count),
        ):
            if key in reported[category]:
                yield _Comparison(f"{method} {plural}{suffix}", reported[category][key], measured)
    yield _Comparison(
        f"{method} diagonals that are cancellations",
        reported["cancellation"]["count"] / _count_diagonals(reported),
        summary.cancellation.share,
        "share",
    )


def _count_diagonals(reported: _ReportedTable) -> int:
    return sum(reported[category]["count"] for category in CATEGORIES)
