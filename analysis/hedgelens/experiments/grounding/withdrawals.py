"""Withdrawals: single tokens that make a likely event unlikely, confirmed on fresh rollouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import pandas as pd
from pydantic import Field

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings, Probability
from hedgelens.experiments.grounding import PART, rollout_heatmap, unsaid
from hedgelens.experiments.grounding.rollout_heatmap.positions import SampledPositions
from hedgelens.experiments.grounding.rollout_heatmap.stages import (
    add_heatmap_cells,
    build_heatmap_cells,
    build_position_specs,
    build_sampled_positions,
)
from hedgelens.experiments.grounding.unsaid.settings import describe_grounding_threshold
from hedgelens.experiments.replication import probes
from hedgelens.inference.rollouts import Rollouts, RolloutSpec
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.model_inputs import add_rollouts
from hedgelens.pipeline.probe_stages import build_first_dataset
from hedgelens.probing.categories import compute_distance_to_nearest
from hedgelens.probing.labels import Labels
from hedgelens.probing.tokens import get_response_values, get_token_context
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import Finding, Verdict
from hedgelens.reporting.markdown import format_token_in_context
from hedgelens.reporting.numbers import format_count
from hedgelens.reporting.results import Results
from hedgelens.stats.bootstrap import MIN_EVENT_GROUPS
from hedgelens.stats.estimates import Estimate

_CONTEXT_TOKEN_COUNT = 8  # stored on each side of a candidate's token


class WithdrawalSettings(ExperimentSettings):
    """The probabilities that a withdrawal falls from and to, and the rollouts that confirm it."""

    section: ClassVar[str] = "grounding"

    falls_from: Probability = 0.5
    falls_to: Probability = 0.1
    fresh_rollouts: int = Field(64, ge=2)


@dataclass(frozen=True)
class WithdrawalSearch:
    """The anchors at which a withdrawal could be found, and the decline of the likeliest event.

    Attributes:
        anchor_count: The distinct anchors whose successor also has rollouts.
        likely_count: Of those, the anchors with a probability above `falls_from`.
        eligible_count: Of those, the anchors with no event written near that target.
        response_count: The responses that contain an eligible anchor.
        peak_probability: The largest probability at an eligible anchor.
        final_probability: The first later probability for that target below `falls_to`, if any.
        decline_token_count: The tokens from the peak to `final_probability`.
    """

    anchor_count: int
    likely_count: int
    eligible_count: int
    response_count: int
    peak_probability: float = math.nan
    final_probability: float = math.nan
    decline_token_count: float = math.nan


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the candidate withdrawals, their fresh rollouts and cells, and their outcomes."""
    yield _build_candidates(context)
    yield _build_fresh_rollouts(context)
    yield _build_fresh_cells(context)
    yield build_outcomes(context)


def build_outcomes(context: StudyContext) -> Stage[pd.DataFrame]:
    """Return the record of each candidate's outcome on fresh rollouts."""
    settings = context.config.get_settings(WithdrawalSettings)
    return build_first_dataset(context).add_record(
        "falls",
        confirm_candidates,
        candidates=_build_candidates(context),
        fresh_cells=_build_fresh_cells(context),
        positions=build_sampled_positions(context),
        responses=context.datasets.first_corpus,
        above=settings.falls_from,
        below=settings.falls_to,
        delayed_within=context.config.diagonals.near_within,
    )


def _build_candidates(context: StudyContext) -> Stage[pd.DataFrame]:
    settings = context.config.get_settings(WithdrawalSettings)
    return build_first_dataset(context).add_record(
        "fall-candidates",
        find_candidates,
        cells=build_heatmap_cells(context),
        within=context.config.diagonals.hit_within,
        above=settings.falls_from,
        below=settings.falls_to,
    )


def _build_fresh_rollouts(context: StudyContext) -> Rollouts:
    candidates, within = _build_candidates(context), context.config.diagonals.hit_within
    sample_count = context.config.get_settings(WithdrawalSettings).fresh_rollouts

    def build_specs() -> Iterator[RolloutSpec]:
        for candidate in candidates.load().itertuples():
            anchors = {candidate.anchor, candidate.anchor + 1}
            yield from build_position_specs(candidate, anchors, within, sample_count, sample_set=1)

    return add_rollouts(context, "fall-forks", build_specs, [candidates])


def _build_fresh_cells(context: StudyContext) -> Stage[pd.DataFrame]:
    return add_heatmap_cells(context, "fall-cells", _build_fresh_rollouts(context))


