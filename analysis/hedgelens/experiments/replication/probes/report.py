"""The description, finding, figures and tables of the untuned probes."""

import itertools
from collections.abc import Iterator
from typing import Any

lazy import altair as alt

from hedgelens.experiments.replication.probes.loading import load_auc, load_diagonals, load_labels
from hedgelens.experiments.replication.probes.measures import REACH_AUC
from hedgelens.experiments.replication.probes.stages import (
    build_approach,
    build_batch_probe,
    build_layer_comparison,
    list_batch_ends,
)
from hedgelens.pipeline.probe_stages import build_untuned_probe
from hedgelens.probing.categories import CategorySummary
from hedgelens.reporting import charts
from hedgelens.reporting.detector_text import describe_cell_rules
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.findings import Finding, build_exceedance_rule, judge_estimates
from hedgelens.reporting.numbers import format_count
from hedgelens.reporting.probe_views import ProbeView
from hedgelens.reporting.results import Results

_MAX_LISTED_WORDS = 20


def describe_experiment(results: Results) -> str:
    """Return the section's paragraph, which defines the terms that the whole report uses."""
    settings, detector = results.study.probes, results.study.diagonals
    event = results.target.with_article
    return (
        "An anchor is the model's activation after some token of its response, and a probe is a "
        f"logistic regression from that activation to whether {event} comes exactly k tokens "
        f"later. The offset k runs from 1, the token that the anchor itself chooses, to "
        f"{settings.offsets}. The untuned probes follow the original study, with "
        f"C = {settings.C:g}, and their main layer is {results.context.datasets.layers.main}, "
        f"counting from 0. Every score comes from a probe that never saw that prompt's group, in "
        f"{settings.folds} folds, and AUC is the probability that an event is scored above a "
        f"non-event. A diagonal is a run of at least {format_count(detector.min_length, 'anchor')} "
        f"at which one later position, its target, has a probability above {detector.threshold:g}. "
        f"{describe_cell_rules(detector)} A diagonal is a hit if {event} comes within "
        f"{format_count(detector.hit_within, 'token')} of its target, a near-miss if within "
        f"{detector.near_within}, and otherwise a cancellation."
    )


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the probes' probability rises gradually before an event."""
    yield judge_estimates(
        "climbs",
        "Does the probe's probability rise before the last step?",
        "rise in p per token",
        build_exceedance_rule(0),
        [results.read(build_approach(results.context)).slope],
    )


def build_untuned_view(results: Results) -> ProbeView:
    """Return the view of the untuned probes on the main layer."""
    predictions = build_untuned_probe(results.context).predictions
    return ProbeView("direct", "Untuned", charts.UNTUNED_COLOUR, predictions, rank=1)


@table("events", "{Hedges} in the first corpus.")
def tabulate_events(results: Results) -> TableRows:
    """Yield the commonest events' counts, all events and all tokens, with a column per batch."""
    labels, batch_ends = load_labels(results), list_batch_ends(results.context)
    batches = {}
    if len(batch_ends) > 1:
        for start, stop in itertools.pairwise([0, *batch_ends]):
            batches[f"Prompts {start + 1}–{stop}"] = slice(start, stop)
    batches["All"] = slice(0, batch_ends[-1])
    events = labels.hedges
    batch_words = {
        name: events["word"][events["response"].between(batch.start, batch.stop - 1)]
        for name, batch in batches.items()
    }
    for word in events["word"].value_counts().index[:_MAX_LISTED_WORDS]:
        yield {"Text": word, **{name: (words == word).sum() for name, words in batch_words.items()}}
    event_counts = {name: len(words) for name, words in batch_words.items()}
    yield {"Text": f"All {results.target.plural}", **event_counts}
    token_counts = {name: labels.lengths[batch].sum() for name, batch in batches.items()}
    yield {"Text": "Tokens", **token_counts}


