"""Run the examples of docs/interventions.md in a temporary directory, and copy their figures."""

import contextlib
import shutil
import tempfile

from tests.project import ROOT
from tests.test_interventions_page import FIGURES, run_examples

with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
    run_examples()
    for name in FIGURES:
        shutil.copy(name, ROOT / "docs" / name)
