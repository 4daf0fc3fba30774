// Helpers and declarations for the exact kernels. A kernel returns false, and writes nothing, for an unsupported node.

#pragma once

#include "exact.h"

#ifdef GGML_EXACT
#include "ggml-impl.h"
#include "vectors.h"

#include <immintrin.h>

#if VECTOR_WIDTH == 16
#define INTRINSIC(name) _mm512_##name
#else
#define INTRINSIC(name) _mm256_##name
#endif

#define UNROLLED _Pragma("GCC unroll 16")

namespace ggml::exact {

using ComputeParams = const ggml_compute_params *;

struct Range {
    int64_t start, stop;
};

// Splits [0, count) into `part_count` contiguous ranges, and returns the one at `index`.
inline Range split_range(int64_t count, int64_t index, int64_t part_count) {
    return { count * index / part_count, count * (index + 1) / part_count };
}

// Returns per-thread scratch memory. If inlined, the compiler repeats the TLS lookup in the hot loops.
template <typename T> __attribute__((noinline)) T & get_thread_local() {
    static thread_local T instance;
    return instance;
}

// `row` is a flat index over the outer dimensions, which are broadcast to those of `shape_tensor`.
inline float * get_row(const ggml_tensor * tensor, int64_t row, const ggml_tensor * shape_tensor) {
    char * data = (char *) tensor->data;
    for (int axis = 1; axis < GGML_MAX_DIMS && row; row /= shape_tensor->ne[axis++]) {
        data += row % shape_tensor->ne[axis] % tensor->ne[axis] * tensor->nb[axis];
    }
    return (float *) data;
}

inline float * get_row(const ggml_tensor * tensor, int64_t row) {
    return get_row(tensor, row, tensor);
}

inline bool has_float_rows(const ggml_tensor * tensor) {
    return tensor->type == GGML_TYPE_F32 && tensor->nb[0] == sizeof(float);
}

INLINE float_vector multiply_add(float_vector a, float_vector b, float_vector sum) {
    return INTRINSIC(fmadd_ps)(a, b, sum);
}

INLINE float_vector load_float16(const void * source) {
#if VECTOR_WIDTH == 16
    return _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) source));
#else
    return _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) source));
#endif
}

INLINE float_vector compute_tanh(float_vector x) {
    return 1.0f - 2.0f / (compute_exp(x + x) + 1.0f);
}

// Replaces each score by exp(score - maximum), and returns their sum.
float exponentiate_scores(float * scores, int64_t count);

bool is_packed(const ggml_tensor * weights);

bool compute_activation(ComputeParams params, ggml_tensor * node);
bool compute_attention(ComputeParams params, ggml_tensor * node);
bool compute_float_matmul(ComputeParams params, ggml_tensor * node);
bool compute_normalisation(ComputeParams params, const ggml_tensor * node, const ggml_tensor * gain,
                           ggml_tensor * result);
bool compute_argsort(ComputeParams params, ggml_tensor * node);
bool compute_rope(ComputeParams params, ggml_tensor * node);
bool compute_softmax(ComputeParams params, ggml_tensor * node);

}  // namespace ggml::exact
#endif
