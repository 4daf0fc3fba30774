"""Loading ggml, and the C files of `native/` that are compiled on first use."""

import ctypes
import functools
import hashlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from hedgelens.backend.bindings import llama_cpp
from hedgelens.errors import HedgelensError
from hedgelens.locations import get_native_directory, get_user_cache_directory

_COMPILER_FLAGS = ["-O3", "-ffp-contract=off", "-shared", "-fPIC"]
# These affect only speed. They follow llama.cpp's features, which were detected for this CPU.
_FLAGS_BY_FEATURE = {b"AVX2 = 1": "-mavx2", b"AVX512_VNNI = 1": "-mavx512vnni"}


@functools.cache
def load_native_library() -> ctypes.CDLL:
    """Load the activation hook and the sampler, compiling them if they are not cached.

    The file name is a hash of the source and the compiler command, so it is never stale.
    """
    features = llama_cpp.llama_print_system_info()
    source_directory = get_native_directory()
    command = [*shlex.split(os.environ.get("CC", "cc")), *_COMPILER_FLAGS]
    command += [flag for feature, flag in _FLAGS_BY_FEATURE.items() if feature in features]
    source = b"".join(path.read_bytes() for path in sorted(source_directory.glob("*.[ch]")))
    source_hash = hashlib.sha256(source + repr(command).encode()).hexdigest()[:20]
    library_path = get_user_cache_directory("tap") / f"{source_hash}.so"
    if not library_path.exists():
        with tempfile.TemporaryDirectory(dir=library_path.parent) as build_directory:
            output_path = Path(build_directory) / library_path.name
            source_paths = sorted(source_directory.glob("*.c"))
            try:
                subprocess.run([*command, *source_paths, "-o", output_path], check=True)
            except (OSError, subprocess.CalledProcessError) as error:
                raise HedgelensError(f"Capture needs a working C compiler (CC): {error}") from None
            output_path.replace(library_path)
    return ctypes.CDLL(str(library_path))


@functools.cache
def load_ggml() -> ctypes.CDLL:
    """Return the ggml that llama.cpp is linked against, not an unused copy from its wheel."""
    return ctypes.CDLL(llama_cpp.llama_cpp._lib._name)
