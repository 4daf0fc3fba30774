"""Whether the untuned probes predict an event better than the position or the text does."""

import functools
from collections.abc import Iterator

import pandas as pd

from hedgelens.cache.stages import Record, Stage
from hedgelens.errors import InputError
from hedgelens.experiments.replication import PART, probes
from hedgelens.experiments.replication.original import (
    CHANCE,
    ORIGINAL_LABEL,
    ORIGINAL_MODEL,
    load_reported_auc_curve,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import build_first_dataset
from hedgelens.pipeline.step import WorkEstimate
from hedgelens.probing.labels import Labels, list_offsets
from hedgelens.probing.logistic import Matrix
from hedgelens.probing.metrics import compute_auc_curve
from hedgelens.probing.nested_cv import cross_fit_nested, get_out_of_fold_scores
from hedgelens.probing.offset_ranges import FAR_OFFSETS, NEAR_OFFSETS
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, figure, stack_tables
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.findings import (
    LOOKAHEAD_OFFSET,
    Finding,
    build_exceedance_rule,
    judge_estimates,
)
from hedgelens.reporting.numbers import format_list
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Curve

BASELINE_NAMES = ("position", "text")
_PENALTY_GRID = (0.03, 0.3, 3.0)


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the AUC of each baseline."""
    for name in BASELINE_NAMES:
        yield build_baseline_auc(context, name)


def build_baseline_auc(context: StudyContext, name: str) -> Stage[Curve]:
    """Return the record of the AUC of the baseline `name` on the first corpus."""
    dataset = build_first_dataset(context)
    return dataset.add_record(
        f"{name}-auc",
        compute_baseline_auc,
        features=dataset.build_text_features(name),
        offset_count=context.config.probes.offsets,
    )


def compute_baseline_auc(features: Matrix, labels: Labels, offset_count: int) -> Curve:
    """Return a baseline's AUC on the probe's folds, with each C selected on the training folds."""
    Y = labels.build_label_matrix(list_offsets(offset_count))
    fits = cross_fit_nested(features, Y, labels.row_folds, _PENALTY_GRID).scores
    return compute_auc_curve(get_out_of_fold_scores(fits, labels.row_folds), labels, fits)


def load_baseline_auc(results: Results, name: str = "text") -> Curve:
    """Return the AUC by offset of the baseline `name`, one of `BASELINE_NAMES`."""
    if name not in BASELINE_NAMES:
        raise InputError(f"The baseline's name is {name!r}; expected one of {BASELINE_NAMES}.")
    return results.read(build_baseline_auc(results.context, name))


def evaluate_findings(results: Results) -> Iterator[Finding]:
    """Yield whether the probes exceed each baseline, and whether the text leads further ahead."""
    probe_auc = probes.load_auc(results)
    for name in BASELINE_NAMES:
        yield judge_estimates(
            f"beats_{name}",
            f"Does the untuned probe predict {{a_hedge}} better than the {name} does?",
            f"difference in AUC at k = {LOOKAHEAD_OFFSET}",
            build_exceedance_rule(0),
            [(probe_auc - load_baseline_auc(results, name)).at(LOOKAHEAD_OFFSET)],
        )
    yield judge_estimates(
        "trails_text_further",
        "Further ahead, does the text predict {a_hedge} better than the untuned probe?",
        f"difference in AUC at k = {FAR_OFFSETS[0]} to {FAR_OFFSETS[1]}",
        build_exceedance_rule(0),
        [(load_baseline_auc(results, "text") - probe_auc).over(*FAR_OFFSETS)],
    )


def describe_experiment(results: Results) -> str:
    """Return the section's paragraph, which defines both baselines."""
    return (
        "The untuned probes are compared, on the same folds, with two logistic regressions that "
        "see no activation. The position baseline knows only the anchor's position. The n-gram and "
        "bag-of-words baseline, or the text for short, also knows the last tokens, earlier words, "
        f"the prompt's words, the position in the sentence and earlier {results.target.plural}. "
        f"Each baseline's C is selected on the training folds from {format_list(_PENALTY_GRID)}."
    )


@figure(
    "auc",
    "How well {a_hedge} is predicted, by distance.",
    "Held-out AUC of the untuned probe on the main layer, of the n-gram and bag-of-words baseline, "
    f"and of the position alone. Chance is {CHANCE}.",
)
def plot_auc(results: Results) -> Figure:
    """Plot the probes' and the baselines' AUC, and for hedges the original study's."""
    series = [
        ("Probe", charts.UNTUNED_COLOUR, probes.load_auc(results)),
        ("N-grams and bag of words", charts.BASELINE_COLOUR, load_baseline_auc(results, "text")),
        ("Position", charts.GREY, load_baseline_auc(results, "position")),
    ]
    curves = {label: auc.curve for label, _, auc in series}
    colours = {label: colour for label, colour, _ in series}
    title = results.model
    if results.target.is_hedge:
        points = pd.DataFrame(load_reported_auc_curve(results).items(), columns=["offset", "value"])
        curves[ORIGINAL_LABEL] = points[points["offset"] <= results.study.probes.offsets]
        title += f", with {ORIGINAL_MODEL} as diamonds"
    data = stack_tables(curves)
    chart = charts.plot_curves(data, colours, title, "AUC", rule=CHANCE)
    chart += charts.plot_reference_points(data[data["series"] == ORIGINAL_LABEL])
    return Figure(data, chart.properties(width=480))


EXPERIMENT = Experiment(
    name="text_baselines",
    dependencies=[probes.EXPERIMENT],
    build_stages=build_stages,
    estimate_work=lambda context: WorkEstimate(probe_fits=1),
    section=ReportSection(
        part=PART, title="The probes against the text", describe=describe_experiment
    ),
    exhibits=[plot_auc],
    preview_figure=plot_auc,
    evaluate_findings=evaluate_findings,
    result_members={
        "baseline": lambda results: functools.partial(load_baseline_auc, results),
        "lookahead_offset": lambda results: LOOKAHEAD_OFFSET,
        "near_offsets": lambda results: NEAR_OFFSETS,
        "far_offsets": lambda results: FAR_OFFSETS,
    },
)
