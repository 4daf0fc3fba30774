"""The description, figures and tables of the recursive probes."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

lazy import altair as alt

from hedgelens.experiments.replication.original import CHANCE
from hedgelens.experiments.replication.probes import load_auc, load_diagonals
from hedgelens.experiments.replication.recursive_probes.stages import (
    RATE_CAPPED_VARIANTS,
    RecursiveProbeSettings,
    build_chain_predictions,
    build_firing_summary,
    build_label_counts,
    detect_relaxed_diagonals,
)
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.probe_views import ProbeView
from hedgelens.reporting.results import Results


class _LineStyle(NamedTuple):
    label: str
    colour: str
    dash_pattern: tuple[float, float]


_RATE_CAPPED_LABEL = "Rate-capped"
_VARIANT_STYLES = {
    "held": _LineStyle(_RATE_CAPPED_LABEL, charts.RECURSIVE_COLOUR, (1, 0)),
    "literal": _LineStyle("Logistic, uncapped", charts.WINE, (1, 0)),
    "probability": _LineStyle("Ridge on probabilities", charts.SKY, (6, 3)),
    "logit": _LineStyle("Ridge on logits", charts.SKY, (1.5, 2)),
    "cross_fitted": _LineStyle("Capped, cross-fitted", charts.GREY, (1, 0)),
    "placebo": _LineStyle("Capped, placebo words", charts.GREY, (6, 3)),
}
_LISTED_OFFSETS = (2, 3, 5, 10, 20)  # and the last


def describe_experiment(results: Results) -> str:
    """Return the section's paragraph, which defines each variant."""
    settings = results.study.get_settings(RecursiveProbeSettings)
    return (
        "In a chain of recursive probes, only the probe for k = 1 is fitted to real labels, and "
        "the probe for each later k is fitted to the output of the one before at the next anchor; "
        "the original study calls ordinary probes “direct”. Two chains fit those outputs by ridge "
        "regression, one on the probabilities and one on the logits. The logistic chains take a "
        f"probability above {settings.chain_threshold:g} as a positive label, either uncapped or, "
        f"in the rate-capped recursive probes, at no more than {100 * settings.held_to:g}% of the "
        "training anchors. Two more rate-capped chains serve as nulls: one starts from placebo "
        f"words as frequent as the {results.target.plural}, and one is cross-fitted, so that each "
        "half of its training prompts is labelled by a probe fitted on the other half."
    )


def list_probe_views(results: Results) -> Iterator[ProbeView]:
    """Yield the view of the rate-capped recursive probes."""
    predictions = build_chain_predictions(results.context)
    yield ProbeView("recursive", "Recursive", charts.RECURSIVE_COLOUR, predictions, rank=2)


@figure(
    "chains",
    "Why a chain of recursive probes collapses, saturates or persists.",
    "Each probe is fitted to the output of the one before at the next anchor. A rate-capped probe "
    "labels only its highest-scoring anchors as positive.",
)
def plot_chains(results: Results) -> Figure:
    """Plot the standard deviation and the firing rate of each variant's outputs by offset."""
    summaries = {
        style.label: results.read(build_firing_summary(results.context, name))
        for name, style in _VARIANT_STYLES.items()
    }
    spreads = {label: summary.spread for label, summary in summaries.items()}
    firing_rates = {label: summary.firing.curve for label, summary in summaries.items()}
    measures = {
        "Standard deviation of outputs": stack_tables(spreads),
        "Share of anchors that fire": stack_tables(firing_rates),
    }
    colours = {style.label: style.colour for style in _VARIANT_STYLES.values()}
    dashes = {style.label: style.dash_pattern for style in _VARIANT_STYLES.values()}
    scale = {"type": "sqrt", "zero": True}
    panels = [
        charts.plot_curves(curves, colours, title, "", dashes=dashes, scale=scale)
        for title, curves in measures.items()
    ]
    return Figure(stack_tables(measures, "measure"), alt.hconcat(*panels))


