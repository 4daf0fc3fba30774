"""The text around each cancellation, and whether it hedges with a device outside the word list."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

import pandas as pd
from pydantic import Field, PositiveInt

from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import ExperimentSettings, Identifier
from hedgelens.experiments.extensions import PART
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import build_untuned_probe
from hedgelens.probing.categories import DiagonalSummary
from hedgelens.probing.labels import Labels
from hedgelens.probing.matching import (
    add_event_free_controls,
    compute_pair_differences,
    select_inside_response,
)
from hedgelens.probing.offset_ranges import Comparison
from hedgelens.probing.tokens import get_response_values, get_token_context
from hedgelens.probing.word_lists import find_hedges
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.markdown import format_token_in_context
from hedgelens.reporting.numbers import format_count, format_list
from hedgelens.stats.estimates import summarise_statistic
lazy from hedgelens.reporting.results import Results


class AlternativeDeviceSettings(ExperimentSettings):
    """The word list of each device by name, and the tokens searched on each side of a target."""

    section: ClassVar[str] = "extensions"
    required_sections: ClassVar[tuple[str, ...]] = ("controls",)

    said_instead: dict[Identifier, str] = Field({})
    context: PositiveInt = 10


@dataclass(frozen=True)
class DeviceCounts:
    """The devices near the targets of cancellations and of their controls.

    Attributes:
        sites: A row per cancellation and per control. `lead_in`, `token` and `sequel` are the text
            before, at and after the target, and `means` names the devices in that text.
        shares: By device, the share of cancellations that have it, against that of controls.
    """

    sites: pd.DataFrame
    shares: dict[str, Comparison]


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the untuned probes' diagonals, and the devices near their cancellations."""
    predictions = build_untuned_probe(context).predictions
    yield predictions.dataset.labels
    yield predictions.heatmap
    yield predictions.detect_diagonals()
    yield build_device_counts(context)


def build_device_counts(context: StudyContext) -> Stage[DeviceCounts]:
    """Return the record of the devices near the untuned probes' cancellations."""
    settings = context.config.get_settings(AlternativeDeviceSettings)
    probe = build_untuned_probe(context)
    word_lists = {
        name: context.datasets.read_word_list(path) for name, path in settings.said_instead.items()
    }
    return probe.dataset.add_record(
        "said-at-diagonals",
        count_devices,
        summary=probe.predictions.detect_diagonals(),
        responses=probe.dataset.corpus,
        word_lists=word_lists,
        context_radius=settings.context,
        control_distance=context.config.diagonals.near_within,
    )


def count_devices(
    summary: DiagonalSummary,
    responses: pd.DataFrame,
    labels: Labels,
    word_lists: Mapping[str, Sequence[str]],
    context_radius: int,
    control_distance: int,
) -> DeviceCounts:
    """Count the devices near each cancellation whose target is inside its response.

    Args:
        summary: The diagonals.
        responses: The corpus that they were detected in.
        labels: Its labels.
        word_lists: The words of each device. A question mark is always a device, "question".
        context_radius: The number of tokens that are searched on each side of a target.
        control_distance: A control is further than this from any event, in tokens.
    """
    pieces = get_response_values(responses, "pieces")
    cancellations = select_inside_response(summary.diagonals, "cancellation")
    positions = add_event_free_controls(cancellations, responses, labels, control_distance)
    contexts = [
        get_token_context(pieces[position.response], position.target, context_radius)
        for position in positions.itertuples()
    ]
    texts = ["".join(parts) for parts in contexts]
    matches = {"question": ["?" in text for text in texts]}
    for name, words in word_lists.items():
        matches[name] = [bool(find_hedges(text, words)) for text in texts]
    has_device = pd.DataFrame(matches, dtype=bool)
    has_device["any"] = has_device.any(axis=1)

    context_table = pd.DataFrame(contexts, columns=["lead_in", "token", "sequel"], dtype=str)
    sites = pd.concat([positions, context_table], axis=1)
    sites["means"] = [
        ", ".join(name for name in matches if matches[name][index]) for index in sites.index
    ]
    shares = {name: _compare_shares(positions, has_device[name], labels) for name in has_device}
    return DeviceCounts(sites, shares)


def _compare_shares(positions: pd.DataFrame, has_device: pd.Series, labels: Labels) -> Comparison:
    responses, is_control = positions["response"], positions["control"]
    differences = compute_pair_differences(positions, has_device)
    change = labels.compute_mean(differences["response"], differences["value"])
    return Comparison(
        labels.estimate_proportion(responses[is_control], has_device[is_control]),
        labels.estimate_proportion(responses[~is_control], has_device[~is_control]),
        summarise_statistic(labels.mask_resamples_if_rare(change, responses[has_device])),
    )


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    settings = results.study.get_settings(AlternativeDeviceSettings)
    list_names = format_list(f"“{name}”" for name in settings.said_instead)
    return (
        f"At a cancellation the model may have replaced {results.target.with_article} with another "
        f"device: a question mark, or a word from the further lists ({list_names}). Devices are "
        f"counted within {format_count(settings.context, 'token')} of the target of each of the "
        "untuned probe's cancellations in the first corpus. Each has a control: a position in "
        "another response, at a similar index and after the same class of token, that is more "
        f"than {format_count(results.study.diagonals.near_within, 'token')} from any "
        f"{results.target.name}."
    )


@table(
    "other-means",
    "The share of cancellations, and of matched controls, with another device near the target.",
)
def tabulate_device_shares(results: Results) -> TableRows:
    for name, comparison in results.read(build_device_counts(results.context)).shares.items():
        yield {
            "Device": name.capitalize(),
            "Cancellations": comparison.other,
            "Controls": comparison.reference,
            "Difference": comparison.change,
        }


@table("said-at-cancellations", "Cancellations in context, with their targets in bold.")
def tabulate_cancellation_contexts(results: Results) -> TableRows:
    positions = results.read(build_device_counts(results.context)).sites
    prompt_ids = results.context.datasets.first_corpus.prompts["id"]
    for position in positions[~positions["control"]].itertuples():
        yield {
            "Prompt": prompt_ids[position.response],
            "Text": format_token_in_context(position.lead_in, position.token, position.sequel),
            "Device": position.means,
        }


EXPERIMENT = Experiment(
    name="alternative_devices",
    settings=[AlternativeDeviceSettings],
    condition=lambda context: bool(
        context.config.get_settings(AlternativeDeviceSettings).said_instead
    ),
    build_stages=build_stages,
    section=ReportSection(
        part=PART, title="Other devices at cancellations", describe=describe_experiment
    ),
    exhibits=[tabulate_device_shares, tabulate_cancellation_contexts],
)
