"""Checking during a replay that the loaded model is the one that generated the tokens."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from hedgelens.backend.capture_targets import CaptureTarget
from hedgelens.backend.requests import Output, Request
from hedgelens.errors import HedgelensError
from hedgelens.progress import log_message

# Rounding moves a logit by a few tenths between batches and machines, and a wrong token is many
# below the top. In a mixture of experts, rounding can select another expert, so a small fraction
# of outliers is tolerated.
_OUTLIER_LOGIT_GAP = 2.5
_MAX_RESPONSE_OUTLIER_FRACTION = 0.1
_MAX_SHARD_OUTLIER_FRACTION = 0.02


class _HashMismatchError(Exception):
    pass


def capture_if_hashes_match(
    capture_shard: Callable[..., object],
    stored_hashes: Sequence[Mapping[int, str]],
    targets: Sequence[CaptureTarget],
) -> bool:
    """Replay a shard without logits, and publish it only if its activations are bit-identical.

    `stored_hashes` has each sequence's activation hashes by layer. Returns whether it published.
    """
    if not stored_hashes:
        return False
    hashed_layers = set.intersection(*map(set, stored_hashes))
    if not hashed_layers:
        return False
    highest_layer = max((target for target in targets if isinstance(target, int)), default=0)
    computed_layers = [layer for layer in hashed_layers if layer <= highest_layer]
    checked_layer = max(computed_layers, default=min(hashed_layers))

    def compare_hashes(outputs: Sequence[Output]) -> dict[str, Any]:
        for expected, output in zip(stored_hashes, outputs, strict=True):
            if output.activation_hashes[checked_layer] != expected[checked_layer]:
                raise _HashMismatchError
        return {"replay": {"same_bytes_at_layer": checked_layer}}

    try:
        capture_shard(compare_hashes, needs_logits=False, hashed_layers=[checked_layer])
    except _HashMismatchError:
        log_message(
            f"Replay: the activations of layer {checked_layer} differ from those of the exact "
            "run, so it starts again with logits."
        )
        return False
    return True


def audit_greedy_replay(requests: Sequence[Request], outputs: Sequence[Output]) -> dict[str, Any]:
    """Return the manifest's `replay` field, or raise if many tokens are far below the top logit."""
    for request, output in zip(requests, outputs, strict=True):
        description = f"response to prompt {request.name}"
        _check_outliers(np.array(output.logit_gap), _MAX_RESPONSE_OUTLIER_FRACTION, description)
    logit_gaps = np.concatenate([output.logit_gap for output in outputs])
    _check_outliers(logit_gaps, _MAX_SHARD_OUTLIER_FRACTION, "responses")
    non_top_count, largest_gap = int((logit_gaps > 0).sum()), float(logit_gaps.max(initial=0))
    if non_top_count:
        log_message(
            f"Replay: {non_top_count} of {len(logit_gaps)} stored tokens are not the top choice "
            f"here, by at most {largest_gap:.2f} logits."
        )
    return {"replay": {"tokens": len(logit_gaps), "not_top": non_top_count, "largest": largest_gap}}


def _check_outliers(logit_gaps: np.ndarray, max_fraction: float, description: str) -> None:
    outlier_count = int((logit_gaps > _OUTLIER_LOGIT_GAP).sum())
    if outlier_count > max(max_fraction * len(logit_gaps), 1):
        raise HedgelensError(
            f"Replay stopped: {outlier_count} of the {len(logit_gaps)} tokens of the greedy "
            f"{description} are over {_OUTLIER_LOGIT_GAP} logits below the top, so this model did "
            "not generate them."
        )
