"""The description, the table and the figure of the conditions."""

import math
from collections.abc import Iterator
from pathlib import PurePath

lazy import altair as alt

from hedgelens.config.conditions import Condition
from hedgelens.experiments.extensions.conditions.stages import (
    build_condition_comparison,
    build_condition_sides,
    get_condition_event_spec,
    get_conditions,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.probing.offset_ranges import NEAR_OFFSETS
from hedgelens.reporting import charts
from hedgelens.reporting.exhibits import Figure, TableRows, figure, table, tabulate_estimates
from hedgelens.reporting.numbers import format_count, format_list
lazy from hedgelens.reporting.results import Results

# The title of each panel, and its value under the null hypothesis.
_AUC_PANEL, _GAIN_PANEL = "AUC", "AUC minus text baseline"
_NULL_VALUES = {_AUC_PANEL: 0.5, _GAIN_PANEL: 0}


def describe_experiment(results: Results) -> str:
    """Return the method, and then a sentence for each condition."""
    method = (
        "A condition repeats the first corpus with some of its settings replaced. The probes and "
        "the text baseline (n-grams and a bag of words) are refitted on it, with the tuned "
        "penalties and at the tuned layer's relative depth. A condition and its reference are "
        "trained on equally many events, since more events alone give a higher AUC."
    )
    names = get_conditions(results.context)
    return " ".join([method, *(describe_condition(results.context, name) for name in names)])


def describe_condition(context: StudyContext, name: str) -> str:
    """Return a sentence on what the condition `name` was given, and what it is compared with."""
    condition = get_conditions(context)[name]
    reference, probe = build_condition_sides(context, name)
    prompt_count = format_count(len(probe.dataset.corpus.prompts), "prompt")
    if condition.prompts:
        prompts = f"{prompt_count} from {PurePath(condition.prompts).name}"
    else:
        prompts = f"{prompt_count} of the first corpus"
    if condition.against:
        reference_name = f"“{get_conditions(context)[condition.against].label}”"
    elif reference.dataset.prompt_count:
        reference_name = "the first corpus on the same prompts"
    else:
        reference_name = "the first corpus"
    inputs = format_list([prompts, *_list_replaced_settings(context, name, condition)])
    sentence = f"“{condition.label}” uses {inputs}, and is compared with {reference_name}"
    if not has_reference_word_list(context, name):
        sentence += ", whose events are different"
    return f"{sentence}."


def has_reference_word_list(context: StudyContext, name: str) -> bool:
    """Return whether the condition `name` and its reference label the same events."""
    reference_events = get_condition_event_spec(context, get_conditions(context)[name].against)
    return set(reference_events.words) == set(get_condition_event_spec(context, name).words)


def _list_replaced_settings(
    context: StudyContext, name: str, condition: Condition
) -> Iterator[str]:
    if condition.model:
        yield f"the model {context.datasets.load_condition_corpus(name).model_handle.name}"
    if condition.system:
        yield f"the system prompt “{condition.system}”"
    elif condition.system is not None:
        yield "no system prompt from the study"
    if condition.earlier:
        turns = "; ".join(f"{turn.role}: “{turn.content}”" for turn in condition.earlier)
        yield f"earlier turns ({turns})"
    elif condition.earlier is not None:
        yield "no earlier turns"
    if condition.temperature is not None:
        yield f"temperature {condition.temperature:g}"
    if condition.max_tokens:
        yield f"a limit of {format_count(condition.max_tokens, 'token')}"
    if condition.words:
        yield f"the words of {PurePath(condition.words).name} as events"
    if condition.kind == "uptake":
        yield "only the first event of each response"


@table(
    "behaviour",
    "The responses under each condition, and the change from its reference.",
    "The rate is in events per thousand tokens. Where only the first event counts, a response "
    'ends at it. "Tokens" is the mean response length, and "Reworded" the share of responses that '
    "differ from the reference's. A change is blank where the reference counts different events.",
)
def tabulate_behaviour(results: Results) -> TableRows:
    context = results.context
    for name, condition in get_conditions(context).items():
        comparison = results.read(build_condition_comparison(context, name))
        reference, probe = build_condition_sides(context, name)
        has_same_words = has_reference_word_list(context, name)
        has_same_truncation = reference.dataset.first_event_only == probe.dataset.first_event_only
        has_comparable_rate = has_same_words and has_same_truncation
        yield {
            "Condition": condition.label,
            "Prompts": comparison.prompt_count,
            "Tokens": comparison.length.other.value,
            "Reworded": "" if math.isnan(comparison.changed_share) else comparison.changed_share,
            "Share with an event": comparison.event_share.other.value,
            "Change in share": comparison.event_share.change if has_same_words else "",
            "Rate": comparison.rate.other.value,
            "Change in rate": comparison.rate.change if has_comparable_rate else "",
        }


@figure(
    "by-condition",
    f"Mean AUC at k = {NEAR_OFFSETS[0]} to {NEAR_OFFSETS[1]} under each condition.",
    "A condition and its reference are trained on the same number of events, given in brackets. "
    "A point is omitted if its events come too early in the responses to give it an interval.",
)
def plot_auc_by_condition(results: Results) -> Figure:
    estimates = []
    for name, condition in get_conditions(results.context).items():
        comparison = results.read(build_condition_comparison(results.context, name))
        row = f"{condition.label} ({comparison.matched_events})"
        for measure, sides in ((_AUC_PANEL, comparison.auc), (_GAIN_PANEL, comparison.gain)):
            for series, estimate in (("Condition", sides.other), ("Reference", sides.reference)):
                estimates.append(({"measure": measure, "row": row, "series": series}, estimate))
    data = tabulate_estimates(estimates)
    points = data.assign(value=data["value"].where(data["low"].notna()))
    colours = {"Condition": charts.TUNED_COLOUR, "Reference": charts.GREY}
    panels = [
        charts.plot_intervals(points[points["measure"] == measure], colours, measure, rule=rule)
        for measure, rule in _NULL_VALUES.items()
    ]
    chart = alt.hconcat(*(panel.properties(width=150) for panel in panels))
    return Figure(data.rename(columns={"row": "condition", "series": "side"}), chart)
