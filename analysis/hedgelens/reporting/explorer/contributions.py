"""What experiments add to the explorer, beyond their probes' heatmaps."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd


class RolloutOrigin(NamedTuple):
    """The response index and the anchor at which rollouts start, and their temperature."""

    response: int
    anchor: int
    temperature: float


class HeatmapCell(NamedTuple):
    """One cell of one response's heatmap."""

    response: int
    anchor: int
    offset: int


@dataclass(frozen=True)
class EventList:
    """A further kind of event that a reader can pick.

    Attributes:
        label: The kind's name on the page.
        positions: A row per event, clearest first, with the columns `response` and `position`.
    """

    label: str
    positions: pd.DataFrame


@dataclass
class ExplorerData:
    """Filled in by each experiment's `add_explorer_data`. All of it is about the first corpus.

    Attributes:
        target_probability: The model's next-token probability of an event at each anchor row,
            shape `(row_count,)`.
        rollout_cells: The rollout heatmap's cells: `response`, `anchor`, `offset` and `q`.
        rollout_texts: The text of each rollout, by its origin.
        event_lists: Further kinds of event, by their value in the explorer's address.
        example: The hit of the default probe that the page opens on. Otherwise it is the longest.
        placeholders: Further values that the page's text can name.
        files: Further JSON files by name, for panels of their own.
    """

    target_probability: np.ndarray | None = None
    rollout_cells: pd.DataFrame | None = None
    rollout_texts: dict[RolloutOrigin, list[bytes]] = field(default_factory=dict)
    event_lists: dict[str, EventList] = field(default_factory=dict)
    example: HeatmapCell | None = None
    placeholders: dict[str, Any] = field(default_factory=dict)
    files: dict[str, Any] = field(default_factory=dict)
