// The activation hook: an eval callback for llama.cpp that copies named tensors and can edit their rows.
//
// Tensors are opaque here and the ggml functions are passed as pointers, so this file builds without
// llama.cpp's headers and works with every backend. The Python class ActivationHook mirrors the structs.

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

enum operation_kind { ADD, REPLACE, PROJECT_OUT };

struct operation {
    int64_t row_index;    // in the batch
    int64_t kind;         // an operation_kind
    const float *vector;  // [hook.width]
};

struct hook_point {
    const char *name;
    float *rows;                         // [hook.expected_value_count], in batch order
    const struct operation *operations;  // applied in order
    int64_t operation_count;
    int64_t value_count;  // values captured, or -1 after a tensor with an unexpected layout
};

struct hook {
    const char *(*get_name)(const void *tensor);
    int64_t (*nelements)(const void *tensor);
    size_t (*nbytes)(const void *tensor);
    bool (*is_contiguous)(const void *tensor);
    void (*tensor_get)(const void *tensor, void *data, size_t offset, size_t size);
    void (*tensor_set)(void *tensor, const void *data, size_t offset, size_t size);
    struct hook_point *hook_points;
    int64_t hook_point_count;
    int64_t expected_value_count;  // per hook point, for the current batch
    int64_t width;
    const char *stop_tensor_name;  // the graph is aborted after this tensor; NULL to run all of it
};

static struct hook_point *find_hook_point(const struct hook *hook, const void *tensor) {
    const char *name = hook->get_name(tensor);
    for (int64_t i = 0; i < hook->hook_point_count; i++) {
        if (strcmp(name, hook->hook_points[i].name) == 0) {
            return &hook->hook_points[i];
        }
    }
    return NULL;
}

// The sums are sequential and in double, so the result is bit-identical on every machine.
static void project_out(float *row, const float *direction, int64_t width) {
    double dot_product = 0, squared_norm = 0;
    for (int64_t i = 0; i < width; i++) {
        dot_product += (double) row[i] * direction[i];
        squared_norm += (double) direction[i] * direction[i];
    }
    const double coefficient = dot_product / squared_norm;
    for (int64_t i = 0; i < width; i++) {
        row[i] = (float) (row[i] - coefficient * direction[i]);
    }
}

static void apply_operation(const struct operation *operation, float *row, int64_t width) {
    if (operation->kind == PROJECT_OUT) {
        project_out(row, operation->vector, width);
        return;
    }
    for (int64_t i = 0; i < width; i++) {
        row[i] = operation->kind == REPLACE ? operation->vector[i] : row[i] + operation->vector[i];
    }
}

static void capture_and_edit(const struct hook *hook, struct hook_point *hook_point, void *tensor) {
    const int64_t count = hook->nelements(tensor);
    const size_t size = (size_t) count * sizeof(float);
    if (hook_point->value_count < 0 || hook_point->value_count + count > hook->expected_value_count ||
        hook->nbytes(tensor) != size || !hook->is_contiguous(tensor)) {
        hook_point->value_count = -1;
        return;
    }

    float *rows = hook_point->rows + hook_point->value_count;
    hook->tensor_get(tensor, rows, 0, size);
    for (int64_t i = 0; i < hook_point->operation_count; i++) {
        const struct operation *operation = &hook_point->operations[i];
        // llama.cpp may split a batch, and then `tensor` holds only some of its rows.
        const int64_t offset = operation->row_index * hook->width - hook_point->value_count;
        if (offset >= 0 && offset + hook->width <= count) {
            apply_operation(operation, rows + offset, hook->width);
        }
    }
    if (hook_point->operation_count) {
        hook->tensor_set(tensor, rows, 0, size);
    }
    hook_point->value_count += count;
}

// With `is_query`, returns whether the hook needs `tensor`. Otherwise, whether to continue the graph.
bool hedgelens_activation_hook(void *tensor, bool is_query, void *user_data) {
    const struct hook *hook = user_data;
    struct hook_point *hook_point = find_hook_point(hook, tensor);
    const bool is_stop_tensor = hook->stop_tensor_name && strcmp(hook->get_name(tensor), hook->stop_tensor_name) == 0;
    if (is_query) {
        return hook_point || is_stop_tensor;
    }
    if (hook_point) {
        capture_and_edit(hook, hook_point, tensor);
    }
    return !is_stop_tensor;  // false aborts the graph, and llama_decode still reports success
}
