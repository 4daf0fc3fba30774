"""The reference implementation of the exact arithmetic. `native/` must match it bit for bit.

Values are float32 unless stated otherwise. Each operation is rounded once, in the order written.
The row-wise operations have the names of their ggml functions.
"""

import math

import numpy as np
from numpy import float32

LANE_COUNT = 16


def fused_multiply_add(a, b, c):
    """Return a * b + c with one rounding. Rounding to odd in float64 avoids double rounding."""
    product, c = np.broadcast_arrays(np.float64(a) * np.float64(b), np.float64(c))
    total = product + c
    from_c = total - product
    error = (product - (total - from_c)) + (c - from_c)
    is_even = total.view(np.int64) & 1 == 0
    odd = np.nextafter(total, np.copysign(np.inf, error))
    return np.where((error != 0) & is_even, odd, total).astype(float32)


def split_into_lanes(x):
    """Split the zero-padded last axis, giving shape `(chunk_count, ..., LANE_COUNT)`."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % LANE_COUNT)])
    return np.moveaxis(padded.reshape(*x.shape[:-1], -1, LANE_COUNT), -2, 0)


def reduce_lanes(lanes):
    while (half := lanes.shape[-1] // 2) > 0:
        lanes = lanes[..., :half] + lanes[..., half:]
    return lanes[..., 0]


def sum_last_axis(x):
    return reduce_lanes(sum(split_into_lanes(x), float32(0)))


def compute_exp(x):
    clamped = np.clip(x, float32(-65), float32(88))
    n = np.rint(clamped * float32(1.442695))
    r = clamped - n * float32(0.693359375) + n * float32(2.1219444e-4)
    high_terms = r * (float32(1) / 120) + float32(1) / 24 + r * r * (float32(1) / 720)
    series = 1 + (r + r * r * (r * (float32(1) / 6) + float32(0.5) + r * r * high_terms))
    return np.where(x < -64, float32(0), np.ldexp(series, n.astype(int)))


def compute_log(x):
    """Return the natural compute_log of `x`, in float64."""
    mantissa, exponent = math.frexp(x)
    z, series = (2 * mantissa - 1) / (2 * mantissa + 1), 0
    for k in range(35, 0, -2):
        series = series * (z * z) + 1 / k
    return (exponent - 1) * 0.6931471805599453 + 2 * z * series


def silu(x):
    return x / (1 + compute_exp(-x))


def gelu(x):
    return x / (1 + compute_exp(float32(-1.5957692) * x * (1 + float32(0.044715) * x * x)))


def tanh(x):
    return 1 - 2 / (compute_exp(x + x) + 1)


def rms_norm(x, epsilon):
    return (
        x * (1 / np.sqrt(sum_last_axis(x * x) / float32(x.shape[-1]) + float32(epsilon)))[..., None]
    )


def norm(x, epsilon):
    return rms_norm(x - (sum_last_axis(x) / float32(x.shape[-1]))[..., None], epsilon)


def soft_max(x):
    weights = compute_exp(x - x.max(axis=-1, keepdims=True))
    return weights / sum_last_axis(weights)[..., None]


def compute_float_matmul(weights, x):
    return sum_last_axis(x[:, None] * weights.astype(float32))


def compute_q8_matmul(quants, scales, x):
    """`quants` is [outputs, blocks, 32], `scales` [outputs, blocks], and `x` [rows, inputs]."""
    blocks = x.reshape(len(x), -1, 32)
    magnitude = np.abs(blocks).max(axis=-1)
    factor = np.divide(127, magnitude, np.zeros_like(magnitude), where=magnitude > float32(1e-20))
    rounded = np.rint(blocks * factor[..., None]).astype(int)
    result = np.zeros((len(x), len(quants)), float32)
    for block in range(blocks.shape[1]):
        sums = (rounded[:, block] @ quants[:, block].astype(int).T).astype(float32)
        result = fused_multiply_add(
            sums, scales[:, block].astype(float32) * (magnitude[:, [block]] / 127), result
        )
    return result


def compute_rope(x, positions, base, divisors, is_neox):
    """`x` is [tokens, heads, width]. Angles are in float64."""
    pairs = len(divisors)
    exponent, ratio = -compute_log(base) / pairs, 1
    for k in range(24, 0, -1):
        ratio = ratio * exponent / k + 1
    frequencies = np.cumprod([1 / 6.283185307179586, *[ratio] * (pairs - 1)])
    turns = positions[:, None, None] * (frequencies / divisors)
    half = (turns - np.rint(turns)) * 3.141592653589793
    cosine = sine = 1
    for k in range(16, 0, -2):
        cosine = 1 - cosine * (half * half) * (1 / (k * (k - 1)))
        sine = 1 - sine * (half * half) * (1 / (k * (k + 1)))
    sine = sine * half
    cosine, sine = (
        (cosine * cosine - sine * sine).astype(float32),
        (2 * sine * cosine).astype(float32),
    )
    first = np.arange(pairs) * (1 if is_neox else 2)
    second, rotated = first + (pairs if is_neox else 1), x.copy()
    rotated[..., first] = x[..., first] * cosine - x[..., second] * sine
    rotated[..., second] = x[..., first] * sine + x[..., second] * cosine
    return rotated


def compute_attention(query, keys, values, scale, softcap, biases):
    """Return one head's output for one query, given its unmasked float16 cells by position."""
    lanes = np.zeros((len(keys), LANE_COUNT), float32)
    for q, k in zip(split_into_lanes(query), split_into_lanes(keys), strict=True):
        lanes = fused_multiply_add(q, k, lanes)
    scores = reduce_lanes(lanes) * float32(scale)
    if softcap:
        scores = tanh(scores / float32(softcap)) * float32(softcap)
    scores = scores + biases.astype(float32)
    weights, result = compute_exp(scores - scores.max()), np.zeros(values.shape[1], float32)
    for weight, value in zip(weights, values, strict=True):
        result = fused_multiply_add(weight, value, result)
    return result / sum_last_axis(weights)


def accumulate_weights(logits, temperature):
    """Return the token weights, their float64 cumulative sums by block of 256, and the entropy."""
    exponents = (logits - logits.max()) * float32(1 / temperature)
    weights = compute_exp(exponents)
    moments = weights * np.where(weights > 0, exponents, 0)
    starts = range(0, len(logits), 256)
    cumulative_weights, moment = (
        np.cumsum([sum_last_axis(values[start : start + 256]) for start in starts], dtype=float)
        for values in (weights, moments)
    )
    return (
        weights,
        cumulative_weights,
        float32(compute_log(cumulative_weights[-1]) - moment[-1] / cumulative_weights[-1]),
    )


def sample_token(logits, temperature, quantile):
    weights, cumulative_weights, _ = accumulate_weights(logits, temperature)
    target = quantile * cumulative_weights[-1]
    block = int((cumulative_weights <= target).sum())
    running_total = cumulative_weights[block - 1] if block else 0.0
    sampled_token = None
    for token in range(256 * block, min(256 * block + 256, len(logits))):
        if running_total <= target and weights[token] > 0:
            running_total, sampled_token = running_total + float(weights[token]), token
    return sampled_token
