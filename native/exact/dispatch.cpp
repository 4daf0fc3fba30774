// Dispatches each node to an exact kernel, and counts the nodes that fall back to an inexact one.

#include "kernels.h"

#ifdef GGML_EXACT
namespace ggml::exact {

static thread_local int64_t fallback_count = 0;

static bool is_unquantised(const ggml_tensor * tensor) {
    const ggml_type type = tensor->type;
    return type == GGML_TYPE_F32 || type == GGML_TYPE_F16 || type == GGML_TYPE_BF16 || type == GGML_TYPE_I32;
}

// Returns whether upstream's kernel only copies values, rounds each once, or sums a row sequentially.
static bool is_exact_upstream(const ggml_tensor * node) {
    switch (node->op) {
    case GGML_OP_MUL_MAT:
    case GGML_OP_MUL_MAT_ID: return is_packed(node->src[0]);
    case GGML_OP_GET_ROWS: return is_unquantised(node->src[0]) || node->src[0]->type == GGML_TYPE_Q8_0;
    case GGML_OP_SCALE: return ggml_get_op_params_f32(node, 1) == 0;
    case GGML_OP_ADD:
    case GGML_OP_MUL:
    case GGML_OP_DIV:
    case GGML_OP_CLAMP:
    case GGML_OP_SUM_ROWS:
    case GGML_OP_SET_ROWS:
    case GGML_OP_CONCAT:
    case GGML_OP_CONT:
    case GGML_OP_CPY: return is_unquantised(node) && is_unquantised(node->src[0]);
    default: return false;
    }
}

// Fuses a normalisation with the multiplication by its gain if possible. Returns the node count.
static int compute_fused_normalisation(ComputeParams params, const ggml_cgraph * graph, int index) {
    ggml_tensor * node = graph->nodes[index];
    const ggml_op fused_ops[] = { node->op, GGML_OP_MUL };
    if (ggml_can_fuse(graph, index, fused_ops, 2)) {
        ggml_tensor * product = graph->nodes[index + 1];
        if (product->src[0] == node && compute_normalisation(params, node, product->src[1], product)) {
            return 2;
        }
    }
    return compute_normalisation(params, node, nullptr, node);
}

static int dispatch_node(ComputeParams params, const ggml_cgraph * graph, int index) {
    ggml_tensor * node = graph->nodes[index];
    switch (node->op) {
    case GGML_OP_RMS_NORM:
    case GGML_OP_NORM: return compute_fused_normalisation(params, graph, index);
    case GGML_OP_GLU:
    case GGML_OP_UNARY: return compute_activation(params, node);
    case GGML_OP_FLASH_ATTN_EXT: return compute_attention(params, node);
    case GGML_OP_MUL_MAT: return compute_float_matmul(params, node);
    case GGML_OP_ARGSORT: return compute_argsort(params, node);
    case GGML_OP_ROPE: return compute_rope(params, node);
    case GGML_OP_SOFT_MAX: return compute_softmax(params, node);
    default: return 0;
    }
}

}  // namespace ggml::exact

int ggml_exact_compute(const ggml_compute_params * params, const ggml_cgraph * graph, int index) {
    using namespace ggml::exact;
    const ggml_tensor * node = graph->nodes[index];
    if (ggml_is_empty(node)) {
        return 1;
    }
    const int computed_count = params->use_ref ? 0 : dispatch_node(params, graph, index);
    // Without a cell list, attention sums in KV cache storage order, which depends on the batch.
    const bool is_unordered = node->op == GGML_OP_FLASH_ATTN_EXT && !node->src[5];
    fallback_count += params->ith == 0 && (is_unordered || !(computed_count || is_exact_upstream(node)));
    return computed_count;
}

int64_t ggml_exact_fallbacks(void) {
    return ggml::exact::fallback_count;
}
#endif
