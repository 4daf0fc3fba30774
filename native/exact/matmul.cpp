// Matmul with Q8_0 weights, including mixture-of-experts routing, and the buffer type that packs them.

#include "matmul_tiles.h"

#ifdef GGML_EXACT
#include "ggml-backend-impl.h"
#include "ggml-cpu.h"
#include "traits.h"

#include <algorithm>
#include <atomic>
#include <new>
#include <utility>
#include <vector>

namespace ggml::exact {

struct Q8Block {
    ggml_fp16_t scale;
    int8_t values[BLOCK_SIZE];
};

static int64_t count_panels(const ggml_tensor * weights) {
    return (weights->ne[1] + PANEL_COLUMNS - 1) / PANEL_COLUMNS;
}

// The last panel of each matrix is padded with zeros.
static void pack_weights(ggml_tensor * tensor, const Q8Block * source) {
    const int64_t block_count = tensor->ne[0] / BLOCK_SIZE, panel_count = count_panels(tensor);
#pragma omp parallel for
    for (int64_t panel = 0; panel < panel_count * tensor->ne[2]; panel++) {
        const int64_t first_column = panel % panel_count * PANEL_COLUMNS;
        const Q8Block * rows = source + (panel / panel_count * tensor->ne[1] + first_column) * block_count;
        const Q8Block zero_block = {};
        for (int64_t block = 0; block < block_count; block++) {
            WeightBlock & destination = ((WeightBlock *) tensor->data)[panel * block_count + block];
            for (int column = 0; column < PANEL_COLUMNS; column++) {
                const Q8Block & source_block =
                    first_column + column < tensor->ne[1] ? rows[column * block_count + block] : zero_block;
                destination.scales[column] = source_block.scale;
                UNROLLED for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
                    uint32_t quad_bytes;
                    memcpy(&quad_bytes, source_block.values + 4 * quad, 4);
                    destination.quads[quad][column] = quad_bytes ^ WEIGHT_SIGN_MASK;
                }
            }
        }
    }
}

constexpr int BLOCKS_PER_STEP = 8;  // so that their sums, and their maxima, fill one vector

// Lane i of the result is the reduction of x[i] by `combine`.
template <typename Combine> INLINE __m256i reduce_each_vector(const __m256i (&x)[BLOCKS_PER_STEP], Combine combine) {
    const auto combine_pairs = [&](int i) {
        return combine(_mm256_unpacklo_epi32(x[i], x[i + 1]), _mm256_unpackhi_epi32(x[i], x[i + 1]));
    };
    const auto combine_quads = [&](__m256i a, __m256i b) {
        return combine(_mm256_unpacklo_epi64(a, b), _mm256_unpackhi_epi64(a, b));
    };
    const __m256i a = combine_quads(combine_pairs(0), combine_pairs(2));
    const __m256i b = combine_quads(combine_pairs(4), combine_pairs(6));
    return combine(_mm256_permute2x128_si256(a, b, 0x20), _mm256_permute2x128_si256(a, b, 0x31));
}

// Magnitudes are compared as integers, so that a NaN is the maximum and propagates through the scale.
INLINE __m256i find_max_magnitudes(const float * block) {
#if VECTOR_WIDTH == 16
    const __m512i maxima = _mm512_max_epi32((__m512i) (load_int_vector(block) & INT32_MAX),
                                            (__m512i) (load_int_vector(block + 16) & INT32_MAX));
    return _mm256_max_epi32(_mm512_castsi512_si256(maxima), _mm512_extracti64x4_epi64(maxima, 1));
#else
    const auto load_part = [&](int i) { return (__m256i) (load_int_vector(block + 8 * i) & INT32_MAX); };
    return _mm256_max_epi32(_mm256_max_epi32(load_part(0), load_part(1)), _mm256_max_epi32(load_part(2), load_part(3)));
#endif
}

INLINE __m256i quantise_block(const float * block, float factor) {
    const auto round_part = [&](int i) {
        return INTRINSIC(cvtps_epi32)(load_vector(block + VECTOR_WIDTH * i) * factor);
    };
#if VECTOR_WIDTH == 16
    return _mm256_set_m128i(_mm512_cvtsepi32_epi8(round_part(1)), _mm512_cvtsepi32_epi8(round_part(0)));
#else
    const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(round_part(0), round_part(1)),
                                             _mm256_packs_epi32(round_part(2), round_part(3)));
    return _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
#endif
}

