"""These tests need no GPU: they mock ggml's device list."""

import resource
import sys
from types import SimpleNamespace

import psutil
import pytest

from hedgelens import HedgelensError
from hedgelens.backend import devices
from hedgelens.backend.devices import Gpu, plan_placement
from hedgelens.backend.limits import plan_slots
from hedgelens.backend.loaded_model import Model
from hedgelens.backend.requests import Request
from hedgelens.models.shapes import ModelShape
from hedgelens.models.sources import read_file_shape
from hedgelens.models.weights import Footprint
from hedgelens.pipeline.resources import estimate_resources
from tests import architectures

GB = 10**9
LARGE_SHAPE = ModelShape(30, 2816, 225_000, 17 * GB, "gemma4")


@pytest.fixture
def mock_gpus(monkeypatch):
    return lambda *gpus: monkeypatch.setattr(devices, "find_gpus", lambda: gpus)


@pytest.mark.parametrize(
    ("free_gigabytes", "expected_description"),
    [
        ([], "the CPU"),
        ([1], "the CPU"),
        ([12], "G (18 of 31 layers) and the CPU"),
        ([24], "G"),
        ([12, 12], "G and G"),
    ],
)
def test_placement_offloads_as_many_layers_as_fit(mock_gpus, free_gigabytes, expected_description):
    mock_gpus(*(Gpu("G", size * GB) for size in free_gigabytes))
    placement = plan_placement(LARGE_SHAPE)
    assert str(placement) == expected_description
    assert (
        placement.gpu_fraction * (LARGE_SHAPE.weight_bytes + placement.max_kv_bytes)
        <= sum(free_gigabytes) * GB
    )


@pytest.mark.parametrize(
    ("gpus", "gpu_layers", "main_gigabytes", "expected_slot_count"),
    [
        ([], "", 128, 40),
        ([Gpu("G", 80 * GB)], "", 128, 240),
        ([Gpu("G", 40 * GB)] * 2, "", 128, 240),
        ([Gpu("G", 28 * GB)], "", 128, 120),  # limited by the KV cache
        ([Gpu("G", 80 * GB)], "", 5, 80),  # limited by the captured activations
        ([Gpu("G", 80 * GB)], "5", 128, 40),  # most of the KV cache is in main memory
        ([Gpu("G", 80 * GB, shares_memory=True)], "", 128, 40),
    ],
)
def test_batch_size_follows_free_memory(
    mock_gpus, monkeypatch, gpus, gpu_layers, main_gigabytes, expected_slot_count
):
    mock_gpus(*gpus)
    monkeypatch.setenv(devices.GPU_LAYERS_VARIABLE, gpu_layers)
    monkeypatch.setattr(devices, "get_available_memory_bytes", lambda: main_gigabytes * GB)
    placement = plan_placement(LARGE_SHAPE)
    model = SimpleNamespace(shape=LARGE_SHAPE, placement=placement, width=2816, is_recurrent=False)
    requests = [Request("", [1] * 56, max_tokens=200)] * 240
    assert plan_slots(model, requests, 6) == (expected_slot_count, 256 * expected_slot_count)


def test_gpu_layers_variable_overrides_placement(mock_gpus, monkeypatch):
    mock_gpus(Gpu("G", 12 * GB))
    for setting, expected_count in (("0", 0), ("25", 25), ("99", 31)):
        monkeypatch.setenv(devices.GPU_LAYERS_VARIABLE, setting)
        assert plan_placement(LARGE_SHAPE).gpu_layer_count == expected_count
    mock_gpus()
    with pytest.raises(HedgelensError, match="finds no GPU"):
        plan_placement(LARGE_SHAPE)


@pytest.mark.parametrize(("shares_memory", "uses_main_memory"), [(True, True), (False, False)])
def test_unified_memory_weights_count_against_main_memory(
    project, mock_gpus, monkeypatch, shares_memory, uses_main_memory
):
    mock_gpus(Gpu("G", 40 * GB, shares_memory))
    monkeypatch.setattr(
        "hedgelens.inference.model_handle.estimate_footprint", lambda *_: Footprint(LARGE_SHAPE)
    )
    pipeline = project.load_pipeline("lite")
    needs = estimate_resources(pipeline.context, pipeline.corpora)
    assert (needs.memory_bytes > 17 * GB) == uses_main_memory
    assert needs.gpu_memory_bytes > 17 * GB


def test_kv_cache_size_is_read_from_header(tmp_path, tiny_gguf_path):
    model_path = architectures.write_gemma4(tmp_path / "m.gguf", tiny_gguf_path)
    assert read_file_shape(model_path) == ModelShape(
        3, 64, 4 * (2 * 32 + 64 + 2 * 32), model_path.stat().st_size, "gemma4"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="relies on a limit to the address space")
def test_failed_allocation_raises_memory_error(tmp_path, tiny_gguf_path):
    model_path = architectures.write_gemma4(
        tmp_path / "m.gguf", tiny_gguf_path, layer_count=12, width=4096
    )
    Model(tiny_gguf_path).close()
    original_limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(
        resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 3 * 10**7, original_limits[1])
    )
    try:
        with pytest.raises(HedgelensError, match=r"not enough memory for m.gguf on the CPU"):
            Model(model_path)
    finally:
        resource.setrlimit(resource.RLIMIT_AS, original_limits)
