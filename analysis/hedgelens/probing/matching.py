"""Sampling positions and matching controls to them. A position has the `POSITION_COLUMNS`."""

import hashlib
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd

from hedgelens.probing.categories import compute_distance_to_nearest, mask_targeted_events
from hedgelens.probing.labels import Labels
from hedgelens.probing.tokens import get_response_values

POSITION_COLUMNS = ["response", "anchor", "target"]


def classify_token(piece: bytes) -> str:
    """Return the class of `piece`: number, word, part (of a word), punctuation or space."""
    text = piece.decode(errors="replace")
    if any(character.isdigit() for character in text):
        return "number"
    if any(character.isalpha() for character in text):
        return "word" if text[0].isspace() else "part"
    return "punctuation" if text.strip() else "space"


def classify_anchors(responses: pd.DataFrame, labels: Labels) -> np.ndarray:
    """Return the class of each anchor's last token, or "prompt", shape `(row_count,)`."""
    classes: list[str] = []
    response_pieces = get_response_values(responses, "pieces")
    for pieces, length in zip(response_pieces, labels.lengths, strict=False):
        classes += ["prompt", *map(classify_token, pieces)][:length]
    return np.array(classes, str)


def sample_positions(positions: pd.DataFrame, count: int, labels: Labels) -> pd.DataFrame:
    """Return up to `count` of `positions` with distinct targets, in a seeded random order.

    Each is ranked by a hash of its own response id and target, so adding or removing one position
    displaces at most one other.
    """
    distinct = positions.drop_duplicates(["response", "target"])
    response_ids = labels.responses["id"].to_numpy()[distinct["response"]]
    hashes = [
        hashlib.sha256(f"{labels.seed} {response_id} {target}".encode()).hexdigest()
        for response_id, target in zip(response_ids, distinct["target"], strict=True)
    ]
    return distinct.iloc[np.argsort(hashes)[:count]].reset_index(drop=True)


def anchor_before_target(positions: pd.DataFrame) -> pd.DataFrame:
    """Return `positions`, each anchored one token before its target."""
    return positions.assign(anchor=positions["target"] - 1)[POSITION_COLUMNS]


def mask_anchors_far_from(
    labels: Labels, offset: int, events: pd.DataFrame, within: int
) -> np.ndarray:
    """Mask the rows whose target at `offset` is in the response and over `within` from `events`.

    `events` has the columns `response` and `position`. The result has shape `(row_count,)`.
    """
    targets = labels.row_anchors + offset
    distances = compute_distance_to_nearest(labels.row_responses, targets, events)
    return (distances > within) & (targets <= labels.lengths[labels.row_responses])


def match_controls(
    positions: pd.DataFrame,
    labels: Labels,
    classes: np.ndarray,
    mask_eligible: Callable[[int], np.ndarray],
    scores: Sequence[np.ndarray] = (),
) -> pd.DataFrame:
    """Return for each position the eligible row that is nearest in anchor and in `scores`.

    A control has its position's offset and token class, lies in another response, and is used once.

    Args:
        positions: The positions to match, in order of priority.
        labels: The rows that controls are taken from.
        classes: The token class of each row, shape `(row_count,)`.
        mask_eligible: Returns the rows that may be a control at an offset, shape `(row_count,)`.
        scores: Further values to match on, each of shape `(row_count, offset_count)`.

    Returns:
        The controls under the index of `positions`. A position with no eligible row is omitted.
    """
    is_unused = np.ones(len(labels.row_responses), bool)
    controls = {}
    for position in positions.itertuples():
        row = labels.first_rows[position.response] + position.anchor
        offset = position.target - position.anchor
        is_comparable = (classes == classes[row]) & (labels.row_responses != position.response)
        candidates = np.flatnonzero(mask_eligible(offset) & is_unused & is_comparable)
        if not len(candidates):
            continue
        features = np.column_stack(
            [labels.row_anchors, *(values[:, offset - 1] for values in scores)]
        )
        differences = (features[candidates] - features[row]) / features.std(axis=0).clip(min=1e-9)
        nearest_row = candidates[np.square(differences).sum(axis=1).argmin()]
        is_unused[nearest_row] = False
        anchor = labels.row_anchors[nearest_row]
        controls[position.Index] = labels.row_responses[nearest_row], anchor, anchor + offset
    return pd.DataFrame(list(controls.values()), list(controls), POSITION_COLUMNS, dtype=np.int64)


def add_event_free_controls(
    positions: pd.DataFrame, responses: pd.DataFrame, labels: Labels, min_distance: int
) -> pd.DataFrame:
    """Return `positions` and then their controls, all anchored one token before the target.

    A control's target is further than `min_distance` tokens from any event. The column `control`
    marks the controls, and a position and its control share a `pair`.
    """
    positions = anchor_before_target(positions).reset_index(drop=True)
    is_eligible = mask_anchors_far_from(labels, 1, labels.hedges, min_distance)
    is_eligible[labels.first_rows[positions["response"]] + positions["anchor"].to_numpy()] = False
    classes = classify_anchors(responses, labels)
    controls = match_controls(positions, labels, classes, lambda offset: is_eligible)
    pairs = pd.concat([positions.assign(control=False), controls.assign(control=True)])
    return pairs.reset_index(names="pair").astype({"pair": np.int64})


def compute_pair_differences(positions: pd.DataFrame, values: pd.Series) -> pd.DataFrame:
    """Return each position's `response`, and its `value` minus its control's.

    `positions` is from `add_event_free_controls`, and `values` has its index. A pair that lacks
    either value is omitted.
    """
    table = positions.assign(value=values.astype(float)).set_index("pair")
    cases, controls = table[~table["control"]], table[table["control"]]
    differences = cases["value"] - controls["value"].reindex(cases.index)
    return cases[["response"]].assign(value=differences).dropna()


def select_inside_response(diagonals: pd.DataFrame, category: str) -> pd.DataFrame:
    """Return the `diagonals` of `category` whose target lies inside the response."""
    return diagonals[(diagonals["category"] == category) & ~diagonals["past_end"]]


def select_exclusive_diagonals(
    diagonals: pd.DataFrame, other_diagonals: pd.DataFrame, within: int
) -> pd.DataFrame:
    """Return the `diagonals` whose target is over `within` from all those of `other_diagonals`."""
    targets = diagonals.assign(position=diagonals["target"])
    return diagonals[~mask_targeted_events(targets, other_diagonals, within)]