// Stores `bytes`. The returned lanes sum to the negated `correction` of the block.
INLINE __m256i store_block(__m256i bytes, InputBlock & destination) {
    _mm256_storeu_si256((__m256i *) destination.quads, bytes);
    return _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi32(WEIGHT_SIGN_MASK), bytes), _mm256_set1_epi16(1));
}

#ifndef HAS_VNNI
INLINE __m256i store_block(__m256i bytes, WideInputBlock & destination) {
    int_vector even, odd;
    const int_vector correction_lanes = widen((int_vector) bytes, even, odd);
    memcpy(destination.even, &even, sizeof even);
    memcpy(destination.odd, &odd, sizeof odd);
    return (__m256i) correction_lanes;
}
#endif

// If `block_count` is not a multiple of BLOCKS_PER_STEP, the last step repeats the last block.
template <typename Block> static void quantise_row(const float * row, int64_t block_count, Block * destination) {
    for (int64_t first_block = 0; first_block < block_count; first_block += BLOCKS_PER_STEP) {
        const auto get_block_index = [&](int i) { return std::min(first_block + i, block_count - 1); };
        __m256i block_vectors[BLOCKS_PER_STEP];
        UNROLLED for (int i = 0; i < BLOCKS_PER_STEP; i++) {
            block_vectors[i] = find_max_magnitudes(row + get_block_index(i) * BLOCK_SIZE);
        }
        const __m256 maxima =
            (__m256) reduce_each_vector(block_vectors, [](__m256i a, __m256i b) { return _mm256_max_epi32(a, b); });
        const __m256 factors = _mm256_and_ps(127 / maxima, _mm256_cmp_ps(maxima, _mm256_set1_ps(1e-20f), _CMP_GT_OQ));
        const __m256 scales = maxima / 127;
        UNROLLED for (int i = 0; i < BLOCKS_PER_STEP; i++) {
            block_vectors[i] = store_block(quantise_block(row + get_block_index(i) * BLOCK_SIZE, factors[i]),
                                           destination[get_block_index(i) * BAND_ROWS]);
        }
        int32_t sums[BLOCKS_PER_STEP];
        _mm256_storeu_si256((__m256i *) sums, reduce_each_vector(block_vectors, [](__m256i a, __m256i b) {
                                return _mm256_add_epi32(a, b);
                            }));
        UNROLLED for (int i = 0; i < BLOCKS_PER_STEP; i++) {
            destination[get_block_index(i) * BAND_ROWS].correction = -sums[i];
            destination[get_block_index(i) * BAND_ROWS].scale = scales[i];
        }
    }
}

// Multiplies `row_count` quantised rows by one panel.
static void multiply_panel(const WeightBlock * weights, const InputBlock * inputs, int64_t block_count,
                           int64_t row_count, float * const * results, int64_t column_offset,
                           int64_t remaining_columns) {
#if VECTOR_WIDTH == 16
    constexpr int tile_rows = BAND_ROWS;
#elif defined(HAS_VNNI)
    constexpr int tile_rows = 3;
#else
    constexpr int tile_rows = 2;
#endif
    const int64_t tile_count =
        row_count == 1 ? 1 : (row_count + tile_rows - 1) / tile_rows * (PANEL_COLUMNS / 2 / VECTOR_WIDTH);
    Prefetcher prefetcher = { (const char *) (weights + block_count), (const char *) (weights + 2 * block_count),
                              (CACHE_LINES_PER_BLOCK + tile_count - 1) / tile_count };
    for (int64_t row = 0; row < row_count; row += BAND_ROWS) {
        multiply_band<tile_rows>(std::min<int64_t>(BAND_ROWS, row_count - row), weights, inputs + row * block_count,
                                 block_count, results + row, column_offset, remaining_columns, prefetcher);
    }
}

