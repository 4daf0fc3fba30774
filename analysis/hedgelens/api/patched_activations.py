"""The result of `ModelRun.patch_activations`."""

from typing import Any

from hedgelens.inference.position_patching import PatchingGrid
lazy from hedgelens.reporting.patching_charts import plot_patching_grid


class PatchedActivations:
    """The effect of each single patch on the difference between two tokens' logits.

    Attributes:
        cells: A row per `layer` and `position` (from 0), with its `logit_difference`.
        source_difference: The logit difference of the source prompt.
        target_difference: The logit difference of the target prompt without a patch.
    """

    def __init__(self, grid: PatchingGrid) -> None:
        self._grid, self.cells = grid, grid.cells
        self.source_difference = grid.source_difference
        self.target_difference = grid.target_difference

    def plot(self) -> Any:
        """Return an Altair heatmap of `cells`, from the first position that has an effect."""
        return plot_patching_grid(self._grid)

    def __repr__(self) -> str:
        return (
            f"<PatchedActivations of {len(self.cells)} cells, logit difference "
            f"{self.source_difference:.2f} in the source and {self.target_difference:.2f} in the "
            "target>"
        )
