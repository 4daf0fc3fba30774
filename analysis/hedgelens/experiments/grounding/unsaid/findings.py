"""The verdicts on unsaid events, and on the target probability at cancellations."""

from collections.abc import Iterator, Sequence

from hedgelens.experiments.grounding.unsaid import loaders
from hedgelens.experiments.grounding.unsaid.prediction import UnsaidAuc
from hedgelens.experiments.grounding.unsaid.settings import (
    GroundingSettings,
    get_grounding_threshold,
)
from hedgelens.experiments.grounding.unsaid.targets import (
    ALL_DATASETS,
    FIRST_CORPUS,
    DiagonalTargets,
)
from hedgelens.probing.offset_ranges import NEAR_OFFSETS
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.reporting.results import Results

RECURSIVE_ONLY_LABEL = "diagonals that only the recursive probes have"


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield the finding on unsaid events, and one for each selection of cancellations."""
    settings = results.study.get_settings(GroundingSettings)
    threshold = get_grounding_threshold(results.study)
    yield judge_unsaid_gain(
        [loaders.load_unsaid_auc(results), *loaders.load_half_unsaid_aucs(results)]
    )
    yield from judge_target_ratios(
        loaders.load_targets(results), settings.smallest_ratio, threshold
    )
    rule = build_exceedance_rule(1, settings.smallest_ratio)
    yield judge_estimates(
        "cancellations_from_2_point_at_mass",
        "Is {a_hedge} more probable at cancellations, without those that need the probe for k = 1?",
        _describe_ratio(threshold),
        rule,
        loaders.estimate_cancellation_ratios(results, 2),
    )
    yield judge_estimates(
        "far_cancellations_point_at_mass",
        f"Is {{a_hedge}} more probable at cancellations formed over {settings.pairs_within} tokens "
        "ahead?",
        _describe_ratio(threshold),
        rule,
        loaders.estimate_cancellation_ratios(results, settings.pairs_within + 1)[:1],
    )
    yield judge_estimates(
        "first_corpus_cancellations_point_at_mass",
        "In the first corpus alone, is {a_hedge} more probable at cancellations than at controls?",
        _describe_ratio(results.study.diagonals.threshold),
        rule,
        [loaders.load_first_corpus_targets(results).cancellation[ALL_DATASETS].ratio],
    )


def judge_unsaid_gain(unsaid_aucs: Sequence[UnsaidAuc]) -> Finding:
    """Return whether activations add to the text baseline in `unsaid_aucs`: all, then halves."""
    first_offset, last_offset = NEAR_OFFSETS
    gains = [unsaid_auc.gain_over("text") for unsaid_auc in unsaid_aucs]
    return judge_estimates(
        "foresees_unsaid",
        "Do the activations predict unsaid {hedges} beyond the n-gram and bag-of-words baseline?",
        f"gain in AUC at k = {first_offset} to {last_offset}",
        build_exceedance_rule(0),
        [gain.over(first_offset, min(last_offset, len(gain.curve))) for gain in gains],
    )


def judge_target_ratios(
    targets: DiagonalTargets, smallest_ratio: float, threshold: float
) -> Iterator[Finding]:
    """Yield whether each kind of cancellation in `targets` exceeds its controls.

    A ratio below `smallest_ratio` is negligible. The diagonals were found at `threshold`.
    """
    for name, label, summaries in (
        ("cancellations_point_at_mass", "cancellations", targets.cancellation),
        ("recursive_point_at_mass", RECURSIVE_ONLY_LABEL, targets.recursive),
    ):
        yield judge_estimates(
            name,
            f"Is {{a_hedge}} more probable at the targets of {label} than at controls?",
            _describe_ratio(threshold),
            build_exceedance_rule(1, smallest_ratio),
            [summary.ratio for dataset, summary in summaries.items() if dataset != FIRST_CORPUS],
        )


def _describe_ratio(threshold: float) -> str:
    return f"next-token probability over that at controls (diagonals at threshold {threshold})"