#ifdef HAS_VNNI
using WideInputBlock = InputBlock;
#else
// Widens only max_block_count blocks at a time, to fit in the L1 cache. Padding rows are never stored.
static void multiply_panel(const WeightBlock * weights, const WideInputBlock * inputs, int64_t block_count,
                           int64_t row_count, float * const * results, int64_t column_offset,
                           int64_t remaining_columns) {
    constexpr int64_t max_block_count = 8, max_row_count = 22 * BAND_ROWS;
    WideWeightBlock wide[max_block_count];
    float_vector totals[max_row_count][PANEL_COLUMNS / VECTOR_WIDTH];
    Prefetcher prefetcher = { (const char *) (weights + block_count), (const char *) (weights + 2 * block_count),
                              1 + 2 * max_block_count * CACHE_LINES_PER_BLOCK / row_count };
    for (int64_t first_row = 0; first_row < row_count; first_row += max_row_count) {
        const int64_t chunk_row_count = std::min(max_row_count, row_count - first_row);
        memset(totals, 0, GGML_PAD(chunk_row_count, 2) * sizeof totals[0]);
        for (int64_t first_block = 0; first_block < block_count; first_block += max_block_count) {
            const int64_t chunk_block_count = std::min(max_block_count, block_count - first_block);
            for (int64_t block = 0; block < chunk_block_count; block++) {
                widen(weights[first_block + block], wide[block]);
            }
            for (int64_t row = 0; row < chunk_row_count; row += 2) {
                const WideInputBlock * row_inputs =
                    inputs + ((first_row + row) / BAND_ROWS * block_count + first_block) * BAND_ROWS + row % BAND_ROWS;
                prefetcher.prefetch_next_lines();
                multiply_wide_tile(wide, 0, row_inputs, chunk_block_count, totals + row);
                multiply_wide_tile(wide, 2, row_inputs, chunk_block_count, totals + row);
            }
        }
        for (int64_t row = 0; row < chunk_row_count; row++) {
            for (int n = 0; n < PANEL_COLUMNS / VECTOR_WIDTH; n++) {
                store_partial(results[first_row + row] + column_offset + n * VECTOR_WIDTH,
                              remaining_columns - n * VECTOR_WIDTH, totals[row][n]);
            }
        }
    }
}
#endif

// Rows grouped by weight matrix (expert). Each group starts a new band, and padding entries are null.
struct MatmulPlan {
    struct Job {
        int64_t matrix, first_row, row_count;
    };

    std::vector<Job> jobs;
    std::vector<const float *> inputs;
    std::vector<float *> results;

    void build(ComputeParams params, const ggml_tensor * node) {
        const ggml_tensor * expert_ids = node->op == GGML_OP_MUL_MAT_ID ? node->src[2] : nullptr;
        const auto get_matrix_index = [&](int64_t row) {
            return expert_ids
                       ? ((const int32_t *) get_row(expert_ids, row / expert_ids->ne[0]))[row % expert_ids->ne[0]]
                       : 0;
        };
        std::vector<int64_t> row_indices(node->src[0]->ne[2]);
        const int64_t row_count = ggml_nrows(node);
        for (int64_t row = 0; row < row_count; row++) {
            if (const int32_t matrix = get_matrix_index(row); matrix >= 0) {
                row_indices.at(matrix)++;
            } else if (params->ith == 0) {
                std::fill_n(get_row(node, row), node->ne[0], 0.0f);
            }
        }
        jobs.clear();
        int64_t next_row = 0;
        for (size_t matrix = 0; matrix < row_indices.size(); matrix++) {
            if (const int64_t count = std::exchange(row_indices[matrix], next_row)) {
                jobs.push_back({ (int64_t) matrix, next_row, count });
                next_row += (count + BAND_ROWS - 1) / BAND_ROWS * BAND_ROWS;
            }
        }
        inputs.assign(next_row, nullptr);
        results.assign(next_row, nullptr);
        for (int64_t row = 0; row < row_count; row++) {
            if (const int32_t matrix = get_matrix_index(row); matrix >= 0) {
                inputs[row_indices[matrix]] = get_row(node->src[1], row, node);
                results[row_indices[matrix]++] = get_row(node, row);
            }
        }
    }
};

// Each thread owns a contiguous range of panels, so that it can prefetch. It then steals from the others.
struct alignas(64) TaskCounter {
    std::atomic<int64_t> next;
};

template <typename Block>
static void compute_matmul(ComputeParams params, const ggml_tensor * node, const MatmulPlan & plan) {
    const ggml_tensor * weights = node->src[0];
    const int64_t block_count = weights->ne[0] / BLOCK_SIZE;
    const int64_t panel_count = count_panels(weights);
    const int64_t tasks = panel_count * plan.jobs.size();
    TaskCounter * task_counters = (TaskCounter *) GGML_PAD((uintptr_t) params->wdata, 64);
    Block * bands = (Block *) (task_counters + params->nth);

    new (task_counters + params->ith) TaskCounter{ split_range(tasks, params->ith, params->nth).start };
    const Range thread_range = split_range(plan.inputs.size() / BAND_ROWS, params->ith, params->nth);
    for (int64_t row = thread_range.start * BAND_ROWS; row < thread_range.stop * BAND_ROWS; row++) {
        if (plan.inputs[row]) {
            quantise_row(plan.inputs[row], block_count,
                         bands + row / BAND_ROWS * BAND_ROWS * block_count + row % BAND_ROWS);
        }
    }
    ggml_barrier(params->threadpool);

    for (int thread_offset = 0; thread_offset < params->nth; thread_offset++) {
        const int owner = (params->ith + thread_offset) % params->nth;
        const int64_t stop = split_range(tasks, owner, params->nth).stop;
        for (int64_t task; (task = task_counters[owner].next.fetch_add(1, std::memory_order_relaxed)) < stop;) {
            const MatmulPlan::Job & job = plan.jobs[task / panel_count];
            const int64_t column_offset = task % panel_count * PANEL_COLUMNS;
            const WeightBlock * panel =
                (const WeightBlock *) weights->data + (job.matrix * panel_count + task % panel_count) * block_count;
            multiply_panel(panel, bands + job.first_row * block_count, block_count, job.row_count,
                           plan.results.data() + job.first_row, column_offset, weights->ne[1] - column_offset);
        }
    }
}

