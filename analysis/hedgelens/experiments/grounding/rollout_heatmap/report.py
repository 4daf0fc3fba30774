"""The rollout heatmap's findings, description, figure, tables and explorer data."""

from collections.abc import Iterator

import pandas as pd

from hedgelens.experiments.controls.information_gain import PREDICTOR_LABELS
from hedgelens.experiments.grounding.rollout_heatmap.measures import RolloutComparison
from hedgelens.experiments.grounding.rollout_heatmap.stages import (
    ROLLOUT_TEMPERATURE,
    RolloutHeatmapSettings,
    build_heatmap_rollouts,
    build_rollout_comparison,
)
from hedgelens.experiments.grounding.unsaid.findings import RECURSIVE_ONLY_LABEL
from hedgelens.experiments.grounding.unsaid.loaders import load_first_corpus_targets, load_targets
from hedgelens.experiments.grounding.unsaid.settings import (
    GroundingSettings,
    describe_grounding_threshold,
    get_grounding_threshold,
)
from hedgelens.experiments.grounding.unsaid.targets import ALL_DATASETS
from hedgelens.experiments.replication.probes import load_responses
from hedgelens.pipeline.continuations import read_continuations
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, table, tabulate_estimates
from hedgelens.reporting.explorer.contributions import ExplorerData, RolloutOrigin
from hedgelens.reporting.findings import (
    Finding,
    build_exceedance_rule,
    judge_estimates,
    negate_estimate,
)
from hedgelens.reporting.results import Results

_KIND_LABELS = {
    "hit": "Hit",
    "non_diagonal": "No diagonal",
    "cancellation": "Cancellation",
    "cancellation_control": "… its control",
    "cancellation_hedge": "… a written one as far",
    "recursive": "Recursive only",
    "control": "… its control ",
}
_PREDICTOR_LABELS = {
    "direct": "Untuned probe",
    "recursive": "Rate-capped recursive probes",
    "ngrams": PREDICTOR_LABELS["ngrams"],
}
_SERIES_COLOURS = {
    "Text, first corpus": charts.SKY,
    "Text, both corpora": charts.INDIGO,
    "In rollouts": charts.ROLLOUT_COLOUR,
}


