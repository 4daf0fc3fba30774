"""Probes on the first corpus, under the names and colours that every page gives them."""

from dataclasses import dataclass

import numpy as np

from hedgelens.pipeline.probe_stages import OutOfFoldPredictions
from hedgelens.probing.heatmaps import build_dense_heatmap
from hedgelens.probing.labels import Labels
from hedgelens.reporting.results import Results


@dataclass(frozen=True)
class ProbeView:
    """One set of probes whose heatmaps the pages can show.

    Attributes:
        key: Its value in the explorer's address.
        name: Its label.
        colour: Its colour in every figure.
        predictions: Its stages.
        rank: Its index in lists. The study's lowest is shown by default.
    """

    key: str
    name: str
    colour: str
    predictions: OutOfFoldPredictions
    rank: int

    def load_labels(self, results: Results) -> Labels:
        """Return the labels of the rows that the probes score."""
        return results.read(self.predictions.dataset.labels)

    def load_heatmap(self, results: Results) -> np.ndarray:
        """Return the probabilities, shape `(row_count, offset_count)`."""
        row_count = len(self.load_labels(results).row_responses)
        return build_dense_heatmap(results.read(self.predictions.heatmap), row_count)


def collect_probe_views(results: Results) -> dict[str, ProbeView]:
    """Return the probe views of all the study's experiments by key, in order of rank."""
    views = [
        view for experiment in results.experiments for view in experiment.list_probe_views(results)
    ]
    return {view.key: view for view in sorted(views, key=lambda view: view.rank)}
