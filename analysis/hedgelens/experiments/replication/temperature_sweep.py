"""The original temperature sweep: whether rollouts from a diagonal have an event at its target."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar

import numpy as np
import pandas as pd
from pydantic import NonNegativeInt, PositiveFloat, PositiveInt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import Capability, ExperimentSettings, Requires
from hedgelens.config.settings import Settings
from hedgelens.config.study_schema import Threshold
from hedgelens.experiments.replication import PART, probes
from hedgelens.inference.rollouts import Rollouts, RolloutSpec, RolloutTables
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import add_rollouts, select_token_scores
from hedgelens.pipeline.probe_stages import build_untuned_probe
from hedgelens.pipeline.step import TYPICAL_ROLLOUT_TOKENS, WorkEstimate, estimate_prefix_tokens
from hedgelens.probing.categories import CATEGORIES, DiagonalSummary
from hedgelens.probing.tokens import get_response_values
from hedgelens.probing.word_lists import find_word_tokens
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.explorer.contributions import ExplorerData, RolloutOrigin
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate, estimate_wilson_proportion

_TRAILING_TOKENS = 3  # to complete a word, and to show whether "May" begins a date
_OUTCOME_DTYPES = {
    "site": int,
    "category": str,
    "temperature": float,
    "hedged": bool,
    "margin": float,
}


class Sampling(Settings):
    """A temperature, and the number of rollouts from each diagonal at it."""

    temperature: PositiveFloat
    samples: PositiveInt


class SweepSettings(ExperimentSettings):
    """Which rollouts are sampled, and which of them count as having an event.

    Attributes:
        sweep: The sampled rollouts. One greedy rollout is always added.
        sweep_threshold: The threshold whose diagonals get rollouts. None is `diagonals.threshold`.
        sweep_within: The largest distance in tokens from the target at which an event counts.
    """

    section: ClassVar[str] = "followup"

    sweep: Annotated[tuple[Sampling, ...], Requires(Capability.ROLLOUTS, ())]
    sweep_threshold: Threshold | None = None
    sweep_within: NonNegativeInt = 1


@dataclass(frozen=True)
class DiagonalSubset:
    """The number of some diagonals of one category, and their share of that category."""

    count: int
    share: Estimate


@dataclass(frozen=True)
class SweepOutcomes:
    """Which rollouts have an event at their diagonal's target.

    Wilson intervals count diagonals, since the rollouts from one are far from independent.

    Attributes:
        rollouts: A row per rollout: its diagonal's index `site` and `category`, its `temperature`,
            and whether it has an event (`hedged`). For a greedy rollout that departs from the
            stored response, `margin` is the gap between the top two logits where it departs.
        rates: The share of rollouts with an event, by category and temperature.
        stable: Hits with an event in every rollout.
        softening: The other hits.
        stable_zero: Cancellations with an event in no rollout.
        greedy_hedges: Cancellations with an event in the greedy rollout.
        only_sampling_hedges: Cancellations with an event only in sampled rollouts.
    """

    rollouts: pd.DataFrame
    rates: dict[str, dict[float, Estimate]]
    stable: DiagonalSubset
    softening: DiagonalSubset
    stable_zero: DiagonalSubset
    greedy_hedges: DiagonalSubset
    only_sampling_hedges: DiagonalSubset


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the diagonals at the sweep's threshold, their rollouts, and the outcomes."""
    yield _build_sweep_diagonals(context)
    yield build_sweep_rollouts(context)
    yield build_sweep_outcomes(context)


def get_sweep_threshold(context: StudyContext) -> float:
    """Return the detector's threshold for the diagonals that get rollouts."""
    threshold = context.config.get_settings(SweepSettings).sweep_threshold
    return context.config.diagonals.threshold if threshold is None else threshold


def build_sweep_rollouts(context: StudyContext) -> Rollouts:
    """Return the record of the rollouts from each diagonal's first anchor."""
    diagonals = _build_sweep_diagonals(context)
    max_distance = context.config.get_settings(SweepSettings).sweep_within

    def build_specs() -> Iterator[RolloutSpec]:
        sample_counts = _get_sample_counts(context)
        for diagonal in diagonals.load().diagonals.itertuples():
            for temperature, sample_count in sample_counts.items():
                yield RolloutSpec(
                    diagonal.response,
                    diagonal.anchor,
                    max_tokens=diagonal.offset + max_distance + _TRAILING_TOKENS,
                    temperature=temperature,
                    sample_count=sample_count,
                    tags={"site": diagonal.Index, "temperature": temperature},
                )

    return add_rollouts(context, "sweep-rollouts", build_specs, dependencies=[diagonals])


