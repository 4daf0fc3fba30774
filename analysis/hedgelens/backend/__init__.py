"""llama.cpp: the bindings, the activation hook, the KV cache and the batched decoder."""
