// Arithmetic that is bit-identical at every vector width, in C and C++.
//
// Only IEEE 754 basic operations are used, never libm. Compile with -ffp-contract=off.
// tests/backend/arithmetic.py is the reference implementation.

#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512VNNI__)
#define VECTOR_WIDTH 16
#elif defined(__AVX2__)
#define VECTOR_WIDTH 8
#else
#define VECTOR_WIDTH 4
#endif

#define LANE_COUNT 16  // partial sums in every reduction, independent of VECTOR_WIDTH
#define VECTORS_PER_SUM (LANE_COUNT / VECTOR_WIDTH)
#define INLINE static inline __attribute__((always_inline))

typedef float float_vector __attribute__((vector_size(4 * VECTOR_WIDTH)));
typedef int32_t int_vector __attribute__((vector_size(4 * VECTOR_WIDTH)));
typedef struct {
    float_vector vectors[VECTORS_PER_SUM];
} lane_sums;

INLINE float_vector splat(float value) {
    const float_vector zero = { 0 };
    return value - zero;  // keeps the sign of a zero
}

INLINE float_vector load_vector(const float *source) {
    float_vector x;
    memcpy(&x, source, sizeof x);
    return x;
}

INLINE void store_vector(float *destination, float_vector x) {
    memcpy(destination, &x, sizeof x);
}

// Loads at most `count` values, which may be zero or negative, and fills the other lanes with `padding`.
INLINE float_vector load_partial(const float *source, int64_t count, float padding) {
    if (__builtin_expect(count >= VECTOR_WIDTH, 1)) {
        return load_vector(source);
    }
    float padded[VECTOR_WIDTH];
    for (int i = 0; i < VECTOR_WIDTH; i++) {
        padded[i] = i < count ? source[i] : padding;
    }
    return load_vector(padded);
}

INLINE void store_partial(float *destination, int64_t count, float_vector x) {
    if (__builtin_expect(count >= VECTOR_WIDTH, 1)) {
        store_vector(destination, x);
    } else if (count > 0) {
        float vector[VECTOR_WIDTH];
        store_vector(vector, x);
        memcpy(destination, vector, count * sizeof(float));
    }
}

INLINE float_vector select_lanes(int_vector mask, float_vector if_true, float_vector if_false) {
    return (float_vector) ((mask & (int_vector) if_true) | (~mask & (int_vector) if_false));
}

typedef float float4 __attribute__((vector_size(16)));

// Adds the upper half of the lanes to the lower half until one lane is left.
INLINE float reduce_sum(lane_sums sums) {
    union {
        lane_sums all_lanes;
        float4 quarters[4];
    } x = { sums };
    const float4 y = (x.quarters[0] + x.quarters[2]) + (x.quarters[1] + x.quarters[3]);
    return (y[0] + y[2]) + (y[1] + y[3]);
}

// Returns exp(x): zero below -64, so that no product with it is subnormal, and clamped above 88.
INLINE float_vector compute_exp(float_vector x) {
    const float_vector rounding_constant = splat(12582912.0f);  // adding it leaves an integer in the low bits
    const float_vector clamped = select_lanes(x > splat(88.0f), splat(88.0f), x);
    const float_vector shifted = clamped * 1.442695f + rounding_constant;
    const float_vector n = shifted - rounding_constant;
    const float_vector r = clamped - n * 0.693359375f + n * 2.1219444e-4f;
    const float_vector r2 = r * r;
    const float_vector high_terms = r * (1.0f / 120) + 1.0f / 24 + r2 * (1.0f / 720);
    const float_vector series = 1.0f + (r + r2 * (r * (1.0f / 6) + 0.5f + r2 * high_terms));
    typedef uint32_t uint_vector __attribute__((vector_size(4 * VECTOR_WIDTH)));
    const float_vector power = (float_vector) (((uint_vector) shifted + 127) << 23);
    return select_lanes(x < splat(-64.0f), splat(0.0f), series * power);
}

// Returns the natural logarithm of `x`, which must be positive and normal.
static inline double compute_log(double x) {
    uint64_t bits;
    memcpy(&bits, &x, sizeof bits);
    const int exponent = (int) (bits >> 52) - 1023;
    bits = (bits & ((UINT64_C(1) << 52) - 1)) | (UINT64_C(1023) << 52);
    memcpy(&x, &bits, sizeof bits);
    const double z = (x - 1) / (x + 1);
    double series = 0;
    for (int k = 35; k > 0; k -= 2) {
        series = series * (z * z) + 1.0 / k;
    }
    return exponent * 0.6931471805599453 + 2 * z * series;
}