@table(
    "lessons",
    "How far the rate-capped recursive probes only pass on labels that they have memorised.",
    "Their positive training labels at each offset, summed over the folds, against the real "
    "{hedges} there.",
)
def tabulate_training_labels(results: Results) -> TableRows:
    """Yield the rate-capped variant's label counts at some offsets."""
    counts = results.read(build_label_counts(results.context))
    for row in counts[counts["offset"].isin([*_LISTED_OFFSETS, len(counts)])].itertuples():
        yield {"k": row.offset, "Positive labels": row.on, "Real": row.hedges, "Both": row.both}


@table(
    "structure",
    "Diagonals of the untuned probes and of the recursive probes.",
    "The relaxed detector requires no peak, and may skip one cell that is below the threshold.",
)
def tabulate_diagonal_counts(results: Results) -> TableRows:
    """Yield the number of diagonals in each category, for each set of probes and detector."""
    for label, summary in _load_diagonal_summaries(results, RATE_CAPPED_VARIANTS).items():
        counts = {
            name: getattr(summary, category).count.value
            for category, name in charts.CATEGORY_NAMES.items()
        }
        yield {"Probes": label, **counts, "Share cancelled": summary.cancellation.share}


@figure("lengths", "The lengths of diagonals.")
def plot_diagonal_lengths(results: Results) -> Figure:
    """Plot histograms of length by category, for the untuned and the rate-capped probes."""
    summaries = _load_diagonal_summaries(results, ["held"])
    diagonals = {label: summary.diagonals for label, summary in summaries.items()}
    group_columns = ["probes", "category", "length"]
    data = stack_tables(diagonals, "probes").groupby(group_columns, as_index=False).size()
    colours = {
        name: charts.CATEGORY_COLOURS[category] for category, name in charts.CATEGORY_NAMES.items()
    }
    lengths = list(range(results.study.diagonals.min_length, max(data["length"], default=0) + 1))
    axis = alt.Axis(labelAngle=0, values=lengths[:: len(lengths) // 8 + 1])
    x = alt.X("length:O", title="Length (cells)", scale=alt.Scale(domain=lengths), axis=axis)
    y = alt.Y("size:Q", title="Diagonals", axis=alt.Axis(tickMinStep=1, format="d"))
    bars = data.assign(series=data["category"].map(charts.CATEGORY_NAMES))
    panels = [
        alt.Chart(bars[bars["probes"] == label], title=label, width=165, height=140)
        .mark_bar()
        .encode(x, y, charts.encode_colour(colours, 3))
        for label in summaries
    ]
    return Figure(data, alt.concat(*panels, columns=3))


@figure("recursive-auc", "The untuned probes against the rate-capped recursive probes.")
def plot_recursive_auc(results: Results) -> Figure:
    """Plot both AUC curves, and their paired difference."""
    untuned_auc = load_auc(results)
    recursive_auc = results.read(build_chain_predictions(results.context).auc)
    data = stack_tables(
        {
            "Untuned": untuned_auc.curve,
            _RATE_CAPPED_LABEL: recursive_auc.curve,
            "Difference": (recursive_auc - untuned_auc).curve,
        }
    )
    colours = {"Untuned": charts.UNTUNED_COLOUR, _RATE_CAPPED_LABEL: charts.RECURSIVE_COLOUR}
    chart = charts.concatenate_horizontally(
        charts.plot_curves(data, colours, "Both probes", "AUC", rule=CHANCE),
        charts.plot_curves(
            data, {"Difference": charts.RECURSIVE_COLOUR}, "Recursive minus untuned", "AUC", rule=0
        ),
    )
    return Figure(data, chart)


def _load_diagonal_summaries(
    results: Results, variant_names: Iterable[str]
) -> dict[str, DiagonalSummary]:
    """Return by label the untuned probes' diagonals, and each variant's under both detectors."""
    summaries = {"Untuned": load_diagonals(results)}
    for name in variant_names:
        predictions = build_chain_predictions(results.context, name)
        label = _VARIANT_STYLES[name].label
        summaries[label] = results.read(predictions.detect_diagonals())
        summaries[f"{label}, relaxed"] = results.read(detect_relaxed_diagonals(predictions))
    return summaries
