"""Installing the patched llama.cpp into a pip environment."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from hedgelens.errors import HedgelensError
from hedgelens.locations import get_native_directory


def install_patched_build() -> None:
    """Build the patched llama-cpp-python and, if that succeeds, replace the installed one."""
    pip_options = ["--quiet", "--no-deps", "--force-reinstall"]
    install_command = [sys.executable, "-m", "pip", "install", *pip_options]
    with tempfile.TemporaryDirectory() as temporary_directory:
        build_directory = Path(temporary_directory, "build")
        try:
            build_command = [
                "sh",
                str(get_native_directory() / "build.sh"),
                "patched",
                str(build_directory),
            ]
            subprocess.run(build_command, env=os.environ | {"PYTHON": sys.executable}, check=True)
            subprocess.run([*install_command, *build_directory.glob("*.whl")], check=True)
        except subprocess.CalledProcessError:
            raise HedgelensError(
                "The build failed; see the output above. It needs pip, patch, a C and C++ "
                "compiler, and the package index."
            ) from None
    print("The patched llama.cpp is installed.")