def find_candidates(
    cells: pd.DataFrame, labels: Labels, within: int, above: float, below: float
) -> pd.DataFrame:
    """Return a row per token that makes a likely event unlikely, at the target of its largest drop.

    Args:
        cells: The rollout heatmap.
        labels: The written events.
        within: A target at most this many tokens from a written event is excluded, since the
            probability of a further event also drops once one is written.
        above: The probability before the token must exceed this.
        below: The probability after the token must be less than this.
    """
    steps = _select_eligible_steps(_pair_consecutive_anchors(cells), labels.hedges, within, above)
    drops = steps[steps["after"] < below]
    largest_first = drops.iloc[np.argsort(drops["after"] - drops["before"], stable=True)]
    candidates = largest_first.drop_duplicates(["response", "anchor"])
    return candidates.sort_values(["response", "anchor"]).reset_index(drop=True)


def confirm_candidates(
    candidates: pd.DataFrame,
    fresh_cells: pd.DataFrame,
    positions: SampledPositions,
    responses: pd.DataFrame,
    labels: Labels,
    above: float,
    below: float,
    delayed_within: int,
) -> pd.DataFrame:
    """Return each of `candidates` with its fresh probabilities, its outcome and its text.

    The outcome is "unconfirmed" unless the probability in `fresh_cells` falls from above `above`
    to below `below`. Otherwise it is "delayed" if an event is written after the token and at most
    `delayed_within` tokens after the target, and "cancelled" if none is.
    """
    events, pieces = labels.hedges, get_response_values(responses, "pieces")
    fresh_steps = _pair_consecutive_anchors(fresh_cells).set_index(["site", "anchor", "target"])
    rows = []
    for candidate in candidates.itertuples():
        response, anchor, target = candidate.response, candidate.anchor, candidate.target
        before, after = fresh_steps.loc[(candidate.Index, anchor, target), ["before", "after"]]
        event_positions = events["position"][events["response"] == response]
        if not (before > above and after < below):
            outcome = "unconfirmed"
        elif event_positions.between(anchor + 2, target + delayed_within).any():
            outcome = "delayed"
        else:
            outcome = "cancelled"
        kind = positions.sites["kind"][candidate.site]
        texts = get_token_context(pieces[response], anchor + 1, _CONTEXT_TOKEN_COUNT)
        rows.append((kind, response, anchor, target, before, after, outcome, *texts))
    columns = ["kind", "response", "anchor", "target", "before", "after", "outcome"]
    return pd.DataFrame(rows, columns=[*columns, "lead_in", "token", "sequel"])


def summarise_search(
    cells: pd.DataFrame, events: pd.DataFrame, within: int, above: float, below: float
) -> WithdrawalSearch:
    """Return how many anchors of the rollout heatmap `cells` could have shown a withdrawal.

    `events` has the `response` and `position` of each written event. `within`, `above` and `below`
    are as in `find_candidates`.
    """
    steps = _pair_consecutive_anchors(cells)
    eligible_steps = _select_eligible_steps(steps, events, within, above)
    search = WithdrawalSearch(
        anchor_count=_count_anchors(steps),
        likely_count=_count_anchors(steps[steps["before"] > above]),
        eligible_count=_count_anchors(eligible_steps),
        response_count=eligible_steps["response"].nunique(),
    )
    if eligible_steps.empty:
        return search
    peak = eligible_steps.iloc[eligible_steps["before"].argmax()]
    search = replace(search, peak_probability=peak["before"])
    has_same_target = (cells["site"] == peak["site"]) & (cells["target"] == peak["target"])
    later_cells = cells[has_same_target & (cells["anchor"] > peak["anchor"])]
    unlikely_cells = later_cells[later_cells["near"] < below]
    if unlikely_cells.empty:
        return search
    final = unlikely_cells.iloc[unlikely_cells["anchor"].argmin()]
    return replace(
        search,
        final_probability=final["near"],
        decline_token_count=final["anchor"] - peak["anchor"],
    )


def _pair_consecutive_anchors(cells: pd.DataFrame) -> pd.DataFrame:
    """Return `near` `before` and `after` each token, for targets that are still ahead after it."""
    next_cells = cells.assign(anchor=cells["anchor"] - 1)[["site", "anchor", "target", "near"]]
    steps = cells.rename(columns={"near": "before"}).merge(
        next_cells.rename(columns={"near": "after"})
    )
    return steps[["site", "response", "anchor", "target", "before", "after"]]


def _select_eligible_steps(
    steps: pd.DataFrame, events: pd.DataFrame, within: int, above: float
) -> pd.DataFrame:
    distances = compute_distance_to_nearest(steps["response"], steps["target"], events)
    return steps[(steps["before"] > above) & (distances > within)]


def _count_anchors(steps: pd.DataFrame) -> int:
    return len(steps.drop_duplicates(["response", "anchor"]))


