"""Minimal ctypes bindings to ggml, for computing one operation on the CPU."""

import ctypes
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p

import numpy as np

from hedgelens.backend.native import load_ggml

F32, F16, Q8_0, I32 = 0, 1, 8, 26
_LIBRARY = load_ggml()


class _InitParams(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _to_c_argument(value):
    c_type = {int: c_int64, float: c_float, bool: c_bool}.get(type(value))
    return c_type(value) if c_type else value


def call_ggml(name, *arguments):
    """Call `ggml_<name>` and return a pointer. An int is passed as int64, a float as float32."""
    function = _LIBRARY[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*map(_to_c_argument, arguments)))


def find_exact_buffer_type():
    address = call_ggml(
        "backend_reg_get_proc_address",
        call_ggml("backend_cpu_reg"),
        b"ggml_backend_dev_get_extra_bufts",
    )
    device = call_ggml("backend_reg_dev_get", call_ggml("backend_cpu_reg"), 0)
    buffer_types = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address.value)(device)
    for buffer_type in buffer_types:
        assert buffer_type, "this build is not patched"
        if ctypes.string_at(call_ggml("backend_buft_name", c_void_p(buffer_type))) == b"CPU_EXACT":
            return c_void_p(buffer_type)


class Graph:
    def __init__(self):
        self._contexts, self._buffers = [], []

    def _create_context(self):
        self._contexts.append(call_ggml("init", _InitParams(1 << 20, None, True)))
        return self._contexts[-1]

    def _allocate_tensors(self, context, buffer_type=None):
        buffer_type = buffer_type or call_ggml("backend_cpu_buffer_type")
        self._buffers.append(call_ggml("backend_alloc_ctx_tensors_from_buft", context, buffer_type))

    def create_tensor(self, tensor_type, values, shape=None, buffer_type=None):
        """Copy `values` to a new tensor. `shape`, in NumPy order, is only for quantised values."""
        context, values = self._create_context(), np.ascontiguousarray(values)
        sizes = [*reversed(shape or values.shape), 1, 1, 1][:4]
        tensor = call_ggml("new_tensor_4d", context, c_int(tensor_type), *sizes)
        self._allocate_tensors(context, buffer_type)
        call_ggml("backend_tensor_set", tensor, c_void_p(values.ctypes.data), 0, values.nbytes)
        return tensor

    def compute_operation(self, operation, *arguments, thread_count):
        context, backend = self._create_context(), call_ggml("backend_cpu_init")
        result = call_ggml(operation, context, *arguments)
        graph = call_ggml("new_graph", context)
        call_ggml("build_forward_expand", graph, result)
        self._allocate_tensors(context)
        call_ggml("backend_cpu_set_n_threads", backend, c_int(thread_count))
        call_ggml("backend_graph_compute", backend, graph)
        values = np.empty(call_ggml("nelements", result).value, np.float32)
        call_ggml("backend_tensor_get", result, c_void_p(values.ctypes.data), 0, values.nbytes)
        call_ggml("backend_free", backend)
        return values

    def free(self):
        for buffer in self._buffers:
            call_ggml("backend_buffer_free", buffer)
        for context in self._contexts:
            call_ggml("free", context)
