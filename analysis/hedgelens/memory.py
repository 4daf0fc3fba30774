"""The memory that this process may use: the host's, capped by its cgroup v1 and v2 limits."""

from collections.abc import Iterator
from pathlib import Path

import psutil

_MEMBERSHIP_FILE = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# (limit file, usage file). A cgroup has the files of its own version only.
_MEMORY_FILES = (
    ("memory.max", "memory.current"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes"),
)
_V2_SWAP_FILES = ("memory.swap.max", "memory.swap.current")
_V1_MEMORY_AND_SWAP_FILES = ("memory.memsw.limit_in_bytes", "memory.memsw.usage_in_bytes")


def get_total_memory_bytes() -> int:
    """Return the host's physical memory, or the lowest cgroup memory limit if that is lower."""
    total_bytes = psutil.virtual_memory().total
    for directory in _find_cgroup_directories():
        for limit_file, _ in _MEMORY_FILES:
            if (limit := _read_byte_count(directory / limit_file)) is not None:
                total_bytes = min(total_bytes, limit)
    return total_bytes


def get_available_memory_bytes(*, includes_swap: bool = True) -> int:
    """Return the bytes that this process can still allocate, by default in memory and swap."""
    memory_bytes = min([psutil.virtual_memory().available, *_read_headrooms(*_MEMORY_FILES)])
    if not includes_swap:
        return memory_bytes
    swap_headrooms = _read_headrooms(_V2_SWAP_FILES, includes_page_cache=False)
    swap_bytes = min([psutil.swap_memory().free, *swap_headrooms])
    return min([memory_bytes + swap_bytes, *_read_headrooms(_V1_MEMORY_AND_SWAP_FILES)])


def _find_cgroup_directories() -> Iterator[Path]:
    """Yield this process's memory cgroups and their ancestors, whose limits apply to it too.

    A container may mount its own cgroup as the root, so the deeper directories need not exist.
    """
    if not _MEMBERSHIP_FILE.exists():
        return
    for line in _MEMBERSHIP_FILE.read_text(encoding="utf-8").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            relative_path = Path(path.lstrip("/"))
            for ancestor in (relative_path, *relative_path.parents):
                yield _CGROUP_ROOT / controllers / ancestor


def _read_headrooms(
    *file_pairs: tuple[str, str], includes_page_cache: bool = True
) -> Iterator[int]:
    """Yield the limit less the usage for each cgroup that sets a limit in one of `file_pairs`.

    With `includes_page_cache`, the page cache is subtracted from the usage: it is reclaimable.
    """
    for directory in _find_cgroup_directories():
        for limit_file, usage_file in file_pairs:
            if (limit := _read_byte_count(directory / limit_file)) is None:
                continue
            usage = _read_byte_count(directory / usage_file) or 0
            if includes_page_cache:
                usage = max(usage - _read_page_cache_bytes(directory), 0)
            yield max(limit - usage, 0)


def _read_page_cache_bytes(directory: Path) -> int:
    """Return the file-backed memory of the cgroup in `directory` and of its descendants."""
    lines = _read_cgroup_file(directory / "memory.stat").splitlines()
    counters = dict(line.split() for line in lines)
    prefix = "total_" if "total_inactive_file" in counters else ""  # cgroup v1
    return sum(int(counters.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _read_byte_count(path: Path) -> int | None:
    """Return the integer in `path`, or None if the file is unreadable or holds "max"."""
    text = _read_cgroup_file(path).strip()
    return int(text) if text.isdecimal() else None


def _read_cgroup_file(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8")
    except OSError:  # the controller is not enabled or not mounted
        return ""
