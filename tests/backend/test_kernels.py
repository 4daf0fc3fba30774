"""The kernels must match `arithmetic` bit for bit, and `arithmetic` must be close to float64."""

from ctypes import c_int, c_int64
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from scipy import special, stats

from hedgelens.backend.sampling import Distribution
from tests.backend import arithmetic, ggml
from tests.backend.helpers import requires_exact_kernels


@pytest.fixture
def graph():
    graph = ggml.Graph()
    yield graph
    graph.free()


def sample_normal(*shape, scale=1):
    return (np.random.default_rng(shape).normal(size=shape) * scale).astype(np.float32)


def assert_same_bits(actual, expected):
    assert expected.dtype == np.float32
    np.testing.assert_array_equal(actual.view(np.int32), expected.ravel().view(np.int32))


def sample_q8_weights(*shape, extreme=False):
    packed = gguf.quantize(sample_normal(*shape), gguf.GGMLQuantizationType.Q8_0)
    blocks = packed.reshape(*shape[:-1], -1, 34)
    quants = blocks[..., 2:].view(np.int8)
    if extreme:  # where 16-bit sums would saturate
        quants[:] = np.where(quants < 0, -128, 127)
    return packed, quants, blocks[..., :2].view(np.float16)[..., 0]


@requires_exact_kernels
@pytest.mark.parametrize(
    ("output_count", "input_count"), [(1, 32), (48, 96), (81, 544), (272, 1120)]
)
@pytest.mark.parametrize("extreme", [False, True])
def test_q8_matmul_at_any_batch_size(graph, output_count, input_count, extreme):
    packed, quants, scales = sample_q8_weights(output_count, input_count, extreme=extreme)
    x = np.sign(sample_normal(263, input_count)) if extreme else sample_normal(263, input_count)
    x[2, :32], x[3] = 0, x[3] * 1e-25
    expected = arithmetic.compute_q8_matmul(quants, scales, x)
    float64_result = x @ (quants * scales[..., None].astype(float)).reshape(output_count, -1).T
    np.testing.assert_allclose(expected, float64_result, atol=0.02 * np.abs(float64_result).max())
    weights = graph.create_tensor(
        ggml.Q8_0, packed, (output_count, input_count), ggml.find_exact_buffer_type()
    )
    for rows in (*range(1, 15), 130, 263):
        actual = graph.compute_operation(
            "mul_mat", weights, graph.create_tensor(ggml.F32, x[:rows]), thread_count=rows % 2 + 1
        )
        assert_same_bits(actual, expected[:rows])


@requires_exact_kernels
@pytest.mark.parametrize(("token_count", "inputs_per_token"), [(1, 1), (5, 2), (70, 1)])
def test_q8_matmul_with_experts(graph, token_count, inputs_per_token):
    (packed, quants, scales), x = (
        sample_q8_weights(5, 40, 64),
        sample_normal(token_count, inputs_per_token, 64),
    )
    expert_ids = np.argsort(sample_normal(token_count, 5))[:, :2].astype(np.int32)
    expected = [
        arithmetic.compute_q8_matmul(
            quants[expert], scales[expert], x[token, [slot % inputs_per_token]]
        )
        for (token, slot), expert in np.ndenumerate(expert_ids)
    ]
    weights = graph.create_tensor(ggml.Q8_0, packed, (5, 40, 64), ggml.find_exact_buffer_type())
    operands = graph.create_tensor(ggml.F32, x), graph.create_tensor(ggml.I32, expert_ids)
    assert_same_bits(
        graph.compute_operation("mul_mat_id", weights, *operands, thread_count=3),
        np.array(expected),
    )


@requires_exact_kernels
def test_float_matmul(graph):
    weights, x = sample_normal(7, 40).astype(np.float16), sample_normal(5, 40)
    tensors = graph.create_tensor(ggml.F16, weights), graph.create_tensor(ggml.F32, x)
    assert_same_bits(
        graph.compute_operation("mul_mat", *tensors, thread_count=2),
        arithmetic.compute_float_matmul(weights, x),
    )