def load_outcomes(results: Results) -> pd.DataFrame:
    """Return a row per candidate withdrawal, with its `outcome` on fresh rollouts."""
    return results.read(build_outcomes(results.context))


def load_search(results: Results) -> WithdrawalSearch:
    """Return the anchors at which `load_outcomes` could have found a withdrawal."""
    settings = results.study.get_settings(WithdrawalSettings)
    return summarise_search(
        results.read(build_heatmap_cells(results.context)),
        probes.load_labels(results).hedges,
        results.study.diagonals.hit_within,
        settings.falls_from,
        settings.falls_to,
    )


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether a withdrawal was seen, and whether the likeliest unwritten event declined."""
    threshold = unsaid.get_grounding_threshold(results.study)
    yield from judge_search(load_search(results), load_outcomes(results), threshold)


def judge_search(
    search: WithdrawalSearch, outcomes: pd.DataFrame, threshold: float
) -> Iterator[Finding]:
    """Yield the findings of `search` and its `outcomes`, around diagonals at `threshold`.

    A "no" needs `MIN_EVENT_GROUPS` responses with an eligible anchor.
    """
    threshold_text = f"diagonals at threshold {threshold}"
    withdrawal_count = (outcomes["outcome"] == "cancelled").sum()
    if withdrawal_count:
        verdict = Verdict.YES
    elif search.response_count >= MIN_EVENT_GROUPS:
        verdict = Verdict.NO
    else:
        verdict = Verdict.TOO_FEW
    anchors_text = format_count(search.eligible_count, "eligible anchor")
    yield Finding(
        "withdrawal_seen",
        "Was any single token seen to make a likely {hedge} unlikely?",
        f"such tokens, at {anchors_text} ({threshold_text})",
        [Estimate(withdrawal_count)],
        verdict,
    )

    if not search.eligible_count:
        verdict = Verdict.TOO_FEW
    elif search.decline_token_count > 0:
        verdict = Verdict.YES
    else:
        verdict = Verdict.UNDECIDED
    yield Finding(
        "eligible_probability_collapses",
        "Did the likeliest {hedge} that was not written become unlikely, in any number of tokens?",
        f"tokens taken ({threshold_text})",
        [Estimate(search.decline_token_count)],
        verdict,
    )


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings, target = results.study.get_settings(WithdrawalSettings), results.target
    return (
        f"A withdrawal is a single token after which the rollout probability of "
        f"{target.with_article} near some target falls from above {settings.falls_from} to below "
        f"{settings.falls_to}, with none written there. The rollout heatmaps were searched for "
        f"such tokens, and each candidate was measured again on {settings.fresh_rollouts} fresh "
        f"rollouts per anchor. A confirmed one counts as delayed if {target.with_article} is "
        f"written by {results.study.diagonals.near_within} tokens after the target, and otherwise "
        "as cancelled."
    )


@table(
    "falls",
    "Tokens at which a likely {hedge} became unlikely.",
    lambda results: (
        "The probabilities are from fresh rollouts. Any unlikely token can cause such a drop, so "
        "it does not by itself show suppression. A drop can be found only at an eligible anchor: "
        "one where {a_hedge} is likely and none is then written there. The anchors lie around "
        "sampled positions. " + describe_grounding_threshold(results.study)
    ),
)
def tabulate_outcomes(results: Results) -> TableRows:
    """Yield a row per candidate, or the size of the search if there is none."""
    outcomes = load_outcomes(results)
    if outcomes.empty:
        search = load_search(results)
        yield {
            "Anchors searched": search.anchor_count,
            "Likely": search.likely_count,
            "Eligible": search.eligible_count,
            "Responses with one": search.response_count,
            "Drops in one token": 0,
        }
    prompt_ids = results.context.datasets.first_corpus.prompts["id"]
    for row in outcomes.sort_values("outcome", kind="stable").itertuples():
        yield {
            "Prompt": prompt_ids[row.response],
            "Text": format_token_in_context(row.lead_in, row.token, row.sequel),
            "Outcome": row.outcome.capitalize(),
            "Before": row.before,
            "After": row.after,
        }


EXPERIMENT = Experiment(
    name="withdrawals",
    settings=[WithdrawalSettings, unsaid.GroundingSettings],
    dependencies=[probes.EXPERIMENT, unsaid.EXPERIMENT, rollout_heatmap.EXPERIMENT],
    uses_target_probability=True,
    build_stages=build_stages,
    section=ReportSection(part=PART, title="Withdrawals", describe=describe_experiment),
    exhibits=[tabulate_outcomes],
    evaluate_findings=evaluate_findings,
    result_members={"falls": load_outcomes, "withdrawal_search": load_search},
)
