"""The activation hook: the Python side of `native/activation_hook.c`."""

import ctypes
from collections.abc import Mapping, Sequence

import numpy as np

from hedgelens.backend.bindings import llama_cpp
from hedgelens.backend.native import load_ggml, load_native_library
from hedgelens.backend.requests import HookPoint
from hedgelens.backend.row_edits import Operation

_GGML_FUNCTIONS = (
    "ggml_get_name",
    "ggml_nelements",
    "ggml_nbytes",
    "ggml_is_contiguous",
    "ggml_backend_tensor_get",
    "ggml_backend_tensor_set",
)

type LayerOperations = Mapping[int, Sequence[tuple[int, Operation]]]  # with row indices, by layer


class _OperationStruct(ctypes.Structure):
    _fields_ = (
        ("row_index", ctypes.c_int64),
        ("kind", ctypes.c_int64),
        ("vector", ctypes.c_void_p),
    )


class _HookPointStruct(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("rows", ctypes.c_void_p),
        ("operations", ctypes.POINTER(_OperationStruct)),
        ("operation_count", ctypes.c_int64),
        ("value_count", ctypes.c_int64),
    )


class _HookStruct(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_void_p) for name in _GGML_FUNCTIONS),
        ("hook_points", ctypes.POINTER(_HookPointStruct)),
        ("hook_point_count", ctypes.c_int64),
        ("expected_value_count", ctypes.c_int64),
        ("width", ctypes.c_int64),
        ("stop_tensor_name", ctypes.c_char_p),
    )


def _get_tensor_name(hook_point: HookPoint) -> bytes:
    return (hook_point if isinstance(hook_point, str) else f"l_out-{hook_point}").encode()


class ActivationHook:
    """Captures and edits the rows of selected tensors, for one `llama_decode` call at a time.

    Each graph is aborted after `stop_layer`, unless that is `None`.
    """

    def __init__(self, width: int, stop_layer: int | None) -> None:
        functions = (ctypes.cast(load_ggml()[name], ctypes.c_void_p) for name in _GGML_FUNCTIONS)
        self._struct = _HookStruct(*functions, width=width)
        if stop_layer is not None:
            self._struct.stop_tensor_name = _get_tensor_name(stop_layer)
        self._width = width
        self._buffers: dict[bytes, np.ndarray] = {}

    def install_callback(self, params: llama_cpp.llama_context_params) -> None:
        """Set this hook as the eval callback in `params`."""
        callback = load_native_library().hedgelens_activation_hook
        params.cb_eval = ctypes.cast(callback, llama_cpp.ggml_backend_sched_eval_callback)
        params.cb_eval_user_data = ctypes.c_void_p(ctypes.addressof(self._struct))

    def prepare_batch(
        self, hook_points: Sequence[HookPoint], row_count: int, operations: LayerOperations
    ) -> None:
        """Allocate `row_count` rows for each hook point, and register `operations`."""
        self._hook_points = hook_points
        self._operations = operations  # keeps the vectors alive: C holds only their addresses
        operation_fields = {}
        for layer, items in operations.items():
            operation_structs = [
                _OperationStruct(row_index, kind, vector.ctypes.data)
                for row_index, (kind, vector) in items
            ]
            array = (_OperationStruct * len(items))(*operation_structs)
            operation_fields[_get_tensor_name(layer)] = array, len(items)
        names = {*map(_get_tensor_name, hook_points), *operation_fields}
        self._buffers = {name: np.empty((row_count, self._width), np.float32) for name in names}
        structs = [
            _HookPointStruct(name, buffer.ctypes.data, *operation_fields.get(name, ()))
            for name, buffer in self._buffers.items()
        ]
        self._struct.hook_points = (_HookPointStruct * len(structs))(*structs)
        self._struct.hook_point_count = len(structs)
        self._struct.expected_value_count = row_count * self._width

    def collect_activations(self) -> dict[HookPoint, np.ndarray] | None:
        """Return the activations by hook point, each of shape `(row_count, width)`.

        Returns `None` if any hook point did not produce exactly one row per token.
        """
        structs = self._struct.hook_points[: self._struct.hook_point_count]
        if any(struct.value_count != self._struct.expected_value_count for struct in structs):
            return None
        return {point: self._buffers[_get_tensor_name(point)] for point in self._hook_points}