static bool can_pack(const ggml_tensor * weights) {
    return weights->type == GGML_TYPE_Q8_0 && weights->ne[3] == 1;
}

bool is_packed(const ggml_tensor * weights) {
    return weights->buffer && weights->buffer->buft == ggml_exact_buffer_type();
}

class MatmulBufferType : public cpu::extra_buffer_type, cpu::tensor_traits {
    static bool is_packed_matmul(const ggml_tensor * op) {
        return (op->op == GGML_OP_MUL_MAT || op->op == GGML_OP_MUL_MAT_ID) && is_packed(op->src[0]);
    }

    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override {
        return is_packed_matmul(op) && can_pack(op->src[0]) &&
               (op->op == GGML_OP_MUL_MAT_ID || op->src[0]->ne[2] == 1) && has_float_rows(op->src[1]) &&
               (!op->src[1]->buffer || ggml_backend_buft_is_host(op->src[1]->buffer->buft));
    }

    cpu::tensor_traits * get_tensor_traits(const ggml_tensor * op) override {
        return is_packed_matmul(op) ? this : nullptr;
    }

    bool work_size(int thread_count, const ggml_tensor * op, size_t & size) override {
        const int64_t row_count = ggml_nrows(op) + BAND_ROWS * op->src[0]->ne[2];
        size = (thread_count + 1) * sizeof(TaskCounter) +
               row_count * (op->src[0]->ne[0] / BLOCK_SIZE) * sizeof(WideInputBlock);
        return true;
    }

    bool compute_forward(ggml_compute_params * params, ggml_tensor * op) override {
        MatmulPlan & plan = get_thread_local<MatmulPlan>();
        plan.build(params, op);
        // With fewer rows, widening the weights costs more than it saves.
        const bool is_wide = ggml_nrows(op) >= 8 * (int64_t) plan.jobs.size();
        if (is_wide) {
            compute_matmul<WideInputBlock>(params, op, plan);
        } else {
            compute_matmul<InputBlock>(params, op, plan);
        }
        return true;
    }
};

static ggml_backend_buffer_t allocate_buffer(ggml_backend_buffer_type_t type, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (buffer) {
        buffer->buft = type;
        buffer->iface.get_tensor = nullptr;
        buffer->iface.cpy_tensor = nullptr;
        buffer->iface.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset,
                                      size_t bytes) {
            GGML_ASSERT(can_pack(tensor) && offset == 0 && bytes == ggml_nbytes(tensor));
            pack_weights(tensor, (const Q8Block *) data);
        };
    }
    return buffer;
}

}  // namespace ggml::exact

ggml_backend_buffer_type_t ggml_exact_buffer_type(void) {
    using namespace ggml::exact;
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type buffer_type = {};
        buffer_type.iface.get_name = [](ggml_backend_buffer_type_t) { return "CPU_EXACT"; };
        buffer_type.iface.alloc_buffer = allocate_buffer;
        buffer_type.iface.get_alignment = [](ggml_backend_buffer_type_t) -> size_t { return 64; };
        buffer_type.iface.get_alloc_size = [](ggml_backend_buffer_type_t, const ggml_tensor * tensor) -> size_t {
            return can_pack(tensor)
                       ? count_panels(tensor) * tensor->ne[2] * (tensor->ne[0] / BLOCK_SIZE) * sizeof(WeightBlock)
                       : ggml_nbytes(tensor);
        };
        buffer_type.device = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
        buffer_type.context = static_cast<ggml::cpu::extra_buffer_type *>(new MatmulBufferType());
        return buffer_type;
    }();
    return &type;
}
#endif