ROW_OPERATIONS = {
    "silu": lambda x: x * special.expit(x),
    "gelu": lambda x: x / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (x + 0.044715 * x**3))),
    "tanh": np.tanh,
    "soft_max": lambda x: special.softmax(x, axis=-1),
    "rms_norm": lambda x, epsilon: x / np.sqrt((x**2).mean(-1, keepdims=True) + epsilon),
    "norm": lambda x, epsilon: (
        (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
    ),
}


@requires_exact_kernels
@pytest.mark.parametrize("name", ROW_OPERATIONS)
@pytest.mark.parametrize(("width", "scale"), [(4, 1), (64, 30), (203, 3)])
def test_row_operations(graph, name, width, scale):
    x = sample_normal(9, width, scale=scale)
    options = [1e-5] if name.endswith("norm") else []
    expected = getattr(arithmetic, name)(x, *options)
    np.testing.assert_allclose(
        expected, ROW_OPERATIONS[name](x.astype(float), *options), 2e-5, 1e-6
    )
    assert_same_bits(
        graph.compute_operation(name, graph.create_tensor(ggml.F32, x), *options, thread_count=2),
        expected,
    )


@requires_exact_kernels
@pytest.mark.parametrize(
    ("name", "gate"), [("swiglu", arithmetic.silu), ("geglu", arithmetic.gelu)]
)
def test_gated_activations(graph, name, gate):
    x = sample_normal(3, 80, scale=4)
    halves = np.hsplit(x, 2)
    expected = gate(halves[0]) * halves[1]
    assert_same_bits(
        graph.compute_operation(name, graph.create_tensor(ggml.F32, x), thread_count=2), expected
    )
    split_tensors = (graph.create_tensor(ggml.F32, half) for half in halves)
    assert_same_bits(
        graph.compute_operation(f"{name}_split", *split_tensors, thread_count=2), expected
    )


@requires_exact_kernels
def test_argsort_is_stable(graph):
    x = sample_normal(3, 128).round()
    order = graph.compute_operation(
        "argsort", graph.create_tensor(ggml.F32, x), c_int(1), thread_count=2
    ).view(np.int32)
    assert order.tolist() == np.argsort(-x, stable=True).ravel().tolist()


@requires_exact_kernels
@pytest.mark.parametrize(
    ("width", "pair_count", "is_neox"), [(16, 8, False), (80, 32, True), (64, 32, False)]
)
def test_rope(graph, width, pair_count, is_neox):
    x, positions = sample_normal(5, 3, width), np.array([0, 1, 7, 300, 100_000], np.int32)
    divisors = 1 + np.abs(sample_normal(pair_count))
    expected = arithmetic.compute_rope(x, positions, 1e6, divisors, is_neox)
    angles = positions[:, None] / 1e6 ** (np.arange(pair_count) / pair_count) / divisors
    partner = x[:, 0, pair_count : 2 * pair_count] if is_neox else x[:, 0, 1::2]
    first = slice(pair_count) if is_neox else slice(0, None, 2)
    float64_result = x[:, 0, first] * np.cos(angles) - partner * np.sin(angles)
    np.testing.assert_allclose(expected[:, 0, first], float64_result, atol=1e-6)
    tensors = map(
        graph.create_tensor, (ggml.F32, ggml.I32, ggml.F32), (x, positions, divisors), strict=True
    )
    settings = *map(c_int, (2 * pair_count, 2 * is_neox, 0)), 1e6, 1.0, 0.0, 1.0, 32.0, 1.0
    assert_same_bits(
        graph.compute_operation("rope_ext", *tensors, *settings, thread_count=2), expected
    )


