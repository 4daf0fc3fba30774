"""Keeping the last used model loaded between calls, while there is memory to spare.

A model is shared by the threads that use it, and is idle once the last has finished. An idle model
is freed before another is loaded, when available memory is low, when its file changes, after
`IDLE_TIMEOUT_SECONDS`, and at exit.
"""

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from hedgelens.memory import get_available_memory_bytes, get_total_memory_bytes
from hedgelens.models.gguf_names import list_split_files
lazy from hedgelens.backend.devices import GPU_LAYERS_VARIABLE
lazy from hedgelens.backend.loaded_model import Model

type _LoadedModel = Model  # an alias, so that the dataclass does not import llama.cpp

IDLE_TIMEOUT_SECONDS = 600.0
POLL_INTERVAL_SECONDS = 0.5
_RESERVED_MEMORY_FRACTION = 0.2  # of the total, which must stay available beside an idle model


@dataclass(eq=False)
class _ResidentModel:
    model: _LoadedModel
    path: Path
    signature: object
    user_count: int = 0
    last_used_time: float = 0.0


class _ModelPool:
    """The loaded models of this process. `_lock` guards `_residents` and their user counts."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Forget all models without freeing them, as a forked child must: they are its parent's."""
        self._lock = threading.RLock()
        self._residents: list[_ResidentModel] = []
        self._is_monitoring = False

    def acquire(self, path: Path, load_model: Callable[[Path], Model]) -> _ResidentModel:
        with self._lock:
            signature = _read_signature(path)
            matches = [other for other in self._residents if other.signature == signature]
            if matches:
                resident = matches[0]
            else:
                self.free_idle()
                resident = _ResidentModel(load_model(path), path, signature)
                self._residents.append(resident)
            resident.user_count += 1
            return resident

    def release(self, resident: _ResidentModel) -> None:
        with self._lock:
            resident.last_used_time = time.monotonic()
            self.free_idle()  # at most one model is idle
            resident.user_count -= 1
            self.free_idle(_is_expired)
            if self._residents and not self._is_monitoring:
                threading.Thread(target=self._monitor, name="idle-model", daemon=True).start()
                self._is_monitoring = True

    def free_idle(self, predicate: Callable[[_ResidentModel], bool] = lambda _: True) -> None:
        with self._lock:
            for resident in list(self._residents):
                if not resident.user_count and predicate(resident):
                    self._residents.remove(resident)
                    resident.model.close()

    def _monitor(self) -> None:
        while True:
            time.sleep(POLL_INTERVAL_SECONDS)
            with self._lock:
                self.free_idle(_is_expired)
                if not self._residents:
                    self._is_monitoring = False
                    return


_POOL = _ModelPool()
atexit.register(_POOL.free_idle)
os.register_at_fork(after_in_child=_POOL.reset)


@contextmanager
def use_resident_model(path: Path, load_model: Callable[[Path], Model]) -> Iterator[Model]:
    """Yield the model in the GGUF file `path`, calling `load_model` unless it is still loaded."""
    resident = _POOL.acquire(path, load_model)
    try:
        yield resident.model
    finally:
        _POOL.release(resident)


def release_models() -> None:
    """Free the main and GPU memory of every model that no call is using."""
    _POOL.free_idle()


def reserve_memory(byte_count: float) -> None:
    """Free the idle model if an allocation of `byte_count` would leave too little memory."""
    _POOL.free_idle(lambda _: _is_memory_low(byte_count))


def _is_memory_low(byte_count: float = 0) -> bool:
    reserved_bytes = _RESERVED_MEMORY_FRACTION * get_total_memory_bytes()
    return get_available_memory_bytes(includes_swap=False) - byte_count < reserved_bytes


def _is_expired(resident: _ResidentModel) -> bool:
    return (
        time.monotonic() - resident.last_used_time > IDLE_TIMEOUT_SECONDS
        or _read_signature(resident.path) != resident.signature
        or _is_memory_low()
    )


def _read_signature(path: Path) -> object:
    """Return a value that changes with the model's files and with the requested placement."""
    try:
        stats = [file.stat() for file in list_split_files(path)]
    except OSError:
        return object()  # equal to no other signature
    files = [(s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in stats]
    return files, os.environ.get(GPU_LAYERS_VARIABLE)
