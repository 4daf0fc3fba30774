// The entry points that the patched ggml calls. These kernels replace upstream's on x86-64 with AVX2,
// so that a row's result depends only on that row and the weights.

#pragma once

#include "ggml-backend.h"
#include "ggml-cpu-impl.h"

#if defined(__x86_64__) && defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && defined(__GNUC__)
#define GGML_EXACT

#ifdef __cplusplus
extern "C" {
#endif

// Returns the buffer type that stores Q8_0 matrices packed for the matmul kernels.
ggml_backend_buffer_type_t ggml_exact_buffer_type(void);

// Computes nodes from `index` on, and returns their count. On 0, ggml must compute the node itself.
int ggml_exact_compute(const struct ggml_compute_params * params, const struct ggml_cgraph * graph, int index);

// Returns the number of nodes, over all of this thread's graphs, that ran on a kernel not known to be exact.
GGML_BACKEND_API int64_t ggml_exact_fallbacks(void);

#ifdef __cplusplus
}
#endif
#endif
