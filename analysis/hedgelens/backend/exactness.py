"""Whether a run is exact: bit-identical on every machine."""

import ctypes

from hedgelens.backend.devices import has_accelerator
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.native import load_ggml

# These have exactness tests. Another architecture's graph may take constants from libm.
EXACT_ARCHITECTURES = ("llama", "gpt2", "qwen2", "qwen3", "gemma4")


def has_exact_kernels() -> bool:
    """Return whether the installed llama.cpp was built with the kernels of `native/exact`."""
    return hasattr(load_ggml(), "ggml_exact_fallbacks")


def may_be_exact(model: Model) -> bool:
    """Return whether the build, the devices and the architecture of `model` allow exact runs."""
    is_cpu_only = not model.placement.gpu_layer_count and not has_accelerator()
    return has_exact_kernels() and is_cpu_only and model.architecture in EXACT_ARCHITECTURES


def count_fallbacks() -> int:
    """Return the number of graph nodes that this thread has computed with an inexact kernel.

    A run is exact if `may_be_exact` is true and this count does not change during it.
    """
    if not has_exact_kernels():
        return 0
    get_fallback_count = load_ggml().ggml_exact_fallbacks
    get_fallback_count.restype = ctypes.c_int64
    return get_fallback_count()