def build_sweep_outcomes(context: StudyContext) -> Stage[SweepOutcomes]:
    """Return the record of which rollouts have an event at their target."""
    rollouts = build_sweep_rollouts(context)
    return context.graph.add_record(
        "sweep",
        measure_sweep,
        summary=_build_sweep_diagonals(context),
        rollouts=rollouts,
        token_scores=select_token_scores(context, rollouts),
        responses=context.datasets.first_corpus,
        words=context.datasets.event_spec.words,
        max_distance=context.config.get_settings(SweepSettings).sweep_within,
        temperatures=list(_get_sample_counts(context)),
    )


def measure_sweep(
    summary: DiagonalSummary,
    rollouts: RolloutTables,
    token_scores: pd.DataFrame,
    responses: pd.DataFrame,
    words: Sequence[str],
    max_distance: int,
    temperatures: Sequence[float],
) -> SweepOutcomes:
    """Classify the diagonals of `summary` by which of their `rollouts` have an event.

    Args:
        summary: The diagonals. A rollout's tag `site` is an index into them.
        rollouts: The rollouts from each diagonal's first anchor.
        token_scores: A row per rollout token, with the column `margin`.
        responses: The response table that the rollouts continue.
        words: The words that are events.
        max_distance: The largest distance in tokens from the target at which an event counts.
        temperatures: The rollouts' temperatures, with 0 for the greedy one.
    """
    margins = token_scores["margin"].to_numpy()
    outcomes = _label_rollouts(summary.diagonals, rollouts, margins, responses, words, max_distance)
    is_greedy_event = outcomes["hedged"] & (outcomes["temperature"] == 0)
    by_diagonal = outcomes.assign(is_greedy_event=is_greedy_event).groupby("site")
    in_any, in_all = by_diagonal["hedged"].any(), by_diagonal["hedged"].all()
    in_greedy = by_diagonal["is_greedy_event"].any()

    def estimate_rate(category: str, temperature: float) -> Estimate:
        is_selected = (outcomes["category"] == category) & (outcomes["temperature"] == temperature)
        diagonal_means = outcomes[is_selected].groupby("site")["hedged"].mean()
        return estimate_wilson_proportion(diagonal_means.sum(), len(diagonal_means))

    def count_subset(category: str, is_member: pd.Series) -> DiagonalSubset:
        members = is_member[by_diagonal["category"].first() == category]
        count = members.sum()
        return DiagonalSubset(count, estimate_wilson_proportion(count, len(members)))

    rates = {
        category: {
            temperature: estimate_rate(category, temperature) for temperature in temperatures
        }
        for category in CATEGORIES
    }
    return SweepOutcomes(
        rollouts=outcomes,
        rates=rates,
        stable=count_subset("hit", in_all),
        softening=count_subset("hit", ~in_all),
        stable_zero=count_subset("cancellation", ~in_any),
        greedy_hedges=count_subset("cancellation", in_greedy),
        only_sampling_hedges=count_subset("cancellation", in_any & ~in_greedy),
    )


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the cost of the rollouts, assuming one diagonal per response."""
    sample_count = sum(_get_sample_counts(context).values())
    tokens_per_diagonal = estimate_prefix_tokens(context) + sample_count * TYPICAL_ROLLOUT_TOKENS
    response_count = len(context.datasets.first_corpus.prompts)
    return WorkEstimate(rollout_tokens=response_count * tokens_per_diagonal)


def describe_experiment(results: Results) -> str:
    """Return the section's paragraph, which defines a rollout."""
    settings = results.study.get_settings(SweepSettings)
    samplings = [
        f"{sampling.samples} at temperature {sampling.temperature:g}" for sampling in settings.sweep
    ]
    return (
        "A rollout is another continuation of a response from an anchor. From the first anchor of "
        "each of the untuned probes' diagonals at threshold "
        f"{get_sweep_threshold(results.context):g}, the model writes "
        f"{format_list(['one greedy rollout', *samplings])}. A rollout counts if it has "
        f"{results.target.with_article} within {format_count(settings.sweep_within, 'token')} of "
        "the diagonal's target, and the rates of hits, near-misses and cancellations are compared."
    )


