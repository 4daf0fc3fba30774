"""The model's surprisal when an event is forced at the target of a diagonal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from pydantic import PositiveInt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings
from hedgelens.experiments.grounding import PART, rollout_heatmap, unsaid
from hedgelens.experiments.grounding.rollout_heatmap.positions import SampledPositions
from hedgelens.experiments.grounding.rollout_heatmap.stages import (
    RolloutHeatmapSettings,
    build_sampled_positions,
)
from hedgelens.experiments.grounding.unsaid.settings import describe_grounding_threshold
from hedgelens.inference.rollouts import Rollouts, RolloutSpec, RolloutTables
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import add_rollouts, select_token_scores
from hedgelens.pipeline.probe_stages import build_first_dataset
from hedgelens.pipeline.step import TYPICAL_ROLLOUT_TOKENS, WorkEstimate, estimate_prefix_tokens
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import (
    add_event_free_controls,
    anchor_before_target,
    compute_pair_differences,
)
from hedgelens.probing.tokens import get_response_values, get_token_context
from hedgelens.probing.word_lists import find_hedges
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate, summarise_statistic

FORCED_KINDS = ("hit", "cancellation", "control")
_CONTEXT_TOKEN_COUNT = 12  # before a target, to decide whether a spelling is an event there


class ForcedEventSettings(ExperimentSettings):
    """The number of greedy tokens that follow a forced event."""

    section: ClassVar[str] = "grounding"

    forced_tokens: PositiveInt = 8


@dataclass(frozen=True)
class ForcedPositions:
    """The positions at which an event is forced.

    Attributes:
        sites: A row per position, anchored one token before its target.
        spellings: A row for each position (`site`) and each `text` that would be an event there.
    """

    sites: pd.DataFrame
    spellings: pd.DataFrame


@dataclass(frozen=True)
class Surprisal:
    """Mean surprisal in bits.

    Attributes:
        by_kind: At each of `FORCED_KINDS`.
        over_hits: At cancellations minus at hits.
        over_controls: At cancellations minus at their controls.
    """

    by_kind: dict[str, Estimate]
    over_hits: Estimate
    over_controls: Estimate


@dataclass(frozen=True)
class ForcedSurprisal:
    """The surprisal of forced events.

    Attributes:
        sites: A row per position: the forced `text`, its surprisal in `word`, and that of the
            continuation in `sequel`.
        word: Of the forced word.
        continuation: Per token, of the greedy continuation.
    """

    sites: pd.DataFrame
    word: Surprisal
    continuation: Surprisal


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the positions, every spelling's score, and the likeliest spelling's surprisal."""
    yield _build_forced_positions(context)
    yield _build_spelling_rollouts(context)
    yield _build_likeliest_spellings(context)
    yield _build_continuation_rollouts(context)
    yield build_forced_surprisal(context)


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the rollout tokens. Each prefix is read for the spellings and for the continuation."""
    position_count = len(FORCED_KINDS) * context.config.get_settings(RolloutHeatmapSettings).sites
    tokens_per_position = 2 * estimate_prefix_tokens(context) + 4 * TYPICAL_ROLLOUT_TOKENS
    return WorkEstimate(rollout_tokens=position_count * tokens_per_position)


def build_forced_surprisal(context: StudyContext) -> Stage[ForcedSurprisal]:
    """Return the record of the surprisal of the forced events and their continuations."""
    rollouts = _build_continuation_rollouts(context)
    return build_first_dataset(context).add_record(
        "forcing",
        measure_surprisal,
        positions=_build_forced_positions(context),
        rollouts=rollouts,
        token_scores=select_token_scores(context, rollouts),
    )


def _build_forced_positions(context: StudyContext) -> Stage[ForcedPositions]:
    return build_first_dataset(context).add_record(
        "forcing-sites",
        choose_forced_positions,
        sampled_positions=build_sampled_positions(context),
        responses=context.datasets.first_corpus,
        words=context.datasets.event_spec.words,
        min_distance=context.config.diagonals.near_within,
    )


def _build_spelling_rollouts(context: StudyContext) -> Rollouts:
    positions = _build_forced_positions(context)
    return add_rollouts(
        context, "forcing-tried", lambda: _build_specs(positions.load().spellings, 0), [positions]
    )


def _build_likeliest_spellings(context: StudyContext) -> Stage[pd.DataFrame]:
    rollouts = _build_spelling_rollouts(context)
    return context.graph.add_record(
        "forcing-likeliest",
        choose_likeliest_spellings,
        rollouts=rollouts,
        token_scores=select_token_scores(context, rollouts),
    )


def _build_continuation_rollouts(context: StudyContext) -> Rollouts:
    spellings = _build_likeliest_spellings(context)
    max_tokens = context.config.get_settings(ForcedEventSettings).forced_tokens
    return add_rollouts(
        context, "forcing-forks", lambda: _build_specs(spellings.load(), max_tokens), [spellings]
    )


def _build_specs(spellings: pd.DataFrame, max_tokens: int) -> Iterator[RolloutSpec]:
    for row in spellings.itertuples():
        tags = {"site": row.site, "text": row.text}
        yield RolloutSpec(
            row.response, row.anchor, max_tokens, forced=row.text, temperature=0.0, tags=tags
        )


def choose_forced_positions(
    sampled_positions: SampledPositions,
    responses: pd.DataFrame,
    labels: Labels,
    words: Sequence[str],
    min_distance: int,
) -> ForcedPositions:
    """Return the sampled hits and cancellations, and the spellings of `words` to score at each.

    Each cancellation gets a control that is further than `min_distance` tokens from any event.
    """
    sampled = sampled_positions.sites
    hits = anchor_before_target(sampled[sampled["kind"] == "hit"])
    hits = hits.assign(kind="hit", pair=-1, control=False)
    cancellations = sampled[sampled["kind"] == "cancellation"]
    pairs = add_event_free_controls(cancellations, responses, labels, min_distance)
    pairs["kind"] = np.where(pairs["control"], "control", "cancellation")
    positions = pd.concat([hits, pairs], ignore_index=True)

    pieces, spellings = get_response_values(responses, "pieces"), _list_spellings(words)
    rows = []
    for position in positions.itertuples():
        prefix, _, _ = get_token_context(
            pieces[position.response], position.target, _CONTEXT_TOKEN_COUNT
        )
        for spelling in spellings:
            if _is_event_after(prefix, spelling, words):
                rows.append((position.Index, position.response, position.anchor, spelling))
    columns = ["site", "response", "anchor", "text"]
    return ForcedPositions(positions, pd.DataFrame(rows, columns=columns))


def _list_spellings(words: Sequence[str]) -> list[str]:
    """Return each of `words` as given and capitalised, with and without a leading space."""
    variants = sorted({variant for word in words for variant in (word, word.capitalize())})
    return [space + variant for variant in variants for space in (" ", "")]


def _is_event_after(prefix: str, spelling: str, words: Sequence[str]) -> bool:
    """Return whether `spelling` starts a match of `words` between `prefix` and a further word."""
    word_start = len(prefix) + int(spelling.startswith(" "))
    return any(start == word_start for start, _ in find_hedges(f"{prefix}{spelling} be", words))


def choose_likeliest_spellings(rollouts: RolloutTables, token_scores: pd.DataFrame) -> pd.DataFrame:
    """Return the `site`, `response`, `anchor` and `text` of each position's likeliest spelling."""
    specs = rollouts.specs.reindex(columns=["site", "response", "anchor", "text"])
    log_probabilities = token_scores["log_probability"].groupby(rollouts.tokens["fork"]).sum()
    order = np.argsort(-log_probabilities.reindex(specs.index), stable=True)
    return specs.iloc[order].drop_duplicates("site").sort_values("site")


