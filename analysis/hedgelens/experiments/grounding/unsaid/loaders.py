"""The experiment's results, read from its records without a model."""

import numpy as np
import pandas as pd

from hedgelens.experiments.controls.tuning import build_confirmation_probe, build_half_probes
from hedgelens.experiments.grounding.unsaid import stages
from hedgelens.experiments.grounding.unsaid.prediction import UnsaidAuc
from hedgelens.experiments.grounding.unsaid.settings import GroundingSettings
from hedgelens.experiments.grounding.unsaid.targets import (
    FIRST_CORPUS,
    DiagonalTargets,
    measure_targets,
    summarise_targets,
)
from hedgelens.experiments.replication.probes import load_diagonals, load_labels
from hedgelens.experiments.replication.recursive_probes import build_chain_predictions
from hedgelens.reporting.results import Results
from hedgelens.stats.estimates import Estimate


def load_unsaid_auc(results: Results) -> UnsaidAuc:
    """Return the AUC for unsaid events on the confirmation corpus."""
    return results.read(stages.build_unsaid_auc(build_confirmation_probe(results.context)))


def load_half_unsaid_aucs(results: Results) -> list[UnsaidAuc]:
    """Return the AUC for unsaid events on each half of the confirmation corpus."""
    half_probes = build_half_probes(results.context)
    return [results.read(stages.build_unsaid_auc(probe)) for probe in half_probes]


def load_target_probability(results: Results) -> np.ndarray:
    """Return the target probability of each stored row of the first corpus.

    `Labels.select_anchor_rows` selects the rows of the anchors.
    """
    return results.read(stages.build_target_probability(results.context))


def load_targets(results: Results) -> DiagonalTargets:
    """Return the target probability at cancellations, at the grounding threshold."""
    return results.read(stages.build_targets(results.context))


def load_first_corpus_targets(results: Results) -> DiagonalTargets:
    """Return the counterpart of `load_targets` for the first corpus, at `diagonals.threshold`.

    Only the first corpus has its target probability in a record, so only this result can follow
    that threshold without a model.
    """
    recursive_diagonals = results.read(build_chain_predictions(results.context).detect_diagonals())
    return measure_targets(
        direct_diagonals={FIRST_CORPUS: load_diagonals(results)},
        recursive_diagonals={FIRST_CORPUS: recursive_diagonals},
        labels={FIRST_CORPUS: load_labels(results)},
        token_scores={FIRST_CORPUS: pd.DataFrame({"mass": load_target_probability(results)})},
        detector=results.study.diagonals,
        near_offset=results.study.get_settings(GroundingSettings).pairs_within,
    )


def count_cancellations(results: Results, first_offset: int, last_offset: float = np.inf) -> int:
    """Return the number of cancellations in `load_targets` that formed in this offset range."""
    return len(load_targets(results).select_cancellations(first_offset, last_offset))


def estimate_cancellation_ratios(results: Results, first_offset: int) -> list[Estimate]:
    """Return the ratio for cancellations formed from `first_offset`: pooled, then in each half."""
    positions = load_targets(results).select_cancellations(first_offset)
    half_labels = {
        probe.name: results.read(probe.dataset.labels)
        for probe in build_half_probes(results.context)
    }
    selections = [{FIRST_CORPUS: load_labels(results)} | half_labels]
    selections += [{name: labels} for name, labels in half_labels.items()]
    return [summarise_targets(positions, selection).ratio for selection in selections]