@requires_exact_kernels
@pytest.mark.parametrize(
    (
        "sequence_count",
        "query_count",
        "kv_head_count",
        "group_size",
        "key_width",
        "value_width",
        "cell_count",
        "softcap",
    ),
    [
        (7, 1, 5, 3, 64, 64, 131, 0.0),
        (1, 1, 1, 1, 16, 16, 1, 0.0),
        (3, 5, 2, 7, 80, 48, 65, 3.0),
        (1, 20, 3, 2, 32, 32, 200, 0.0),
        (2, 2, 1, 4, 128, 256, 64, 0.0),
    ],
)
def test_attention(
    graph,
    sequence_count,
    query_count,
    kv_head_count,
    group_size,
    key_width,
    value_width,
    cell_count,
    softcap,
):
    rng = np.random.default_rng(0)
    q = sample_normal(sequence_count, kv_head_count * group_size, query_count, key_width)
    k, v = (
        sample_normal(kv_head_count, 300 + w, w)[:, :300].astype(np.float16)
        for w in (key_width, value_width)
    )
    rows = rng.integers(0, 300, (sequence_count, cell_count), dtype=np.int32)
    rows[:, 1::9] = -1
    mask = rng.choice([0, -1, -np.inf], (sequence_count, 1, query_count, cell_count)).astype(
        np.float16
    )
    mask[..., 0] = 0
    mask = np.where(rows[:, None, None] < 0, np.float16(-np.inf), mask)

    expected = np.empty(
        (sequence_count, query_count, kv_head_count * group_size, value_width), np.float32
    )
    for sequence, query, head in np.ndindex(expected.shape[:3]):
        biases = mask[sequence, 0, query]
        is_visible = np.isfinite(biases)
        keys, values = (cache[head // group_size, rows[sequence, is_visible]] for cache in (k, v))
        query_vector = q[sequence, head, query]
        expected[sequence, query, head] = arithmetic.compute_attention(
            query_vector, keys, values, 0.2, softcap, biases[is_visible]
        )
        scores = 0.2 * keys.astype(float) @ query_vector
        weights = special.softmax(
            (softcap * np.tanh(scores / softcap) if softcap else scores) + biases[is_visible]
        )
        np.testing.assert_allclose(expected[sequence, query, head], weights @ values, atol=1e-5)

    tensor_types = (ggml.F32, ggml.F16, ggml.F16, ggml.F16, ggml.I32)
    arguments = (
        "flash_attn_ext_rows",
        *map(graph.create_tensor, tensor_types, (q, k, v, mask, rows), strict=True),
        0.2,
        0.0,
        softcap,
    )
    for thread_count in (1, 3):
        assert_same_bits(graph.compute_operation(*arguments, thread_count=thread_count), expected)


@pytest.mark.parametrize("size", [5, 256, 1003])
def test_distribution_scores_and_samples(size):
    logits = sample_normal(size, scale=4).round(1)
    logits[1], logits[-1] = -np.inf, logits.max()
    distribution = Distribution(logits)
    weights, cumulative_weights, entropy = arithmetic.accumulate_weights(logits, 1)
    assert (distribution.top_token, distribution.margin) == (
        logits.argmax(),
        np.diff(np.sort(logits))[-1],
    )
    assert (
        distribution.compute_entropy()
        == entropy
        == pytest.approx(stats.entropy(special.softmax(logits)), 1e-5)
    )
    log_total = arithmetic.compute_log(cumulative_weights[-1])
    assert distribution.compute_log_probability(2) == float(logits[2] - logits.max()) - log_total
    assert distribution.sum_probabilities((c_int64 * 3)(0, 1, 3)) == np.float32(
        weights[[0, 1, 3]].cumsum(dtype=float)[-1] / cumulative_weights[-1]
    )
    for quantile in [0, *np.random.default_rng(0).random(40), 1 - 2**-53]:
        sampled_token = distribution.sample_token(
            1.5, SimpleNamespace(random=lambda quantile=quantile: quantile)
        )
        assert sampled_token == arithmetic.sample_token(logits, 1.5, quantile) != 1
    assert distribution.sample_token(1e-300, np.random.default_rng(0)) in np.flatnonzero(
        logits == logits.max()
    )
    logits[3] = np.nan
    assert not Distribution(logits).is_finite