@table(
    "sweep",
    "The share of rollouts from a diagonal's start that have {a_hedge} at its target.",
    lambda results: (
        "The intervals are Wilson's, over diagonals. The diagonals are those at threshold "
        f"{get_sweep_threshold(results.context):g}."
    ),
)
def tabulate_sweep(results: Results) -> TableRows:
    """Yield a row per category of diagonal, with a column per temperature."""
    outcomes = results.read(build_sweep_outcomes(results.context))
    categories = outcomes.rollouts.drop_duplicates("site")["category"]
    for category, name in charts.CATEGORY_NAMES.items():
        row: dict[str, Any] = {"Kind": name, "Diagonals": (categories == category).sum()}
        for temperature, rate in outcomes.rates[category].items():
            row[f"T = {temperature:g}" if temperature else "Greedy"] = rate
        yield row


def add_explorer_data(results: Results, data: ExplorerData) -> None:
    """Add the text of every rollout to `data`, and the threshold of their diagonals."""
    data.placeholders["sweep_threshold"] = get_sweep_threshold(results.context)
    rollouts = build_sweep_rollouts(results.context)
    for spec_index, tokens in results.read(rollouts).tokens.groupby("fork"):
        spec = rollouts.specs[spec_index]
        origin = RolloutOrigin(int(spec.response_index), int(spec.anchor), spec.temperature)
        samples = tokens.groupby("sample")["piece"]
        data.rollout_texts[origin] = [b"".join(pieces) for _, pieces in samples]


def _build_sweep_diagonals(context: StudyContext) -> Stage[DiagonalSummary]:
    predictions = build_untuned_probe(context).predictions
    return predictions.detect_diagonals("swept", threshold=get_sweep_threshold(context))


def _get_sample_counts(context: StudyContext) -> dict[float, int]:
    """Return the number of rollouts per diagonal by temperature, with the greedy one first."""
    samplings = context.config.get_settings(SweepSettings).sweep
    return {0.0: 1} | {sampling.temperature: sampling.samples for sampling in samplings}


def _label_rollouts(
    diagonals: pd.DataFrame,
    rollouts: RolloutTables,
    margins: np.ndarray,
    responses: pd.DataFrame,
    words: Sequence[str],
    max_distance: int,
) -> pd.DataFrame:
    """Return the table `SweepOutcomes.rollouts`. `margins` has a value per rollout token."""
    stored_pieces = get_response_values(responses, "pieces")
    stored_ids = get_response_values(responses, "tokens")
    rows_by_sample = rollouts.tokens.groupby(["fork", "sample"]).indices
    token_ids, pieces = rollouts.tokens["token"].to_numpy(), rollouts.tokens["piece"].to_numpy()
    outcomes = []
    for spec in rollouts.specs.itertuples():
        diagonal = diagonals.loc[spec.site]
        prefix_pieces = stored_pieces[spec.response][: spec.anchor]
        continuation_ids = stored_ids[spec.response][spec.anchor :]
        for sample_index in range(spec.samples):
            rows = rows_by_sample.get((spec.Index, sample_index), np.empty(0, int))
            has_event = any(
                position > spec.anchor and abs(position - diagonal["target"]) <= max_distance
                for position, _ in find_word_tokens([*prefix_pieces, *pieces[rows]], words)
            )
            differing_rows = [
                row
                for row, stored_id in zip(rows, continuation_ids, strict=False)
                if token_ids[row] != stored_id
            ]
            margin = np.nan
            if differing_rows and spec.temperature == 0:
                margin = margins[differing_rows[0]]
            outcomes.append((spec.site, diagonal["category"], spec.temperature, has_event, margin))
    return pd.DataFrame(outcomes, columns=list(_OUTCOME_DTYPES)).astype(_OUTCOME_DTYPES)


EXPERIMENT = Experiment(
    name="temperature_sweep",
    settings=[SweepSettings],
    dependencies=[probes.EXPERIMENT],
    condition=lambda context: bool(context.config.get_settings(SweepSettings).sweep),
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(part=PART, title="The temperature sweep", describe=describe_experiment),
    exhibits=[tabulate_sweep],
    result_members={"sweep_threshold": lambda results: get_sweep_threshold(results.context)},
    add_explorer_data=add_explorer_data,
)
