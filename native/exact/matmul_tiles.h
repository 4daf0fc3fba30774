// The microkernels of the Q8_0 matmul. Within a block of 32 values the dot product is an integer, so its
// summation order is irrelevant. Only the order of the blocks matters: every tile adds them sequentially.
//
// A panel is PANEL_COLUMNS output columns of a weight matrix, and a band is BAND_ROWS input rows.

#pragma once

#include "kernels.h"

#ifdef GGML_EXACT
#if defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define HAS_VNNI
#endif

namespace ggml::exact {

constexpr int BLOCK_SIZE = 32;      // values that share a scale
constexpr int QUADS_PER_BLOCK = 8;  // a quad is the four bytes that one lane multiplies
constexpr int PANEL_COLUMNS = 32;
constexpr int BAND_ROWS = 6;

#ifdef HAS_VNNI
constexpr uint32_t WEIGHT_SIGN_MASK = 0x80808080;  // VNNI needs one unsigned operand: weights are offset by 128
#else
constexpr uint32_t WEIGHT_SIGN_MASK = 0;
#endif

// One block of a panel. Each lane is a column, so no horizontal sum is needed.
struct WeightBlock {
    uint32_t quads[QUADS_PER_BLOCK][PANEL_COLUMNS];
    ggml_fp16_t scales[PANEL_COLUMNS];
};

constexpr int64_t CACHE_LINES_PER_BLOCK = sizeof(WeightBlock) / 64;

// One block of one input row. A band interleaves its rows block by block.
struct InputBlock {
    int32_t quads[QUADS_PER_BLOCK];
    int32_t correction;  // initial value of the integer accumulator
    float scale;
};

// Prefetches the next panel, a few cache lines per step, while the current one is multiplied.
struct Prefetcher {
    const char * next, * end;
    int64_t lines_per_step;