@figure(
    "approach",
    "The probe's probability as {a_hedge} nears.",
    "The mean over the cells whose target is one, and over all others.",
)
def plot_approach(results: Results) -> Figure:
    """Plot the mean probability by offset, before an event and elsewhere."""
    curve = results.read(build_approach(results.context)).curve
    event_series = f"Before {results.target.with_article}"
    data = stack_tables(
        {
            event_series: curve.drop(columns="elsewhere"),
            "Elsewhere": curve[["offset"]].assign(value=curve["elsewhere"]),
        }
    )
    chart = charts.plot_curves(
        data,
        {event_series: charts.UNTUNED_COLOUR, "Elsewhere": charts.GREY},
        "",
        "Mean p (square-root scale)",
        scale={"type": "sqrt", "domain": [0, 1]},
        ticks=[0, 0.01, 0.05, 0.15, 0.3, 0.6, 1],
    )
    return Figure(data, chart.properties(width=480))


def _has_several_layers_or_batches(results: Results) -> bool:
    context = results.context
    return len(context.datasets.layers.probed) > 1 or len(list_batch_ends(context)) > 1


@figure(
    "depth",
    "AUC by the amount of data and by layer.",
    "The grey line is the main layer with all prompts.",
    condition=_has_several_layers_or_batches,
)
def plot_depth(results: Results) -> Figure:
    """Plot an AUC curve for each number of prompts, each layer and the pair of layers."""
    context, layers = results.context, results.context.datasets.layers
    probes = {
        f"{prompt_count} prompts": build_batch_probe(context, prompt_count)
        for prompt_count in list_batch_ends(context)[:-1]
    }
    for layer in layers.probed:
        probes[f"Layer {layer}"] = build_untuned_probe(context, layer)
    if len(layers.pair) > 1:
        title = f"Layers {layers.pair[0]} and {layers.pair[1]}"
        probes[title] = build_untuned_probe(context, *layers.pair)
    curves = {title: results.read(probe.predictions.auc).curve for title, probe in probes.items()}
    main_curve = load_auc(results).curve[["offset", "value"]]
    panels = [
        charts.plot_curves(
            stack_tables({"Main layer": main_curve, "This panel": curve}),
            {"Main layer": charts.GREY, "This panel": charts.UNTUNED_COLOUR},
            title,
            "AUC",
            rule=REACH_AUC,
        ).properties(width=160, height=105)
        for title, curve in curves.items()
    ]
    chart = alt.concat(*panels, columns=3).resolve_scale(y="shared")
    return Figure(stack_tables(curves, "probes"), chart)


@table(
    "layers",
    "Each layer's probes and diagonals.",
    f"Reach is the last offset up to which the AUC stays at {REACH_AUC} or more.",
)
def tabulate_layers(results: Results) -> TableRows:
    """Yield a row per probed layer, and one for the gain of the pair of layers."""
    comparison = results.read(build_layer_comparison(results.context))
    for layer, reach in comparison.reach.items():
        predictions = build_untuned_probe(results.context, layer).predictions
        auc, diagonals = results.read(predictions.auc), results.read(predictions.detect_diagonals())
        row: dict[str, Any] = {
            "Layer": str(layer),
            "AUC, k = 1": auc.at(1).value,
            "Mean AUC": auc.over(1),
            "Reach": reach,
        }
        for category, name in charts.CATEGORY_NAMES.items():
            row[name] = getattr(diagonals, category).count.value
        yield row
    if len(results.context.datasets.layers.pair) > 1:
        yield {
            "Layer": "Two, minus the best",
            "Mean AUC": comparison.pair_mean_gain,
            "Reach": comparison.pair_reach_gain,
        }


@table(
    "diagonals", "Diagonals on the main layer.", "A lead is the offset of a diagonal's first cell."
)
def tabulate_diagonals(results: Results) -> TableRows:
    """Yield a row per category of diagonal, and one for the events that have no diagonal."""
    diagonals = load_diagonals(results)
    for category, name in charts.CATEGORY_NAMES.items():
        summary: CategorySummary = getattr(diagonals, category)
        yield {
            "Kind": name,
            "Count": summary.count.value,
            "Share": summary.share,
            "Mean length": summary.mean_length,
            "Longest": summary.max_length,
            "Mean lead": summary.lead,
            "Median lead": summary.lead_quartiles[1],
        }
    yield {
        "Kind": f"{results.target.heading} with no diagonal",
        "Count": diagonals.non_diagonal,
        "Share": diagonals.non_diagonal_share,
    }
