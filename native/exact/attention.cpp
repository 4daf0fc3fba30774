// Attention, one query at a time, over its unmasked KV cells in position order.
//
// A sequence's cells are scattered over the KV cache, and each stores all heads contiguously. All heads
// therefore process one block of 16 cells while the next block is prefetched.

#include "kernels.h"

#ifdef GGML_EXACT
#include <algorithm>
#include <vector>

namespace ggml::exact {

constexpr int CELLS_PER_BLOCK = 16;
constexpr int MAX_GROUP_SIZE = VECTOR_WIDTH == 16 ? 4 : 3;  // query heads per float16 conversion of a KV head

// These four steps reduce 16 sums at once, pairwise, in the same order as `reduce_sum`.
INLINE lane_sums reduce_to_eight(const lane_sums & a, const lane_sums & b) {
#if VECTOR_WIDTH == 16
    return { { _mm512_shuffle_f32x4(a.vectors[0], b.vectors[0], 0x44) +
               _mm512_shuffle_f32x4(a.vectors[0], b.vectors[0], 0xEE) } };
#else
    return { { a.vectors[0] + a.vectors[1], b.vectors[0] + b.vectors[1] } };
#endif
}

INLINE lane_sums reduce_to_four(const lane_sums & a, const lane_sums & b) {
#if VECTOR_WIDTH == 16
    return { { _mm512_shuffle_f32x4(a.vectors[0], b.vectors[0], 0x88) +
               _mm512_shuffle_f32x4(a.vectors[0], b.vectors[0], 0xDD) } };
#else
    const auto add_halves = [](const lane_sums & x) {
        return _mm256_permute2f128_ps(x.vectors[0], x.vectors[1], 0x20) +
               _mm256_permute2f128_ps(x.vectors[0], x.vectors[1], 0x31);
    };
    return { { add_halves(a), add_halves(b) } };
#endif
}

INLINE float_vector reduce_to_two(float_vector a, float_vector b) {
    return INTRINSIC(shuffle_ps)(a, b, 0x44) + INTRINSIC(shuffle_ps)(a, b, 0xEE);
}

INLINE float_vector reduce_to_one(float_vector a, float_vector b) {
    return INTRINSIC(shuffle_ps)(a, b, 0x88) + INTRINSIC(shuffle_ps)(a, b, 0xDD);
}

// One head's slice of the keys or the values.
struct KvHead {
    const char * data;
    const size_t * cell_offsets;  // byte offsets, padded with two extra blocks
    int64_t width;

    const ggml_fp16_t * operator[](int64_t cell) const { return (const ggml_fp16_t *) (data + cell_offsets[cell]); }

