"""Findings: the only place where a threshold turns numbers into a verdict."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum

from hedgelens.stats.estimates import Estimate
lazy from hedgelens.reporting.results import Results

LOOKAHEAD_OFFSET = 3  # from here a prediction is more than a guess at the next word or two
_MARGIN_TOLERANCE = 1e-9  # an interval of whole numbers may end exactly on a margin


class Verdict(StrEnum):
    """The answer to a finding's question."""

    YES = "yes"
    NO = "no"  # the interval excludes an effect that would matter, or shows its opposite
    SLIGHTLY = "yes, but negligibly"
    UNDECIDED = "undecided"
    TOO_FEW = "too few events"
    REPLICATES = "replicates"
    HIGHER = "differs: higher"  # the interval lies above the margin around the reference value
    LOWER = "differs: lower"
    UNDERPOWERED = "underpowered"


@dataclass(frozen=True)
class Finding:
    """A question and its verdict.

    Attributes:
        name: What `paper.assumes` calls it.
        question: With `{hedge}`, `{hedges}` or `{a_hedge}` for the study's noun for an event.
        measure: What the estimates measure, with the same placeholders.
        estimates: On all data, and then on each half if there are halves.
        verdict: On all data.
        halves: The verdict on each half.
        is_listed: Whether the report lists it. One that a table shows is not listed.
    """

    name: str
    question: str
    measure: str
    estimates: Sequence[Estimate]
    verdict: Verdict
    halves: tuple[Verdict, ...] = ()
    is_listed: bool = True

    @property
    def estimate(self) -> Estimate:
        """The estimate on all data."""
        return self.estimates[0]

    @property
    def holds_in_both_halves(self) -> bool:
        """Whether both halves have the overall verdict. Only then may it be a headline."""
        return self.halves == (self.verdict, self.verdict)


type DecisionRule = Callable[[Estimate], Verdict]


def build_exceedance_rule(level: float, smallest_effect: float | None = None) -> DecisionRule:
    """Return the rule that asks whether an interval lies above `level`.

    An interval below `smallest_effect`, which is `level` by default, is a "no" or is negligible.
    """

    def decide(estimate: Estimate) -> Verdict:
        if not estimate.has_interval:
            return Verdict.TOO_FEW
        is_small = estimate.is_below(level if smallest_effect is None else smallest_effect)
        if estimate.is_above(level):
            return Verdict.SLIGHTLY if is_small else Verdict.YES
        return Verdict.NO if is_small else Verdict.UNDECIDED

    return decide


def judge_replication(estimate: Estimate, reference_value: float, margin: float) -> Verdict:
    """Return whether the interval of `estimate` lies within `margin` of `reference_value`."""
    low = reference_value - margin - _MARGIN_TOLERANCE
    high = reference_value + margin + _MARGIN_TOLERANCE
    if estimate.is_above(low) and estimate.is_below(high):
        return Verdict.REPLICATES
    if estimate.is_above(high):
        return Verdict.HIGHER
    if estimate.is_below(low):
        return Verdict.LOWER
    return Verdict.UNDERPOWERED


def judge_estimates(
    name: str, question: str, measure: str, rule: DecisionRule, estimates: Sequence[Estimate]
) -> Finding:
    """Return the finding that `rule` gives for `estimates`: all data, and then any halves."""
    verdict, *half_verdicts = map(rule, estimates)
    return Finding(name, question, measure, estimates, verdict, tuple(half_verdicts))


def negate_estimate(estimate: Estimate) -> Estimate:
    """Return the estimate of the negated statistic."""
    return Estimate(-estimate.value, -estimate.high, -estimate.low, estimate.why)


def collect_findings(results: Results) -> dict[str, Finding]:
    """Return the findings of all the study's experiments by name."""
    return {
        finding.name: finding
        for experiment in results.experiments
        for finding in experiment.evaluate_findings(results)
    }