    inline __attribute__((always_inline)) void prefetch_next_lines() {
        for (int64_t i = 0; i < lines_per_step && next < end; i++, next += 64) {
            _mm_prefetch(next, _MM_HINT_T1);
        }
    }
};

INLINE int_vector load_int_vector(const void * source) {
    return (int_vector) load_vector((const float *) source);
}

INLINE int_vector splat_int(int32_t value) {
    return (int_vector) INTRINSIC(set1_epi32)(value);
}

// Inline assembly pins each accumulator to a register; GCC would otherwise reassociate and spill.
INLINE void accumulate_quad(int_vector & sum, int_vector weights, int_vector inputs) {
#if defined(__AVX512VNNI__)
    __asm__("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(weights), "v"(inputs));
#elif defined(__AVXVNNI__)
    __asm__("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(weights), "x"(inputs));
#else
    const __m256i packed_weights = (__m256i) weights;
    const __m256i pairs =
        _mm256_maddubs_epi16(_mm256_abs_epi8(packed_weights), _mm256_sign_epi8((__m256i) inputs, packed_weights));
    sum += (int_vector) _mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
    __asm__("" : "+x"(sum));
#endif
}

INLINE float_vector accumulate_block(float_vector total, int_vector sum, float_vector weight_scales,
                                     float input_scale) {
    return multiply_add(__builtin_convertvector(sum, float_vector), weight_scales * input_scale, total);
}

// Multiplies RowCount rows of a band by VectorCount vectors of a panel's columns, from `column` on.
template <int RowCount, int VectorCount>
__attribute__((noinline)) static void multiply_tile(const WeightBlock * weight_block, int column,
                                                    const InputBlock * input_block, int64_t block_count,
                                                    float * const * results, int64_t column_offset,
                                                    int64_t remaining_columns, Prefetcher & shared_prefetcher) {
    Prefetcher prefetcher = shared_prefetcher;
    float_vector totals[RowCount][VectorCount] = {};
    for (const WeightBlock * end = weight_block + block_count; weight_block < end;
         weight_block++, input_block += BAND_ROWS) {
        prefetcher.prefetch_next_lines();
        int_vector sums[RowCount][VectorCount];
        UNROLLED for (int i = 0; i < RowCount * VectorCount; i++) {
            sums[i / VectorCount][i % VectorCount] = splat_int(input_block[i / VectorCount].correction);
        }
        UNROLLED for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
            int_vector weight_quads[VectorCount];
            UNROLLED for (int n = 0; n < VectorCount; n++) {
                weight_quads[n] = load_int_vector(weight_block->quads[quad] + column + n * VECTOR_WIDTH);
            }
            UNROLLED for (int r = 0; r < RowCount; r++) {
                const int_vector input_quad = splat_int(input_block[r].quads[quad]);
                UNROLLED for (int n = 0; n < VectorCount; n++) {
                    accumulate_quad(sums[r][n], weight_quads[n], input_quad);
                }
            }
        }
        UNROLLED for (int n = 0; n < VectorCount; n++) {
            const float_vector scales = load_float16(weight_block->scales + column + n * VECTOR_WIDTH);
            UNROLLED for (int r = 0; r < RowCount; r++) {
                totals[r][n] = accumulate_block(totals[r][n], sums[r][n], scales, input_block[r].scale);
            }
        }
    }
    UNROLLED for (int i = 0; i < RowCount * VectorCount; i++) {
        store_partial(results[i / VectorCount] + column_offset + column + i % VectorCount * VECTOR_WIDTH,
                      remaining_columns - column - i % VectorCount * VECTOR_WIDTH,
                      totals[i / VectorCount][i % VectorCount]);
    }
    shared_prefetcher = prefetcher;
}

// Multiplies up to BAND_ROWS rows by a whole panel, in tiles that fit in the registers.
template <int RowCount>
INLINE void multiply_band(int row_count, const WeightBlock * weights, const InputBlock * inputs, int64_t block_count,
                          float * const * results, int64_t column_offset, int64_t remaining_columns,
                          Prefetcher & prefetcher) {
    constexpr int VectorCount = RowCount == 1 ? PANEL_COLUMNS / VECTOR_WIDTH : 2;
    for (; row_count >= RowCount; row_count -= RowCount, inputs += RowCount, results += RowCount) {
        for (int column = 0; column < PANEL_COLUMNS; column += VectorCount * VECTOR_WIDTH) {
            multiply_tile<RowCount, VectorCount>(weights, column, inputs, block_count, results, column_offset,
                                                 remaining_columns, prefetcher);
        }
    }
    if constexpr (RowCount > 1) {
        multiply_band<RowCount - 1>(row_count, weights, inputs, block_count, results, column_offset, remaining_columns,
                                    prefetcher);
    }
}

#ifndef HAS_VNNI
// Without VNNI the multiplier is the bottleneck: four bytes take two multiplications. Winograd's inner
// product takes one: a0 b0 + a1 b1 = (a0 + b1)(a1 + b0) - a0 a1 - b0 b1. The last two terms each
// depend on one operand only, and are summed while that operand is widened to 16 bits.
struct WideWeightBlock {
    int_vector even[QUADS_PER_BLOCK][PANEL_COLUMNS / VECTOR_WIDTH], odd[QUADS_PER_BLOCK][PANEL_COLUMNS / VECTOR_WIDTH],
        corrections[PANEL_COLUMNS / VECTOR_WIDTH];
    float_vector scales[PANEL_COLUMNS / VECTOR_WIDTH];
};

struct WideInputBlock {
    int32_t even[QUADS_PER_BLOCK], odd[QUADS_PER_BLOCK], correction;
    float scale;
};

// Sign-extends the bytes into `even` and `odd`. Returns a0 a1 + a2 a3 for each lane's quad.
INLINE int_vector widen(int_vector quads, int_vector & even, int_vector & odd) {
    even = (int_vector) _mm256_srai_epi16(_mm256_slli_epi16((__m256i) quads, 8), 8);
    odd = (int_vector) _mm256_srai_epi16((__m256i) quads, 8);
    return (int_vector) _mm256_madd_epi16((__m256i) even, (__m256i) odd);
}

INLINE void widen(const WeightBlock & weights, WideWeightBlock & wide) {
    for (int n = 0; n < PANEL_COLUMNS / VECTOR_WIDTH; n++) {
        int_vector correction = {};
        for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
            correction -=
                widen(load_int_vector(weights.quads[quad] + n * VECTOR_WIDTH), wide.even[quad][n], wide.odd[quad][n]);
        }
        wide.corrections[n] = correction;
        wide.scales[n] = load_float16(weights.scales + n * VECTOR_WIDTH);
    }
}

// Multiplies two rows by two vectors of columns, and adds the result to `accumulators`.
__attribute__((noinline)) static void multiply_wide_tile(const WideWeightBlock * weight_block, int first_vector,
                                                         const WideInputBlock * input_block, int64_t block_count,
                                                         float_vector (*accumulators)[PANEL_COLUMNS / VECTOR_WIDTH]) {
    float_vector totals[2][2];
    UNROLLED for (int i = 0; i < 4; i++) {
        totals[i / 2][i % 2] = accumulators[i / 2][first_vector + i % 2];
    }
    for (const WideWeightBlock * end = weight_block + block_count; weight_block < end;
         weight_block++, input_block += BAND_ROWS) {
        int_vector sums[2][2];
        UNROLLED for (int i = 0; i < 4; i++) {
            sums[i / 2][i % 2] = weight_block->corrections[first_vector + i % 2] + input_block[i / 2].correction;
        }
        UNROLLED for (int quad = 0; quad < QUADS_PER_BLOCK; quad++) {
            UNROLLED for (int i = 0; i < 4; i++) {
                const __m256i u = _mm256_add_epi16(_mm256_set1_epi32(input_block[i / 2].even[quad]),
                                                   (__m256i) weight_block->odd[quad][first_vector + i % 2]);
                const __m256i v = _mm256_add_epi16(_mm256_set1_epi32(input_block[i / 2].odd[quad]),
                                                   (__m256i) weight_block->even[quad][first_vector + i % 2]);
                sums[i / 2][i % 2] += (int_vector) _mm256_madd_epi16(u, v);
                __asm__("" : "+x"(sums[i / 2][i % 2]));
            }
        }
        UNROLLED for (int i = 0; i < 4; i++) {
            totals[i / 2][i % 2] =
                accumulate_block(totals[i / 2][i % 2], sums[i / 2][i % 2], weight_block->scales[first_vector + i % 2],
                                 input_block[i / 2].scale);
        }
    }
    UNROLLED for (int i = 0; i < 4; i++) {
        accumulators[i / 2][first_vector + i % 2] = totals[i / 2][i % 2];
    }
}
#endif

}  // namespace ggml::exact
#endif