    void prefetch_next_block(int64_t cell, int64_t offset) const {
        _mm_prefetch((const char *) ((*this)[cell + CELLS_PER_BLOCK] + offset), _MM_HINT_T1);
    }
};

template <int GroupSize, int FixedWidth>
static void compute_scores(const KvHead keys, int64_t first_cell, const float * queries, size_t query_stride,
                           float * scores, size_t stride) {
    const int64_t width = FixedWidth ? FixedWidth : keys.width;
    lane_sums four_lane_sums[GroupSize][4];
    for (int cell_offset = 0; cell_offset < 4; cell_offset++) {
        lane_sums eight_lane_sums[GroupSize][2];
        UNROLLED for (int pair = 0; pair < 2; pair++) {
            const int64_t cell = first_cell + cell_offset + 8 * pair;
            const ggml_fp16_t * key_a = keys[cell], * key_b = keys[cell + 4];
            lane_sums sums[GroupSize][2] = {};
            _Pragma("GCC unroll 4") for (int64_t start = 0; start < width; start += LANE_COUNT) {
                if (start % 32 == 0) {
                    keys.prefetch_next_block(cell, start);
                    keys.prefetch_next_block(cell + 4, start);
                }
                UNROLLED for (int vector_index = 0; vector_index < VECTORS_PER_SUM; vector_index++) {
                    const int64_t i = start + vector_index * VECTOR_WIDTH;
                    const float_vector values_a = load_float16(key_a + i);
                    const float_vector values_b = load_float16(key_b + i);
                    UNROLLED for (int g = 0; g < GroupSize; g++) {
                        const float_vector query = load_vector(queries + g * query_stride + i);
                        sums[g][0].vectors[vector_index] =
                            multiply_add(query, values_a, sums[g][0].vectors[vector_index]);
                        sums[g][1].vectors[vector_index] =
                            multiply_add(query, values_b, sums[g][1].vectors[vector_index]);
                    }
                }
            }
            UNROLLED for (int g = 0; g < GroupSize; g++) {
                eight_lane_sums[g][pair] = reduce_to_eight(sums[g][0], sums[g][1]);
            }
        }
        UNROLLED for (int g = 0; g < GroupSize; g++) {
            four_lane_sums[g][cell_offset] = reduce_to_four(eight_lane_sums[g][0], eight_lane_sums[g][1]);
        }
    }
    UNROLLED for (int g = 0; g < GroupSize; g++) {
        UNROLLED for (int vector_index = 0; vector_index < VECTORS_PER_SUM; vector_index++) {
            const auto reduce_pair = [&](int cell_offset) {
                return reduce_to_two(four_lane_sums[g][cell_offset].vectors[vector_index],
                                     four_lane_sums[g][cell_offset + 1].vectors[vector_index]);
            };
            store_vector(scores + g * stride + first_cell + vector_index * VECTOR_WIDTH,
                         reduce_to_one(reduce_pair(0), reduce_pair(2)));
        }
    }
}

// Adds the weighted values of `cells` to `results`, VectorCount vectors of each head at a time.
template <int GroupSize, int VectorCount>
static void accumulate_values(const KvHead values, Range cells, const float * weights, size_t stride, float * results) {
    for (int64_t start = 0; start < values.width; start += VectorCount * VECTOR_WIDTH) {
        float_vector sums[GroupSize][VectorCount];
        UNROLLED for (int i = 0; i < GroupSize * VectorCount; i++) {
            sums[i / VectorCount][i % VectorCount] =
                load_vector(results + i / VectorCount * values.width + start + i % VectorCount * VECTOR_WIDTH);
        }
        for (int64_t cell = cells.start; cell < cells.stop; cell++) {
            const ggml_fp16_t * row = values[cell] + start;
            UNROLLED for (int n = 0; n < VectorCount; n++) {
                if (n * VECTOR_WIDTH % 32 == 0) {
                    values.prefetch_next_block(cell, start + n * VECTOR_WIDTH);
                }
                const float_vector value = load_float16(row + n * VECTOR_WIDTH);
                UNROLLED for (int g = 0; g < GroupSize; g++) {
                    sums[g][n] = multiply_add(splat(weights[g * stride + cell]), value, sums[g][n]);
                }
            }
        }
        UNROLLED for (int i = 0; i < GroupSize * VectorCount; i++) {
            store_vector(results + i / VectorCount * values.width + start + i % VectorCount * VECTOR_WIDTH,
                         sums[i / VectorCount][i % VectorCount]);
        }
    }
}

// Calls `callback` for each group of up to MAX_GROUP_SIZE query heads that share a KV head. The group
// size is passed as a compile-time constant.
template <typename Callback>
INLINE void for_each_head_group(Range heads, int64_t heads_per_kv_head, Callback callback) {
    int64_t kv_head = heads.start / heads_per_kv_head;
    for (int64_t head = heads.start; head < heads.stop;) {
        kv_head += head == (kv_head + 1) * heads_per_kv_head;
        const int64_t count =
            std::min<int64_t>(MAX_GROUP_SIZE, std::min(heads.stop, (kv_head + 1) * heads_per_kv_head) - head);
        switch (count) {
        case 1: callback(head, kv_head, std::integral_constant<int, 1>()); break;
        case 2: callback(head, kv_head, std::integral_constant<int, 2>()); break;
        case 3: callback(head, kv_head, std::integral_constant<int, 3>()); break;
        default: callback(head, kv_head, std::integral_constant<int, MAX_GROUP_SIZE>());
        }
        head += count;
    }
}

// The cells that one query attends to, and scratch buffers for its scores.
struct VisibleCells {
    std::vector<size_t> key_offsets, value_offsets;
    std::vector<float> biases, scores, totals;
    int64_t count;

