from types import SimpleNamespace

import psutil
import pytest

from hedgelens import memory

HOST_TOTAL, HOST_AVAILABLE, HOST_SWAP = 1000, 800, 50
V1_UNLIMITED = 9223372036854771712
V2_CONTAINER = {"memory.max": 200, "memory.current": 120, "memory.swap.max": 0}
V1_CONTAINER = {"memory/memory.limit_in_bytes": 200, "memory/memory.usage_in_bytes": 120}
V1_STAT = "active_file 1\ninactive_file 1\ntotal_active_file 30\ntotal_inactive_file 40"
CASES = {
    "no cgroups": (None, {}, 1000, 850),
    "v2 unlimited": ("0::/", {"memory.max": "max", "memory.current": 120}, 1000, 850),
    "v2 above the host": ("0::/", {"memory.max": 5000, "memory.current": 120}, 1000, 850),
    "v2 container": ("0::/", V2_CONTAINER, 200, 80),
    "v2 page cache": (
        "0::/",
        V2_CONTAINER | {"memory.stat": "anon 50\nactive_file 30\ninactive_file 40"},
        200,
        150,
    ),
    "v2 swap": (
        "0::/",
        V2_CONTAINER | {"memory.swap.max": 30, "memory.swap.current": 10},
        200,
        100,
    ),
    "v2 usage above the limit": ("0::/", V2_CONTAINER | {"memory.current": 210}, 200, 0),
    "v2 limit on an ancestor": (
        "0::/job/step",
        {"job/memory.max": 300, "job/memory.current": 290, "job/step/memory.max": 400},
        300,
        60,
    ),
    "v1 unlimited": ("4:memory:/", {"memory/memory.limit_in_bytes": V1_UNLIMITED}, 1000, 850),
    "v1 container mounted as the root": ("4:memory:/docker/id\n0::/", V1_CONTAINER, 200, 130),
    "v1 page cache": ("4:memory:/", V1_CONTAINER | {"memory/memory.stat": V1_STAT}, 200, 200),
    "v1 memory and swap": (
        "3:cpu:/other\n4:memory:/",
        V1_CONTAINER
        | {"memory/memory.memsw.limit_in_bytes": 220, "memory/memory.memsw.usage_in_bytes": 125},
        200,
        95,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_cgroup_limits_cap_host_memory(monkeypatch, tmp_path, case):
    membership, files, expected_total, expected_available = CASES[case]
    if membership:
        (tmp_path / "membership").write_text(membership + "\n")
    for name, content in files.items():
        path = tmp_path / "cgroup" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{content}\n")
    host_memory = SimpleNamespace(total=HOST_TOTAL, available=HOST_AVAILABLE)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: host_memory)
    monkeypatch.setattr(psutil, "swap_memory", lambda: SimpleNamespace(free=HOST_SWAP))
    monkeypatch.setattr(memory, "_MEMBERSHIP_FILE", tmp_path / "membership")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path / "cgroup")
    assert memory.get_total_memory_bytes() == expected_total
    assert memory.get_available_memory_bytes() == expected_available
