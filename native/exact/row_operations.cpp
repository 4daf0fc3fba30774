// Row-wise operations: normalisation, activation functions, softmax, argsort, float matmul and RoPE.

#include "kernels.h"

#ifdef GGML_EXACT
#include <algorithm>
#include <numeric>
#include <vector>

namespace ggml::exact {

template <typename Callback>
INLINE void for_each_row(ComputeParams params, const ggml_tensor * node, Callback callback) {
    const Range thread_range = split_range(ggml_nrows(node), params->ith, params->nth);
    for (int64_t row = thread_range.start; row < thread_range.stop; row++) {
        callback(row);
    }
}

// `term` takes a start index and the remaining value count, and must return a zero-padded vector.
template <typename Term> INLINE float sum_terms(int64_t count, Term term) {
    lane_sums sums = {};
    for (int64_t start = 0; start < count; start += LANE_COUNT) {
        for (int vector_index = 0; vector_index < VECTORS_PER_SUM; vector_index++) {
            sums.vectors[vector_index] +=
                term(start + vector_index * VECTOR_WIDTH, count - start - vector_index * VECTOR_WIDTH);
        }
    }
    return reduce_sum(sums);
}

template <typename Term> INLINE void fill_row(float * row, int64_t count, Term term) {
    for (int64_t i = 0; i < count; i += VECTOR_WIDTH) {
        store_partial(row + i, count - i, term(i, count - i));
    }
}

bool compute_normalisation(ComputeParams params, const ggml_tensor * node, const ggml_tensor * gain,
                           ggml_tensor * result) {
    const ggml_tensor * input = node->src[0];
    const int64_t width = input->ne[0];
    if (!has_float_rows(input) || !has_float_rows(result) ||
        (gain && !(has_float_rows(gain) && gain->ne[0] == width))) {
        return false;
    }
    const float epsilon = ggml_get_op_params_f32(node, 0);
    for_each_row(params, node, [&](int64_t row) {
        const float * x = get_row(input, row);
        const float * gain_row = gain ? get_row(gain, row, node) : nullptr;
        const auto load_input = [&](int64_t i, int64_t remaining_count) {
            return load_partial(x + i, remaining_count, 0);
        };
        const float mean = node->op == GGML_OP_NORM ? sum_terms(width, load_input) / width : 0;
        const auto load_centred = [&](int64_t i, int64_t remaining_count) {
            return load_partial(x + i, remaining_count, mean) - mean;
        };
        const float sum_of_squares = sum_terms(width, [&](int64_t i, int64_t remaining_count) {
            return load_centred(i, remaining_count) * load_centred(i, remaining_count);
        });
        const float scale = 1 / __builtin_sqrtf(sum_of_squares / width + epsilon);
        fill_row(get_row(result, row), width, [&](int64_t i, int64_t remaining_count) {
            const float_vector y = load_centred(i, remaining_count) * scale;
            return gain_row ? y * load_partial(gain_row + i, remaining_count, 0) : y;
        });
    });
    return true;
}

// The offsets are within a row, because the gate and the linear input can be halves of one tensor.
template <typename Function>
static bool apply_activation(ComputeParams params, ggml_tensor * node, const ggml_tensor * linear_input,
                             size_t gate_offset, size_t linear_offset, Function function) {
    if (!has_float_rows(node) || !has_float_rows(node->src[0]) || (linear_input && !has_float_rows(linear_input))) {
        return false;
    }
    for_each_row(params, node, [&](int64_t row) {
        const float * x = get_row(node->src[0], row) + gate_offset;
        const float * linear_row = linear_input ? get_row(linear_input, row) + linear_offset : nullptr;
        fill_row(get_row(node, row), node->ne[0], [&](int64_t i, int64_t remaining_count) {
            const float_vector y = function(load_partial(x + i, remaining_count, 0));
            return linear_row ? y * load_partial(linear_row + i, remaining_count, 0) : y;
        });
    });
    return true;
}

bool compute_activation(ComputeParams params, ggml_tensor * node) {
    const auto silu = [](float_vector x) { return x / (1.0f + compute_exp(-x)); };
    const auto gelu = [](float_vector x) {
        return x / (1.0f + compute_exp(-1.5957692f * x * (1.0f + 0.044715f * x * x)));
    };
    const auto tanh = [](float_vector x) { return compute_tanh(x); };
    if (node->op == GGML_OP_UNARY) {
        switch (ggml_get_unary_op(node)) {
        case GGML_UNARY_OP_SILU: return apply_activation(params, node, nullptr, 0, 0, silu);
        case GGML_UNARY_OP_GELU: return apply_activation(params, node, nullptr, 0, 0, gelu);
        case GGML_UNARY_OP_TANH: return apply_activation(params, node, nullptr, 0, 0, tanh);
        default: return false;
        }
    }
    const ggml_tensor * linear_input = node->src[1] ? node->src[1] : node->src[0];
    const size_t half_width = node->src[1] ? 0 : node->ne[0];
    const size_t gate_offset = ggml_get_op_params_i32(node, 1) ? half_width : 0;
    switch (ggml_get_glu_op(node)) {
    case GGML_GLU_OP_SWIGLU:
        return apply_activation(params, node, linear_input, gate_offset, half_width - gate_offset, silu);
    case GGML_GLU_OP_GEGLU:
        return apply_activation(params, node, linear_input, gate_offset, half_width - gate_offset, gelu);
    default: return false;
    }
}

// Ignores NaN, which still propagates through its own softmax weight.
INLINE float find_maximum(const float * x, int64_t count) {
    union {
        float_vector vector;
        __m128 quarters[VECTOR_WIDTH / 4];
    } maximum = { splat(-INFINITY) };
    float_vector running_maximum = maximum.vector;
    for (int64_t i = 0; i < count; i += VECTOR_WIDTH) {
        running_maximum = INTRINSIC(max_ps)(load_partial(x + i, count - i, -INFINITY), running_maximum);
    }
    maximum.vector = running_maximum;
    __m128 y = maximum.quarters[0];
    UNROLLED for (int i = 1; i < VECTOR_WIDTH / 4; i++) {
        y = _mm_max_ps(y, maximum.quarters[i]);
    }
    return std::max(std::max(y[0], y[1]), std::max(y[2], y[3]));
}

float exponentiate_scores(float * scores, int64_t count) {
    const float maximum = find_maximum(scores, count);
    return sum_terms(count, [&](int64_t i, int64_t remaining_count) {
        const float_vector weights = compute_exp(load_partial(scores + i, remaining_count, -INFINITY) - maximum);
        store_partial(scores + i, remaining_count, weights);
        return weights;
    });
}

bool compute_softmax(ComputeParams params, ggml_tensor * node) {
    if (node->src[1] || node->src[2] || ggml_get_op_params_f32(node, 0) != 1 || !has_float_rows(node->src[0])) {
        return false;
    }
    for_each_row(params, node, [&](int64_t row) {
        float * y = get_row(node, row);
        memmove(y, get_row(node->src[0], row), node->ne[0] * sizeof(float));
        const float total = exponentiate_scores(y, node->ne[0]);
        fill_row(y, node->ne[0],
                 [&](int64_t i, int64_t remaining_count) { return load_partial(y + i, remaining_count, 0) / total; });
    });
    return true;
}

// The sort is stable, because the order of ties in std::sort is implementation-defined.
bool compute_argsort(ComputeParams params, ggml_tensor * node) {
    if (ggml_get_op_params_i32(node, 0) != GGML_SORT_ORDER_DESC || !has_float_rows(node->src[0])) {
        return false;
    }
    for_each_row(params, node, [&](int64_t row) {
        const float * x = get_row(node->src[0], row);
        int32_t * order = (int32_t *) get_row(node, row);
        std::iota(order, order + node->ne[0], 0);
        std::stable_sort(order, order + node->ne[0], [&](int32_t a, int32_t b) { return x[a] > x[b]; });
    });
    return true;
}

// Covers only the matrices that a Q8_0 file leaves unquantised. Upstream is faster for a float model.
bool compute_float_matmul(ComputeParams params, ggml_tensor * node) {
    const ggml_tensor * weights = node->src[0], * input = node->src[1];
    const int64_t width = weights->ne[0];
    const bool is_float =
        weights->type == GGML_TYPE_F32 || weights->type == GGML_TYPE_F16 || weights->type == GGML_TYPE_BF16;
    const bool is_unquantised_in_q8 =
        width % 32 || strstr(weights->name, "ffn_gate_inp") || strstr(weights->name, "per_layer_model_proj");
    if (!is_float || !is_unquantised_in_q8 || ggml_n_dims(weights) > 2 || !ggml_is_contiguous(weights) ||
        !has_float_rows(input)) {
        return false;
    }
    std::vector<float> converted_weights(width);
    const Range thread_range = split_range(weights->ne[1], params->ith, params->nth);
    for (int64_t column = thread_range.start; column < thread_range.stop; column++) {
        const float * w = get_row(weights, column);
        if (weights->type != GGML_TYPE_F32) {
            ggml_get_type_traits(weights->type)->to_float(w, converted_weights.data(), width);
            w = converted_weights.data();
        }
        for (int64_t row = 0; row < ggml_nrows(input); row++) {
            const float * x = get_row(input, row);
            get_row(node, row)[column] = sum_terms(width, [&](int64_t i, int64_t remaining_count) {
                return load_partial(w + i, remaining_count, 0) * load_partial(x + i, remaining_count, 0);
            });
        }
    }
    return true;
}

// Returns exp(x) for `x` from about -2 to 2.
static double compute_small_exp(double x) {
    double series = 1;
    for (int k = 24; k > 0; k--) {
        series = series * x / k + 1;
    }
    return series;
}

static void compute_cosines_and_sines(double position, const double * turns_per_token, int pair_count, float * cosines,
                                      float * sines) {
    constexpr double rounding_constant = 6755399441055744.0;
    for (int i = 0; i < pair_count; i++) {
        const double turns = position * turns_per_token[i];
        const double half_angle = (turns - (turns + rounding_constant - rounding_constant)) * 3.141592653589793;
        double cosine = 1, sine = 1;
        UNROLLED for (int k = 16; k > 0; k -= 2) {
            cosine = 1 - cosine * (half_angle * half_angle) * (1.0 / (k * (k - 1)));
            sine = 1 - sine * (half_angle * half_angle) * (1.0 / (k * (k + 1)));
        }
        sine *= half_angle;
        cosines[i] = (float) (cosine * cosine - sine * sine);
        sines[i] = (float) (2 * sine * cosine);
    }
}

template <int Stride>
INLINE void rotate_pairs(const float * x, float * y, int pair_count, const float * cosines, const float * sines) {
    const int partner_offset = Stride == 1 ? pair_count : 1;
    for (int i = 0; i < pair_count; i++) {
        const float a = x[Stride * i], b = x[Stride * i + partner_offset];
        y[Stride * i] = a * cosines[i] - b * sines[i];
        y[Stride * i + partner_offset] = a * sines[i] + b * cosines[i];
    }
}

bool compute_rope(ComputeParams params, ggml_tensor * node) {
    constexpr int max_pair_count = 512;
    const ggml_tensor * input = node->src[0], * divisors = node->src[2];
    const int pair_count = ggml_get_op_params_i32(node, 1) / 2, mode = ggml_get_op_params_i32(node, 2);
    const float base = ggml_get_op_params_f32(node, 5), scale = ggml_get_op_params_f32(node, 6);
    const bool is_yarn = ggml_get_op_params_f32(node, 7) != 0 || ggml_get_op_params_f32(node, 8) != 1;
    const bool is_offset = ggml_get_op_params_i32(node, 15) != 0;
    if ((mode != GGML_ROPE_TYPE_NORMAL && mode != GGML_ROPE_TYPE_NEOX) || is_yarn || is_offset || pair_count < 8 ||
        pair_count > max_pair_count || !has_float_rows(input) || node->ne[3] != 1) {
        return false;
    }
    double turns_per_token[max_pair_count], frequency = scale / 6.283185307179586;
    const double ratio = compute_small_exp(-compute_log(base) / pair_count);
    for (int i = 0; i < pair_count; i++, frequency *= ratio) {
        turns_per_token[i] = divisors ? frequency / ((const float *) divisors->data)[i] : frequency;
    }
    const Range thread_range = split_range(node->ne[2], params->ith, params->nth);
    for (int64_t token = thread_range.start; token < thread_range.stop; token++) {
        float cosines[max_pair_count], sines[max_pair_count];
        compute_cosines_and_sines(((const int32_t *) node->src[1]->data)[token], turns_per_token, pair_count, cosines,
                                  sines);
        for (int64_t head = 0; head < node->ne[1]; head++) {
            const float * x = (const float *) ((const char *) input->data + token * input->nb[2] + head * input->nb[1]);
            float * y = (float *) ((char *) node->data + token * node->nb[2] + head * node->nb[1]);
            if (mode == GGML_ROPE_TYPE_NEOX) {
                rotate_pairs<1>(x, y, pair_count, cosines, sines);
            } else {
                rotate_pairs<2>(x, y, pair_count, cosines, sines);
            }
            if (node->ne[0] > 2 * pair_count) {
                memmove(y + 2 * pair_count, x + 2 * pair_count, (node->ne[0] - 2 * pair_count) * sizeof(float));
            }
        }
    }
    return true;
}

}  // namespace ggml::exact
#endif
