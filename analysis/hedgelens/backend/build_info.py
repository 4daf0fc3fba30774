"""The description of the installed llama.cpp build that manifests record."""

import subprocess

from hedgelens.backend.bindings import llama_cpp
from hedgelens.backend.loaded_model import Model
from hedgelens.errors import HedgelensError
from hedgelens.locations import get_native_directory


def get_cpu_features() -> str:
    """Return the CPU features that llama.cpp was compiled with."""
    return llama_cpp.llama_print_system_info().decode().strip(" |")


def describe_build(model: Model) -> dict[str, str]:
    """Return the llama.cpp version, backend and CPU features that `model` runs with.

    The version of a patched build ends in `+hedgelens.h<checksum of the patches and kernels>`.
    """
    return {
        "llama_cpp": llama_cpp.__version__,
        "backend": str(model.placement) if model.placement.gpu_layer_count else "CPU",
        "features": get_cpu_features(),
    }


def check_is_built_from_source() -> None:
    """Raise `HedgelensError` unless the installed llama.cpp was built from the current `native/`.

    The expected version is computed as in `native/build.sh`.
    """
    directory = get_native_directory()
    paths = *sorted(directory.glob("patches/*.patch")), *sorted(directory.glob("exact/*"))
    source = b"".join(path.read_bytes() for path in (*paths, directory / "vectors.h"))
    cksum_output = subprocess.run(["cksum"], input=source, capture_output=True, check=True).stdout
    checksum = cksum_output.split()[0].decode()
    requirement = (directory / "source.txt").read_text(encoding="utf-8").split()[0]
    expected_version = f"{requirement.partition('==')[2]}+hedgelens.h{checksum}"
    if llama_cpp.__version__ != expected_version:
        raise HedgelensError(
            "The installed llama.cpp was not built from native/: its version is "
            f"{llama_cpp.__version__}; expected {expected_version}. Run `make install` or "
            "`hedgelens build` first."
        )