    void collect(const ggml_tensor * node, int64_t query, int64_t slice) {
        const ggml_tensor * mask = node->src[3], * cell_list = node->src[5];
        const int64_t column_count = cell_list ? cell_list->ne[0] : node->src[1]->ne[1];
        const auto * masks =
            (const ggml_fp16_t *) ((const char *) mask->data + query * mask->nb[1] + slice % mask->ne[3] * mask->nb[3]);
        const auto * cell_indices =
            cell_list ? (const int32_t *) ((const char *) cell_list->data + slice * cell_list->nb[1]) : nullptr;
        key_offsets.resize(column_count + 2 * CELLS_PER_BLOCK);
        value_offsets.resize(column_count + 2 * CELLS_PER_BLOCK);
        biases.resize(column_count + CELLS_PER_BLOCK);
        const size_t key_stride = node->src[1]->nb[1], value_stride = node->src[2]->nb[1];
        int64_t visible_count = 0;
        for (int64_t start = 0; start < column_count; start += 16) {
            for (uint32_t visible_bits = get_visible_mask(masks + start, column_count - start); visible_bits;
                 visible_bits &= visible_bits - 1) {
                const int64_t column = start + __builtin_ctz(visible_bits) / 2;
                const int64_t cell = cell_indices ? cell_indices[column] : column;
                key_offsets[visible_count] = cell * key_stride;
                value_offsets[visible_count] = cell * value_stride;
                biases[visible_count] = _cvtsh_ss(masks[column]);
                visible_count += cell >= 0;  // branchless: a padding cell is overwritten by the next one
            }
        }
        count = visible_count;
        std::fill_n(key_offsets.begin() + count, 2 * CELLS_PER_BLOCK, count ? key_offsets[count - 1] : 0);
        std::fill_n(value_offsets.begin() + count, 2 * CELLS_PER_BLOCK, count ? value_offsets[count - 1] : 0);
    }

    // Returns a mask with bit 2i set if cell i is unmasked, for up to 16 cells.
    static uint32_t get_visible_mask(const ggml_fp16_t * masks, int64_t count) {
        constexpr ggml_fp16_t negative_infinity = 0xFC00;
        ggml_fp16_t padded[16];
        if (count < 16) {
            std::fill(std::copy_n(masks, count, padded), padded + 16, negative_infinity);
            masks = padded;
        }
        const __m256i is_masked =
            _mm256_cmpeq_epi16(_mm256_loadu_si256((const __m256i *) masks), _mm256_set1_epi16(negative_infinity));
        return ~_mm256_movemask_epi8(is_masked) & 0x55555555;
    }
};

static void compute_query_attention(ggml_tensor * node, int64_t row, Range heads) {
    VisibleCells & visible_cells = get_thread_local<VisibleCells>();
    const ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2];
    const int64_t slice = row / q->ne[1], heads_per_kv_head = q->ne[2] / k->ne[2], width = v->ne[0];
    visible_cells.collect(node, row % q->ne[1], slice);
    const int64_t count = visible_cells.count, stride = GGML_PAD(count, CELLS_PER_BLOCK);
    visible_cells.scores.resize(std::max<size_t>(visible_cells.scores.size(), q->ne[2] * stride + CELLS_PER_BLOCK));
    visible_cells.totals.resize(q->ne[2]);
    float * scores = (float *) GGML_PAD((uintptr_t) visible_cells.scores.data(), 64);
    const auto * queries = (const float *) ((const char *) q->data + row % q->ne[1] * q->nb[1] + slice * q->nb[3]);
    const size_t query_stride = q->nb[2] / sizeof(float);
    const char * k_data = (const char *) k->data + slice / (q->ne[3] / k->ne[3]) * k->nb[3];
    const char * v_data = (const char *) v->data + slice / (q->ne[3] / v->ne[3]) * v->nb[3];
    float * results = (float *) node->data + row * q->ne[2] * width;

