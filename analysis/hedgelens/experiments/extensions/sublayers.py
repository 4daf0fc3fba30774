"""Probes on a block's attention and feed-forward outputs, against the residual stream after it."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, ClassVar

import numpy as np

from hedgelens.backend.capture_targets import SUBLAYER_PARTS, SUBLAYER_TENSORS, Sublayer
from hedgelens.cache.deferred import Setting, derive_setting, resolve_distinct_settings
from hedgelens.cache.stages import Record, Stage
from hedgelens.config.sections import Capability, ExperimentSettings, Requires
from hedgelens.experiments.controls import tuning
from hedgelens.experiments.extensions import PART
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.datasets import require_runnable_model
from hedgelens.pipeline.model_inputs import select_activations
from hedgelens.pipeline.step import WorkEstimate, estimate_first_corpus_rows
from hedgelens.probing.labels import Labels
from hedgelens.probing.offset_ranges import (
    LAST_OFFSET,
    Comparison,
    compare_statistics_by_key,
    compute_range_aucs,
    format_offset_range,
)
from hedgelens.reporting.exhibits import TableRows, table
from hedgelens.reporting.experiment import Experiment, ReportSection
from hedgelens.reporting.numbers import format_list
lazy from hedgelens.reporting.results import Results


class SublayerSettings(ExperimentSettings):
    """Whether the attention and feed-forward outputs are probed."""

    section: ClassVar[str] = "extensions"
    required_sections: ClassVar[tuple[str, ...]] = ("controls",)

    sublayers: Annotated[bool, Requires(Capability.RUNNABLE_MODEL, False)] = False


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the comparison, if the sublayers of the model's architecture can be captured."""
    if can_capture_sublayers(context):
        yield build_sublayer_comparison(context)


def can_capture_sublayers(context: StudyContext) -> bool:
    """Return whether the sublayers of the study's model can be captured.

    Before a first run this may contact the hub, so it is no part of the experiment's `condition`.
    """
    model_handle = require_runnable_model(context.datasets.first_corpus).model_handle
    return model_handle.architecture in SUBLAYER_TENSORS and model_handle.layer_count > 1


def select_block(tuned_layer: int) -> int:
    """Return `tuned_layer`, or 1 for layer 0, whose input is not the output of any layer."""
    return max(tuned_layer, 1)


def build_sublayer_comparison(context: StudyContext) -> Stage[dict[str, dict[str, Comparison]]]:
    """Return the record of each sublayer's AUC against the residual stream's."""
    corpus = require_runnable_model(context.datasets.first_corpus)
    layer = derive_setting(select_block, tuning.get_tuned_layer(context))
    residual_probe = replace(
        tuning.build_tuned_probe(context).limit_offsets(LAST_OFFSET),
        name="residual",
        features=select_activations(corpus, layer),
        calibrate=False,
    )
    targets: dict[str, Setting[Sublayer]] = {
        part: derive_setting(Sublayer, layer, part) for part in SUBLAYER_PARTS
    }
    source = corpus.with_capture_targets(lambda: resolve_distinct_settings([*targets.values()]))
    sublayer_scores = {
        part: replace(residual_probe, name=part, features=select_activations(source, target)).scores
        for part, target in targets.items()
    }
    return residual_probe.dataset.add_record(
        "sublayers",
        compare_sublayers,
        residual_scores=residual_probe.scores,
        sublayer_scores=sublayer_scores,
    )


def compare_sublayers(
    residual_scores: np.ndarray, sublayer_scores: dict[str, np.ndarray], labels: Labels
) -> dict[str, dict[str, Comparison]]:
    """Return the mean AUC by sublayer and offset range, with the residual stream as the reference.

    All scores are out-of-fold logits, shape `(row_count, offset_count)`.
    """
    residual_aucs = compute_range_aucs(residual_scores, labels)
    return {
        part: compare_statistics_by_key(residual_aucs, compute_range_aucs(scores, labels))
        for part, scores in sublayer_scores.items()
    }


def estimate_work(context: StudyContext) -> WorkEstimate:
    """Return the cost of one replay of the first corpus, and of the fits."""
    return WorkEstimate(teacher_forced_tokens=estimate_first_corpus_rows(context), probe_fits=1)


def describe_experiment(results: Results) -> str:
    """Return the opening paragraph of the report's section."""
    if not can_capture_sublayers(results.context):
        return (
            f"The attention and feed-forward outputs of {results.model} were not probed. They can "
            "be captured only in a model with at least two layers and one of the architectures "
            f"{format_list(SUBLAYER_TENSORS)}."
        )
    layer = select_block(results.read(tuning.tune_probe(results.context)).layer)
    return (
        "Each block adds an attention output and a feed-forward output to the residual stream. "
        f"Probes with the tuned penalties were fitted on each output of block {layer} in the first "
        "corpus, and are compared with probes on the residual stream after that block. It is the "
        "tuned layer's block, or block 1 if the tuned layer is 0."
    )


@table(
    "by-sublayer",
    "AUC from a block's two outputs, minus that from the residual stream after it.",
    condition=lambda results: can_capture_sublayers(results.context),
)
def tabulate_sublayers(results: Results) -> TableRows:
    for part, comparisons in results.read(build_sublayer_comparison(results.context)).items():
        changes = {
            f"k = {format_offset_range(name)}": comparison.change
            for name, comparison in comparisons.items()
        }
        yield {"Output": part.replace("_", "-").capitalize(), **changes}


EXPERIMENT = Experiment(
    name="sublayers",
    settings=[SublayerSettings],
    dependencies=[tuning.EXPERIMENT],
    condition=lambda context: context.config.get_settings(SublayerSettings).sublayers,
    build_stages=build_stages,
    estimate_work=estimate_work,
    section=ReportSection(
        part=PART, title="Attention and feed-forward outputs", describe=describe_experiment
    ),
    exhibits=[tabulate_sublayers],
)
