"""Validation that `probe`, `probe_layers` and `probe_responses` share."""

from typing import Annotated, Any

import pandas as pd
from pydantic import Field

from hedgelens.api.runs import Run
from hedgelens.datasets.spans import check_span_ids, convert_spans
from hedgelens.errors import InputError
from hedgelens.probing.events import EventSpec, describe_unmatched
from hedgelens.probing.labels import Labels
from hedgelens.probing.word_lists import HEDGES
from hedgelens.progress import log_message

OffsetCount = Annotated[int, Field(ge=1, le=200)]
FoldCount = Annotated[int, Field(ge=3)]


def resolve_layer(run: Run, layer: int | None, function_name: str) -> int:
    """Return `layer` or, for `None`, the only layer of `run`."""
    if layer is not None:
        return layer
    if len(run.layers) != 1:
        raise InputError(
            f"{function_name}: `layer` is required, since the run has layers {run.layers}."
        )
    return run.layers[0]


def build_event_spec(
    run: Run, words: Any = None, pattern: str | None = None, spans: Any = None
) -> EventSpec:
    """Validate that at most one of `words`, `pattern` and `spans` is set, and wrap it."""
    if sum(argument is not None for argument in (words, pattern, spans)) > 1:
        raise InputError("Give only one of words, pattern and spans.")
    if spans is not None:
        parsed_spans = convert_spans(spans)
        check_span_ids(parsed_spans, {*run.prompts["id"]})
        return EventSpec(spans=parsed_spans)
    if pattern:
        return EventSpec(pattern=pattern)
    if words is None:
        words = HEDGES
    return EventSpec(tuple(sorted(set(words))))


def check_group_count(labels: Labels, function_name: str) -> None:
    """Raise `InputError` if `labels` has fewer groups than folds."""
    if labels.group_count < labels.fold_count:
        raise InputError(
            f"{function_name}: {labels.group_count} groups of responses are fewer than the "
            f"{labels.fold_count} folds."
        )


def check_event_labels(labels: Labels, event_spec: EventSpec, function_name: str) -> None:
    """Raise `InputError` if `labels` cannot be probed. Log what affects the scores' meaning."""
    check_group_count(labels, function_name)
    unmatched = describe_unmatched(event_spec, {*labels.hedges["word"]})
    if not len(labels.hedges):
        message = f"{function_name}: the responses contain no event to learn from."
        raise InputError(f"{message} {unmatched or ''}".strip())
    if unmatched and {*event_spec.words} != {*HEDGES}:
        log_message(unmatched)
    if (labels.hedges["position"] == 1).all() and labels.lengths.max() > 1:
        log_message(
            "Every event is at the first token of its response, so a high `auc` shows only that "
            "the probe detects that position. For one label per response, use "
            "`hedgelens.probe_responses(run, labels)`."
        )
    if truncated_count := labels.responses["cut"].sum():
        log_message(
            f"{truncated_count} responses are truncated where they start to repeat themselves. "
            "cut_at_repeat=None disables this."
        )


def check_prompts(responses: pd.DataFrame) -> bool:
    """Return whether each of `responses` has a prompt, and log the consequence if not."""
    missing_count = (responses["prompt"] == "").sum()
    if missing_count:
        log_message(
            f"`gain` is undefined: {missing_count} of {len(responses)} responses have no prompt, "
            "so the text baseline lacks text that the model read. Pass `prompts=` to "
            "`Run.from_arrays`, or give prompts.csv a `prompt` column."
        )
    return not missing_count
