// Sampling and scoring from one row of logits, bit-identical on every machine.
// A token's weight is its unnormalised probability. The Python class Distribution is the caller.

#include "vectors.h"

#define BLOCK_SIZE 256  // weights are summed in float within a block, and in double across blocks

struct logits_row {
    const float *logits;
    int64_t vocabulary_size;
    int64_t top_token;  // first argmax, or -1 if the maximum is not finite or any logit is NaN
    float margin;       // highest logit minus second highest
    float entropy;
    double log_total;
};

INLINE float_vector load_shifted_logits(const struct logits_row *row, int64_t start, int64_t stop) {
    return load_partial(row->logits + start, stop - start, -__builtin_inff()) - row->logits[row->top_token];
}

INLINE int64_t get_block_end(const struct logits_row *row, int64_t start) {
    return start + BLOCK_SIZE < row->vocabulary_size ? start + BLOCK_SIZE : row->vocabulary_size;
}

static float compute_weight(const struct logits_row *row, int64_t token, float inverse_temperature) {
    return compute_exp(splat((row->logits[token] - row->logits[row->top_token]) * inverse_temperature))[0];
}

// Sets `top_token` and `margin`.
void hedgelens_find_top_token(struct logits_row *row) {
    float_vector highest = splat(-__builtin_inff()), second_highest = highest;
    int_vector highest_offsets = { 0 }, nan_lanes = { 0 };
    for (int64_t i = 0; i < row->vocabulary_size; i += VECTOR_WIDTH) {
        const float_vector x = load_partial(row->logits + i, row->vocabulary_size - i, -__builtin_inff());
        const int_vector is_higher = x > highest;
        const float_vector lower = select_lanes(is_higher, highest, x);
        second_highest = select_lanes(lower > second_highest, lower, second_highest);
        highest = select_lanes(is_higher, x, highest);
        highest_offsets = (is_higher & (int32_t) i) | (~is_higher & highest_offsets);
        nan_lanes |= x != x;
    }
    int top_lane = 0, has_nan = 0;
    for (int i = 0; i < VECTOR_WIDTH; i++) {
        has_nan |= nan_lanes[i];
        if (highest[i] > highest[top_lane] ||
            (highest[i] == highest[top_lane] && highest_offsets[i] < highest_offsets[top_lane])) {
            top_lane = i;
        }
    }
    float second_logit = second_highest[top_lane];
    for (int i = 0; i < VECTOR_WIDTH; i++) {
        second_logit = i != top_lane && highest[i] > second_logit ? highest[i] : second_logit;
    }
    row->top_token = has_nan || highest[top_lane] - highest[top_lane] != 0 ? -1 : highest_offsets[top_lane] + top_lane;
    row->margin = highest[top_lane] - second_logit;
}

// Writes the cumulative weight after each block. Returns the weighted sum of the exponents.
INLINE double accumulate_weights(const struct logits_row *row, float inverse_temperature, double *cumulative_weights) {
    double total = 0, moment = 0;
    for (int64_t start = 0; start < row->vocabulary_size; start += BLOCK_SIZE) {
        const int64_t stop = get_block_end(row, start);
        lane_sums weights = { { { 0 } } }, moments = weights;
        for (int64_t i = start; i < stop; i += LANE_COUNT) {
            for (int vector_index = 0; vector_index < VECTORS_PER_SUM; vector_index++) {
                const float_vector x =
                    load_shifted_logits(row, i + vector_index * VECTOR_WIDTH, stop) * inverse_temperature;
                const float_vector w = compute_exp(x);
                weights.vectors[vector_index] += w;
                moments.vectors[vector_index] += select_lanes(w > splat(0), w * x, splat(0));
            }
        }
        total += reduce_sum(weights);
        cumulative_weights[start / BLOCK_SIZE] = total;
        moment += reduce_sum(moments);
    }
    return moment;
}

// Fills `cumulative_weights`. At an `inverse_temperature` of 1, also sets `log_total` and `entropy`.
void hedgelens_accumulate_weights(struct logits_row *row, float inverse_temperature, double *cumulative_weights) {
    const double moment = accumulate_weights(row, inverse_temperature, cumulative_weights);
    const double total = cumulative_weights[(row->vocabulary_size - 1) / BLOCK_SIZE];
    if (inverse_temperature == 1) {
        row->log_total = compute_log(total);
        row->entropy = (float) (row->log_total - moment / total);
    }
}

// Finds the top token of each row, then accumulates its weights while its logits are in the CPU's cache.
// `inverse_temperatures` is [row_count][temperature_count], padded with 0, and `cumulative_weights` is
// [row_count][temperature_count][block_count]. Rows are independent, so any thread can take any range of them.
void hedgelens_prepare_rows(struct logits_row *rows, int64_t row_count, const float *inverse_temperatures,
                            int64_t temperature_count, double *cumulative_weights, int64_t block_count) {
    for (int64_t row_index = 0; row_index < row_count; row_index++) {
        struct logits_row *row = &rows[row_index];
        hedgelens_find_top_token(row);
        if (row->top_token < 0) {
            continue;
        }
        for (int64_t i = row_index * temperature_count; i < (row_index + 1) * temperature_count; i++) {
            if (inverse_temperatures[i] != 0) {
                hedgelens_accumulate_weights(row, inverse_temperatures[i], cumulative_weights + i * block_count);
            }
        }
    }
}

// Returns the token at which the cumulative probability exceeds `quantile`, which is in [0, 1).
int64_t hedgelens_sample_token(const struct logits_row *row, float inverse_temperature,
                               const double *cumulative_weights, double quantile) {
    const double target = quantile * cumulative_weights[(row->vocabulary_size - 1) / BLOCK_SIZE];
    int64_t block = 0, sampled_token = row->top_token;
    while (cumulative_weights[block] <= target) {
        block++;
    }
    double total = block ? cumulative_weights[block - 1] : 0;
    for (int64_t token = block * BLOCK_SIZE; token < get_block_end(row, block * BLOCK_SIZE) && total <= target;
         token++) {
        const float w = compute_weight(row, token, inverse_temperature);
        sampled_token = w > 0 ? token : sampled_token;
        total += w;
    }
    return sampled_token;
}

// Returns the total probability of `token_ids`, given `cumulative_weights` at temperature 1.
float hedgelens_sum_probabilities(const struct logits_row *row, const double *cumulative_weights,
                                  const int64_t *token_ids, int64_t count) {
    double sum = 0;
    for (int64_t i = 0; i < count; i++) {
        sum += compute_weight(row, token_ids[i], 1);
    }
    return (float) (sum / cumulative_weights[(row->vocabulary_size - 1) / BLOCK_SIZE]);
}
