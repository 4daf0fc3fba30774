"""The stages of the first corpus and of its untuned probes."""

import itertools
from collections.abc import Iterator
from dataclasses import replace

from hedgelens.cache.stages import Record, Stage
from hedgelens.experiments.replication.probes.approach import Approach, measure_approach
from hedgelens.experiments.replication.probes.measures import (
    CorpusStatistics,
    LayerComparison,
    compare_layers,
    compute_corpus_statistics,
)
from hedgelens.pipeline.context import StudyContext
from hedgelens.pipeline.probe_stages import ProbeSpec, build_first_dataset, build_untuned_probe


def build_stages(context: StudyContext) -> Iterator[Record]:
    """Yield the first corpus, its labels, and the untuned probes by layer and by batch."""
    layers = context.datasets.layers
    yield context.datasets.first_corpus
    yield build_first_dataset(context).labels
    yield build_corpus_statistics(context)
    yield build_approach(context)
    for layer in layers.probed:
        predictions = build_untuned_probe(context, layer).predictions
        yield from (predictions.auc, predictions.heatmap, predictions.detect_diagonals())
    yield build_untuned_probe(context, *layers.pair).predictions.auc
    yield build_layer_comparison(context)
    for prompt_count in list_batch_ends(context):
        probe = build_batch_probe(context, prompt_count)
        yield from (probe.dataset.labels, probe.predictions.auc)


def list_batch_ends(context: StudyContext) -> list[int]:
    """Return the cumulative sizes of `corpus.batches`. Any remaining prompts are a last batch."""
    prompt_count = len(context.datasets.first_corpus.prompts)
    return sorted({*itertools.accumulate(context.config.corpus.batches), prompt_count})


def build_batch_probe(context: StudyContext, prompt_count: int) -> ProbeSpec:
    """Return the untuned probes on the first `prompt_count` prompts of the first corpus."""
    probe, name = build_untuned_probe(context), f"first-{prompt_count}"
    if prompt_count == len(context.datasets.first_corpus.prompts):
        return probe
    dataset = replace(probe.dataset, name=name, prompt_count=prompt_count)
    return replace(probe, name=name, dataset=dataset)


def build_corpus_statistics(context: StudyContext) -> Stage[CorpusStatistics]:
    """Return the record of the first corpus's event counts."""
    return build_first_dataset(context).add_record(
        "corpus-statistics", compute_corpus_statistics, batch_ends=list_batch_ends(context)
    )


def build_approach(context: StudyContext) -> Stage[Approach]:
    """Return the record of the untuned probes' mean probability before an event."""
    probe = build_untuned_probe(context)
    return probe.dataset.add_record("approach", measure_approach, logits=probe.scores)


def build_layer_comparison(context: StudyContext) -> Stage[LayerComparison]:
    """Return the record that compares the probed layers, and the pair of layers."""
    layers = context.datasets.layers
    return context.graph.add_record(
        "depth",
        compare_layers,
        layer_aucs={
            layer: build_untuned_probe(context, layer).predictions.auc for layer in layers.probed
        },
        pair_auc=build_untuned_probe(context, *layers.pair).predictions.auc,
        layer_count=context.datasets.model.layer_count,
    )
