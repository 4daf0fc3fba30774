"""The placement of a model's layers on the CPU and the GPUs."""

import ctypes
import os
import sys
from dataclasses import dataclass, replace

from hedgelens.backend.native import load_ggml
from hedgelens.errors import InputError
from hedgelens.memory import get_available_memory_bytes
from hedgelens.models.shapes import ModelShape

GPU_LAYERS_VARIABLE = "HEDGELENS_GPU_LAYERS"
_MAX_HOST_KV_BYTES = 4e9  # of the KV cache in main memory
_MIN_KV_BYTES = 1e9
_WORKSPACE_BYTES = 1.5e9  # per GPU, for llama.cpp's graph, the logits and the driver
_KV_MEMORY_FRACTION = 0.8  # of spare GPU memory: attention masks grow with the KV cache too
_MIN_ACTIVATION_BYTES = 6e8
_ACTIVATION_MEMORY_FRACTION = 0.25  # of available main memory
_DISCRETE, _INTEGRATED, _ACCELERATOR = 1, 2, 3  # enum ggml_backend_dev_type


@dataclass(frozen=True)
class Gpu:
    name: str
    free_bytes: int
    shares_memory: bool = False  # with the CPU, as on a Mac


@dataclass(frozen=True)
class Placement:
    """The number of layers on `gpus`. As in llama.cpp, the output matrix counts as one layer."""

    gpus: tuple[Gpu, ...]
    gpu_layer_count: int
    layer_count: int
    max_kv_bytes: float = _MAX_HOST_KV_BYTES  # the maximum size of the KV cache
    max_activation_bytes: float = _MIN_ACTIVATION_BYTES  # captured for the running sequences

    @property
    def gpu_fraction(self) -> float:
        """The fraction of the model that is in GPU memory."""
        return self.gpu_layer_count / self.layer_count

    @property
    def main_memory_fraction(self) -> float:
        """The fraction of the model that counts against main memory."""
        return 1 if any(gpu.shares_memory for gpu in self.gpus) else 1 - self.gpu_fraction

    def __str__(self) -> str:
        if not self.gpu_layer_count:
            return "the CPU"
        gpu_names = " and ".join(gpu.name for gpu in self.gpus)
        if self.gpu_layer_count < self.layer_count:
            return f"{gpu_names} ({self.gpu_layer_count} of {self.layer_count} layers) and the CPU"
        return gpu_names


def plan_placement(shape: ModelShape) -> Placement:
    """Offload as many layers of `shape` as fit on the GPUs, with their part of a minimal KV cache.

    `HEDGELENS_GPU_LAYERS` overrides the number of layers. The memory limits of a batch follow
    the free memory if the whole model is in dedicated GPU memory, and are fixed otherwise.
    """
    gpus = find_gpus()
    layer_count = shape.layer_count + 1
    available_bytes = sum(max(gpu.free_bytes - _WORKSPACE_BYTES, 0) for gpu in gpus)
    gpu_layer_count = int(available_bytes / (shape.weight_bytes + _MIN_KV_BYTES) * layer_count)
    if setting := os.environ.get(GPU_LAYERS_VARIABLE):
        if not setting.isdecimal():
            raise InputError(f"{GPU_LAYERS_VARIABLE} is {setting!r}; expected a number of layers.")
        gpu_layer_count = int(setting)
        if gpu_layer_count and not gpus:
            raise InputError(
                f"{GPU_LAYERS_VARIABLE} is {setting}, but this build of llama.cpp finds no GPU."
            )
    gpu_layer_count = min(gpu_layer_count, layer_count)
    if not gpu_layer_count:
        return Placement((), 0, layer_count)
    spare_bytes = available_bytes * layer_count / gpu_layer_count - shape.weight_bytes
    kv_bytes = max(_KV_MEMORY_FRACTION * spare_bytes, _MIN_KV_BYTES)
    placement = Placement(gpus, gpu_layer_count, layer_count, kv_bytes)
    if placement.main_memory_fraction:
        return replace(placement, max_kv_bytes=min(kv_bytes, _MAX_HOST_KV_BYTES))
    activation_bytes = _ACTIVATION_MEMORY_FRACTION * get_available_memory_bytes()
    return replace(placement, max_activation_bytes=max(activation_bytes, _MIN_ACTIVATION_BYTES))


def find_gpus() -> tuple[Gpu, ...]:
    """Return the GPUs that llama.cpp would use: integrated ones only if none is discrete."""
    devices = _list_devices_by_type()
    return tuple(devices.get(_DISCRETE) or devices.get(_INTEGRATED, []))


def has_accelerator() -> bool:
    """Return whether a backend such as BLAS takes over some of the CPU's matmuls."""
    return _ACCELERATOR in _list_devices_by_type()


def _list_devices_by_type() -> dict[int, list[Gpu]]:
    ggml = load_ggml()
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    devices: dict[int, list[Gpu]] = {}
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        free_bytes, total_bytes = ctypes.c_size_t(), ctypes.c_size_t()
        ggml.ggml_backend_dev_memory(device, ctypes.byref(free_bytes), ctypes.byref(total_bytes))
        device_type = ggml.ggml_backend_dev_type(device)
        name = ggml.ggml_backend_dev_description(device).decode().strip()
        shares_memory = device_type == _INTEGRATED or sys.platform == "darwin"
        devices.setdefault(device_type, []).append(Gpu(name, free_bytes.value, shares_memory))
    return devices
