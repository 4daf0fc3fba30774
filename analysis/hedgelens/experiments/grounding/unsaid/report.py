"""The experiment's description, figure, tables and explorer data."""

from hedgelens.experiments.controls.information_gain import PREDICTOR_LABELS
from hedgelens.experiments.grounding.unsaid import loaders
from hedgelens.experiments.grounding.unsaid.prediction import UNSAID_ABOVE, list_unsaid_events
from hedgelens.experiments.grounding.unsaid.settings import get_grounding_threshold
from hedgelens.experiments.grounding.unsaid.stages import build_soft_label_comparison
from hedgelens.experiments.grounding.unsaid.targets import ALL_DATASETS, FIRST_CORPUS
from hedgelens.experiments.replication.probes import load_labels
from hedgelens.probing.offset_ranges import LAST_OFFSET, NEAR_OFFSETS
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, stack_tables, table
from hedgelens.reporting.explorer.contributions import EventList, ExplorerData
from hedgelens.reporting.results import Results

_DATASET_LABELS = {
    ALL_DATASETS: "Both corpora",
    FIRST_CORPUS: "First corpus",
    "half-1": "First half",
    "half-2": "Second half",
}
_PREDICTOR_COLOURS = {
    "state": charts.TUNED_COLOUR,
    "observer": charts.SKY,
    "text": charts.BASELINE_COLOUR,
}
_GAIN_LABELS = {"text": "Over the text baseline", "observer": "Over the cross-model probe"}


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    target, within = results.target, results.study.diagonals.hit_within
    return (
        f"At every position the model gives {target.plural} a total next-token probability. An "
        f"unsaid {target.name} is a position where that is above {UNSAID_ABOVE} and none is "
        f"written within {within} tokens. Probes and baselines that were trained on written "
        f"{target.plural} are scored on unsaid ones in the confirmation corpus. The probability "
        f"within {within} tokens of each cancellation's target is also compared with that at "
        f"controls, which are all positions about as far from a written {target.name}."
    )


@figure(
    "unsaid",
    "Predicting {hedges} that were never written.",
    f"An unsaid {{hedge}} is a position where the model gave {{hedges}} a next-token probability "
    f"above {UNSAID_ABOVE}, and wrote none nearby. Every predictor was trained on written ones "
    "alone.",
    explorer_view=lambda results: "kind=unsaid",
)
def plot_unsaid_auc(results: Results) -> Figure:
    """Plot each predictor's AUC for unsaid events, and the activations' gain over baselines."""
    unsaid_auc = loaders.load_unsaid_auc(results)
    curves = {PREDICTOR_LABELS[name]: auc.curve for name, auc in unsaid_auc.auc.items()}
    for name, label in _GAIN_LABELS.items():
        if name in unsaid_auc.auc:
            curves[label] = unsaid_auc.gain_over(name).curve
    data = stack_tables(curves)
    auc_colours = {PREDICTOR_LABELS[name]: colour for name, colour in _PREDICTOR_COLOURS.items()}
    gain_colours = {label: _PREDICTOR_COLOURS[name] for name, label in _GAIN_LABELS.items()}
    chart = charts.concatenate_horizontally(
        charts.plot_curves(data, auc_colours, "Each predictor alone", "AUC", rule=0.5),
        charts.plot_curves(data, gain_colours, "What the activations add", "Gain in AUC", rule=0),
    )
    return Figure(data, chart)


@table(
    "on-mass",
    "Probes trained on the next-token probability of {a_hedge}, in place of what the model wrote.",
    f"Mean AUC at k = {NEAR_OFFSETS[0]} to {NEAR_OFFSETS[1]}.",
)
def tabulate_soft_label_comparison(results: Results) -> TableRows:
    """Yield a row for written events and one for unsaid events."""
    for name, comparison in results.read(build_soft_label_comparison(results.context)).items():
        yield {
            "Predicting": name.capitalize(),
            "Trained on text": comparison.reference,
            "Trained on probability": comparison.other,
            "Change": comparison.change,
        }


@table(
    "targets",
    "The next-token probability of {a_hedge} around the targets of cancellations.",
    lambda results: (
        "Controls are all positions as far from {a_hedge}. The confirmation corpus's halves have "
        f"probes of their own, which stop at k = {LAST_OFFSET}. Rows that include them need the "
        "model, so their diagonals are those at threshold "
        f"{get_grounding_threshold(results.study)}."
    ),
)
def tabulate_targets(results: Results) -> TableRows:
    """Yield a row for each kind of cancellation and each data set."""
    pooled, first_corpus = loaders.load_targets(results), loaders.load_first_corpus_targets(results)
    for label, pooled_summaries, first_corpus_summaries in (
        ("Cancellation", pooled.cancellation, first_corpus.cancellation),
        ("… formed near", pooled.near_cancellation, first_corpus.near_cancellation),
        ("Recursive only", pooled.recursive, first_corpus.recursive),
    ):
        for dataset, summary in pooled_summaries.items():
            threshold = get_grounding_threshold(results.study)
            if dataset == FIRST_CORPUS:
                summary = first_corpus_summaries[FIRST_CORPUS]
                threshold = results.study.diagonals.threshold
            yield {
                "Diagonal": label,
                "Data": _DATASET_LABELS[dataset],
                "Threshold": f"{threshold:g}",
                "Targets": summary.sites,
                "Probability": summary.target_probability.value,
                "Controls": summary.control_probability.value,
                "Ratio": summary.ratio,
            }


def add_explorer_data(results: Results, data: ExplorerData) -> None:
    """Add the first corpus's target probability and its unsaid events to `data`."""
    labels = load_labels(results)
    target_probability = labels.select_anchor_rows(loaders.load_target_probability(results))
    events = list_unsaid_events(target_probability, labels, results.study.diagonals.hit_within)
    data.target_probability = target_probability
    data.event_lists["unsaid"] = EventList(f"Unsaid {results.target.name}", events)
    data.placeholders["unsaid_above"] = UNSAID_ABOVE
    data.placeholders["grounding_threshold"] = get_grounding_threshold(results.study)