def load_rollout_comparison(results: Results) -> RolloutComparison:
    """Return the rollout heatmap and its comparison with the predictors."""
    return results.read(build_rollout_comparison(results.context))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether rollouts from cancellations exceed controls, and trail written events."""
    comparison = load_rollout_comparison(results)
    smallest_ratio = results.study.get_settings(GroundingSettings).smallest_ratio
    threshold_text = f"diagonals at threshold {get_grounding_threshold(results.study)}"
    for name, label, pairs in (
        ("cancellations_are_anticipated", "cancellations", comparison.cancellation),
        ("recursive_are_anticipated", RECURSIVE_ONLY_LABEL, comparison.recursive),
    ):
        yield judge_estimates(
            name,
            f"In rollouts from {label}, is {{a_hedge}} more probable than from controls?",
            f"its probability over that at controls ({threshold_text})",
            build_exceedance_rule(1, smallest_ratio),
            [pairs.ratio],
        )
    yield judge_estimates(
        "cancellations_trail_hedges",
        "Is {a_hedge} less probable at a cancellation than as far before a written one?",
        f"the difference in probability ({threshold_text})",
        build_exceedance_rule(0),
        [negate_estimate(comparison.cancellation_to_hedge.difference)],
    )


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings, target = results.study.get_settings(RolloutHeatmapSettings), results.target
    return (
        f"Up to {settings.sites} positions of each kind were sampled from the first corpus, and "
        f"the model continued {settings.rollouts} times at temperature {ROLLOUT_TEMPERATURE:g} "
        f"from each of up to {settings.anchors} consecutive anchors before the target. These "
        f"rollouts estimate the model's own probability, q, of {target.with_article} at each "
        "offset, which is the rollout heatmap. Each cancellation is compared with a control, an "
        f"anchor of the same token class whose target has no diagonal and no {target.name} "
        f"nearby, and with an anchor as far before a written {target.name}. Cancellations that "
        "only the rate-capped recursive probes have get controls that are also matched on the "
        "scores of the untuned probe and the n-gram baseline."
    )


@figure(
    "cancellations",
    "Whether {a_hedge} was more probable than usual at the targets of cancellations.",
    lambda results: (
        "Each is compared with controls at the same distance: by the model's next-token "
        "probability of {a_hedge} along the text that it wrote, and by rollouts from the diagonal. "
        "A ratio of 1 is no signal. The first corpus's diagonals are those at threshold "
        f"{results.study.diagonals.threshold}. The other two series need the model, and use "
        f"threshold {get_grounding_threshold(results.study)}."
    ),
    explorer_view=lambda results: "probe=direct&kind=cancellation",
)
def plot_cancellation_ratios(results: Results) -> Figure:
    """Plot the ratio to controls along the written text and in rollouts, on a log scale."""
    first_corpus, both_corpora = load_first_corpus_targets(results), load_targets(results)
    rollouts = load_rollout_comparison(results)
    ratios_by_row = {
        "Cancellations": (
            first_corpus.cancellation[ALL_DATASETS].ratio,
            both_corpora.cancellation[ALL_DATASETS].ratio,
            rollouts.cancellation.ratio,
        ),
        "Recursive only": (
            first_corpus.recursive[ALL_DATASETS].ratio,
            both_corpora.recursive[ALL_DATASETS].ratio,
            rollouts.recursive.ratio,
        ),
    }
    data = tabulate_estimates(
        ({"row": row, "series": series}, ratio)
        for row, ratios in ratios_by_row.items()
        for series, ratio in zip(_SERIES_COLOURS, ratios, strict=True)
    )
    fits_log_scale = (data["value"] > 0) & ~(data["low"] <= 0)  # a NaN bound is allowed
    chart = charts.plot_intervals(
        data[fits_log_scale],
        _SERIES_COLOURS,
        "",
        f"Probability of {results.target.with_article}, over that at controls",
        rule=1,
        scale={"type": "log", "nice": False, "padding": 12},
        ticks=[0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32],
    )
    return Figure(
        data.rename(columns={"row": "diagonals", "series": "measured"}),
        chart.properties(width=360, height=120),
    )


@table(
    "truth",
    "The probes' probabilities at each kind of position, and those of rollouts at temperature 1.",
    lambda results: (
        'q is the probability of {a_hedge} at the target, and "near" that of one close to it. '
        + describe_grounding_threshold(results.study)
    ),
)
def tabulate_kinds(results: Results) -> TableRows:
    """Yield a row for each kind of sampled position."""
    summaries = load_rollout_comparison(results).kinds
    for kind, label in _KIND_LABELS.items():
        summary = summaries[kind]
        yield {
            "Kind": label,
            "Positions": summary.position_count,
            "Median k": summary.offset,
            "Untuned": summary.direct.value,
            "Recursive": summary.recursive.value,
            "q": summary.q,
            "Near": summary.near,
        }


@table(
    "pairs",
    "Sampled positions against others at the same offsets, in rollouts.",
    lambda results: (
        "The ratio and the difference are of the mean probability of {a_hedge} near the target. "
        "The last column is the balance in the untuned probe's logit, on which the recursive "
        "probes' controls were matched. " + describe_grounding_threshold(results.study)
    ),
)
def tabulate_pairs(results: Results) -> TableRows:
    """Yield a row for each paired comparison."""
    comparison = load_rollout_comparison(results)
    for label, pairs in (
        ("Recursive only, to controls", comparison.recursive),
        ("Cancellations, to controls", comparison.cancellation),
        (f"Cancellations, to written {results.target.plural}", comparison.cancellation_to_hedge),
    ):
        yield {
            "Comparison": label,
            "Pairs": pairs.pairs,
            "Ratio": pairs.ratio,
            "Difference": pairs.difference,
            "Balance": pairs.balance["direct"],
        }


@table(
    "correlations",
    "Spearman's correlation of each predictor with q, over all rollout heatmap cells from k = 2.",
    lambda results: (
        "The cells lie around sampled positions. " + describe_grounding_threshold(results.study)
    ),
)
def tabulate_correlations(results: Results) -> TableRows:
    """Yield a row for each predictor."""
    for name, correlation in load_rollout_comparison(results).correlation.items():
        yield {"Predictor": _PREDICTOR_LABELS[name], "Correlation": correlation}


def add_explorer_data(results: Results, data: ExplorerData) -> None:
    """Add the heatmap's cells and the texts of its rollouts to `data`."""
    cell_columns = ["response", "anchor", "offset"]
    cells = load_rollout_comparison(results).cells.drop_duplicates(cell_columns)
    data.rollout_cells = cells[[*cell_columns, "q"]]

    rollouts = results.read(build_heatmap_rollouts(results.context))
    # The real scores need the model, and the texts do not depend on them.
    zero_scores = pd.DataFrame({"watched": 0.0, "mass": 0.0}, rollouts.tokens.index)
    responses, words = load_responses(results), results.context.datasets.event_spec.words
    for spec, continuations in read_continuations(rollouts, zero_scores, responses, words):
        origin = RolloutOrigin(int(spec["response"]), continuations.anchor, ROLLOUT_TEMPERATURE)
        data.rollout_texts[origin] = continuations.texts
