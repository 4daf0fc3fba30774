"""Run the README's example unchanged in a temporary directory, and copy its figure to docs/."""

import contextlib
import shutil
import tempfile

from tests.project import ROOT
from tests.test_docs import read_first_example

with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    exec(read_first_example("README.md", "python"))
    shutil.copy("curve.svg", ROOT / "docs/example.svg")
