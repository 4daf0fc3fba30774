import numpy as np
import pytest

from hedgelens.backend.decoder import decode_requests
from hedgelens.backend.exactness import has_exact_kernels
from hedgelens.backend.requests import Request

LAYERS = [0, 1, 2]
requires_exact_kernels = pytest.mark.skipif(
    not has_exact_kernels(), reason="this build has no exact kernels"
)


def decode_in_order(
    model, requests, layers=(), *, target_token_ids=None, stop_layer=None, max_slot_count=None
):
    """Return the outputs of `decode_requests` in request order."""
    outputs = decode_requests(
        model,
        requests,
        layers,
        target_token_ids=target_token_ids,
        stop_layer=stop_layer,
        max_slot_count=max_slot_count,
    )
    return sorted(outputs, key=lambda output: output.index)


def compute_min_cosine(actual, expected):
    assert actual.shape == expected.shape
    norms = np.linalg.norm(actual, axis=-1) * np.linalg.norm(expected, axis=-1)
    return ((actual * expected).sum(axis=-1) / norms).min()


def sample_token_ids(count, seed=0):
    return np.random.default_rng(seed).integers(0, 256, count).tolist()


def assert_matches_unbatched(model, requests, outputs):
    for request, output in zip(requests, outputs, strict=True):
        if output.tokens:
            [unbatched] = decode_in_order(
                model, [Request("replay", request.prompt, forced_tokens=output.tokens)], LAYERS
            )
            for layer in LAYERS:
                assert (
                    compute_min_cosine(output.activations[layer], unbatched.activations[layer])
                    > 0.9999
                )
            if request.temperature == 0:
                assert max(unbatched.logit_gap[len(request.forced_tokens) :]) < 0.02
