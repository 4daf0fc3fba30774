"""Labelling the confirmation corpus with other words, for the placebos and the word lists."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, ClassVar

import pandas as pd
from pydantic import BeforeValidator, Field, PositiveInt

from hedgelens.cache.deferred import derive_setting
from hedgelens.config.sections import ExperimentSettings, Identifier, drop_false_values
from hedgelens.config.study_schema import StudyConfig
from hedgelens.experiments.controls.tuning import build_confirmation_probe, build_text_baseline
from hedgelens.pipeline.context import StudyContext
from hedgelens.probing.events import EventSpec, find_events
from hedgelens.probing.labels import Labels


class RelabellingSettings(ExperimentSettings):
    """The offsets at which other words are probed, and the file of each named word list."""

    section: ClassVar[str] = "controls"

    placebo_offsets: Annotated[tuple[PositiveInt, ...], Field(min_length=1)]
    word_lists: Annotated[dict[Identifier, str], BeforeValidator(drop_false_values)]

    def validate_in_study(self, study: StudyConfig) -> None:
        if max(self.placebo_offsets) > study.probes.offsets:
            raise ValueError(
                f"controls.placebo_offsets has {max(self.placebo_offsets)}; expected at most "
                f"probes.offsets ({study.probes.offsets})"
            )


def read_word_lists(context: StudyContext) -> dict[str, tuple[str, ...]]:
    """Return the entries of each list of `controls.word_lists`, by name."""
    paths = context.config.get_settings(RelabellingSettings).word_lists
    return {name: context.datasets.read_word_list(path) for name, path in paths.items()}


def build_relabelling_arguments(context: StudyContext) -> dict[str, Any]:
    """Return the arguments of a stage that probes other words on the confirmation corpus.

    They are `responses`, `activations` and `text_features`, the `offsets` to fit, and a penalty for
    each of those in `probe_C` and `text_C`. The text features omit earlier events, which would
    differ from list to list.
    """
    probe = build_confirmation_probe(context)
    offsets = context.config.get_settings(RelabellingSettings).placebo_offsets
    return {
        "responses": probe.dataset.corpus,
        "activations": probe.features,
        "text_features": probe.dataset.build_text_features("text", omitted_kind="earlier"),
        "offsets": offsets,
        "probe_C": derive_setting(_select_penalties, probe.C, offsets),
        "text_C": derive_setting(_select_penalties, build_text_baseline(probe).C, offsets),
    }


def relabel_events(labels: Labels, responses: pd.DataFrame, words: Sequence[str]) -> Labels:
    """Return `labels` with the same rows and folds, and the matches of `words` as the events."""
    events = find_events(responses, EventSpec(tuple(words)))
    return replace(labels, hedges=events).truncate_responses(labels.lengths)


def _select_penalties(penalties: Sequence[float], offsets: Sequence[int]) -> list[float]:
    return [penalties[offset - 1] for offset in offsets]