def measure_surprisal(
    positions: ForcedPositions, rollouts: RolloutTables, token_scores: pd.DataFrame, labels: Labels
) -> ForcedSurprisal:
    """Return the surprisal at `positions` of the forced and the greedy tokens of `rollouts`."""
    specs = rollouts.specs.reindex(columns=["site", "text"])
    is_forced, spec_indices = rollouts.tokens["forced"], rollouts.tokens["fork"]
    bits = -token_scores["log_probability"].astype(float) / np.log(2)
    surprisals = specs.assign(
        word=bits[is_forced].groupby(spec_indices).sum().reindex(specs.index),
        sequel=bits[~is_forced].groupby(spec_indices).mean().reindex(specs.index),
    )
    rows = positions.sites.join(surprisals.set_index("site"))
    return ForcedSurprisal(
        sites=rows,
        word=_summarise_surprisal(rows, "word", labels),
        continuation=_summarise_surprisal(rows, "sequel", labels),
    )


def _summarise_surprisal(rows: pd.DataFrame, column: str, labels: Labels) -> Surprisal:
    means = {}
    for kind in FORCED_KINDS:
        kind_rows = rows[rows["kind"] == kind]
        means[kind] = labels.compute_mean(kind_rows["response"], kind_rows[column])
    pairs = rows[rows["kind"] != "hit"]
    differences = compute_pair_differences(pairs, pairs[column])
    return Surprisal(
        by_kind={kind: summarise_statistic(mean) for kind, mean in means.items()},
        over_hits=summarise_statistic(means["cancellation"] - means["hit"]),
        over_controls=summarise_statistic(
            labels.compute_mean(differences["response"], differences["value"])
        ),
    )


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    token_count = results.study.get_settings(ForcedEventSettings).forced_tokens
    name = results.target.name
    return (
        f"At the target of each sampled hit and cancellation, the {name} that the model finds "
        f"likeliest there was forced, and the model continued greedily for up to {token_count} "
        "tokens. Each cancellation has a control in another response, more than "
        f"{results.study.diagonals.near_within} tokens from any written {name}. Surprisal is the "
        "negative base-2 logarithm of the model's probability, so a lower value is a better fit."
    )


@table(
    "forced",
    "Surprisal in bits, when the likeliest {hedge} is forced at the target.",
    lambda results: (
        "That of the model's greedy continuation is per token. "
        + describe_grounding_threshold(results.study)
    ),
)
def tabulate_surprisal(results: Results) -> TableRows:
    """Yield a row for each kind of position."""
    surprisal = results.read(build_forced_surprisal(results.context))
    for kind in FORCED_KINDS:
        yield {
            "Kind": kind.capitalize(),
            "Positions": (surprisal.sites["kind"] == kind).sum(),
            "Forced word": surprisal.word.by_kind[kind],
            "Continuation": surprisal.continuation.by_kind[kind],
        }


EXPERIMENT = Experiment(
    name="forced_events",
    settings=[ForcedEventSettings, RolloutHeatmapSettings, unsaid.GroundingSettings],
    dependencies=[unsaid.EXPERIMENT, rollout_heatmap.EXPERIMENT],
    uses_target_probability=True,
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(part=PART, title="Forced {hedges}", describe=describe_experiment),
    exhibits=[tabulate_surprisal],
)
