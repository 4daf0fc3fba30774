"""Memory-mapped matrices, for those too large to copy in memory.

Cross-validation selects rows of a matrix repeatedly. If each selection is a memory-mapped temporary
file, the operating system keeps only the one in use resident.
"""

import math
import mmap
import os
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from hedgelens.memory import get_total_memory_bytes

# A fit needs under three times its matrix's size. Writing a mapped copy takes as long as the fit.
MIN_MAPPED_BYTES = min(2**32, get_total_memory_bytes() // 4)
_CHUNK_ROW_COUNT = 4096


class MappedRows(np.ndarray):
    """A memory-mapped array whose large row selections are also memory-mapped."""

    directory: Path

    def __getitem__(self, index: Any) -> Any:
        array = np.asarray(self)
        if not (isinstance(index, np.ndarray) and index.ndim == 1 and hasattr(self, "directory")):
            return array[index]
        row_indices = np.arange(len(self))[index]
        selection = allocate_zeros((len(row_indices), *self.shape[1:]), self.directory)
        for start in range(0, len(row_indices), _CHUNK_ROW_COUNT):
            chunk = slice(start, start + _CHUNK_ROW_COUNT)
            selection[chunk] = array[row_indices[chunk]]
        return selection

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array


def wrap_mapped_array(array: np.ndarray, directory: Path) -> np.ndarray:
    """Return a large float32 `array` as `MappedRows` backed by `directory`, and others as is."""
    if array.nbytes < MIN_MAPPED_BYTES or array.dtype != np.float32:
        return array
    mapped = array.view(MappedRows)
    mapped.directory = directory
    return mapped


def allocate_zeros(shape: tuple[int, ...], directory: Path) -> np.ndarray:
    """Return float32 zeros. From `MIN_MAPPED_BYTES`, they map an unlinked file in `directory`."""
    if (byte_count := 4 * math.prod(shape)) < MIN_MAPPED_BYTES:
        return np.zeros(shape, np.float32)
    directory.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=directory) as file:
        if hasattr(os, "posix_fallocate"):  # otherwise a full disk causes SIGBUS
            os.posix_fallocate(file.fileno(), 0, byte_count)
        return wrap_mapped_array(np.memmap(file, np.float32, "w+", shape=shape), directory)


def release_pages(array: np.ndarray) -> None:
    """Drop the resident pages of a read-only memory-mapped `array`. They reload on access."""
    if isinstance(array, np.memmap) and array.mode == "r" and isinstance(array.base, mmap.mmap):
        array.base.madvise(mmap.MADV_DONTNEED)