    for (int64_t first_cell = 0; first_cell < count; first_cell += CELLS_PER_BLOCK) {
        for_each_head_group(heads, heads_per_kv_head, [&](int64_t head, int64_t kv_head, auto group_size) {
            const KvHead keys = { k_data + kv_head * k->nb[2], visible_cells.key_offsets.data(), k->ne[0] };
            const auto kernel = keys.width == 64 ? compute_scores<group_size(), 64> : compute_scores<group_size(), 0>;
            kernel(keys, first_cell, queries + head * query_stride, query_stride, scores + head * stride, stride);
        });
    }

    const float scale = ggml_get_op_params_f32(node, 0), softcap = ggml_get_op_params_f32(node, 2);
    std::fill(visible_cells.biases.begin() + count, visible_cells.biases.begin() + stride, -INFINITY);
    for (int64_t head = heads.start; head < heads.stop; head++) {
        float * head_scores = scores + head * stride;
        for (int64_t i = 0; i < stride; i += VECTOR_WIDTH) {
            const float_vector scaled = load_vector(head_scores + i) * scale;
            store_vector(head_scores + i, (softcap ? compute_tanh(scaled / softcap) * softcap : scaled) +
                                              load_vector(visible_cells.biases.data() + i));
        }
        visible_cells.totals[head] = count ? exponentiate_scores(head_scores, stride) : 1;
    }

    std::fill(results + heads.start * width, results + heads.stop * width, 0.0f);
    for (int64_t first_cell = 0; first_cell < count; first_cell += CELLS_PER_BLOCK) {
        for_each_head_group(heads, heads_per_kv_head, [&](int64_t head, int64_t kv_head, auto group_size) {
            const KvHead values = { v_data + kv_head * v->nb[2], visible_cells.value_offsets.data(), width };
            const auto kernel =
                width % (4 * VECTOR_WIDTH) ? accumulate_values<group_size(), 1> : accumulate_values<group_size(), 4>;
            kernel(values, { first_cell, std::min(first_cell + CELLS_PER_BLOCK, count) }, scores + head * stride,
                   stride, results + head * width);
        });
    }
    for (int64_t head = heads.start; head < heads.stop; head++) {
        for (float * y = results + head * width; y < results + (head + 1) * width; y += VECTOR_WIDTH) {
            store_vector(y, load_vector(y) / visible_cells.totals[head]);
        }
    }
}

bool compute_attention(ComputeParams params, ggml_tensor * node) {
    const ggml_tensor * q = node->src[0], * k = node->src[1], * v = node->src[2], * mask = node->src[3];
    const bool has_sinks_or_alibi = node->src[4] || ggml_get_op_params_f32(node, 1) != 0;
    if (!has_float_rows(q) || k->type != GGML_TYPE_F16 || v->type != GGML_TYPE_F16 || k->ne[0] % LANE_COUNT ||
        v->ne[0] % LANE_COUNT || k->ne[2] != v->ne[2] || !mask || mask->ne[2] != 1 || has_sinks_or_alibi ||
        !ggml_is_contiguous(node)) {
        return false;
    }
    // With fewer than four queries per thread, the heads of each query are split across threads too.
    const int64_t query_count = q->ne[1] * q->ne[3];
    const int64_t tasks_per_query = query_count < 4 * params->nth ? std::min<int64_t>(params->nth, q->ne[2]) : 1;
    for (int64_t task = params->ith; task < query_count * tasks_per_query; task += params->nth) {
        compute_query_attention(node, task / tasks_per_query,
                                split_range(q->ne[2], task % tasks_per_query, tasks_per_query));
    }
    return true;
}

}  // namespace ggml::exact
#endif
