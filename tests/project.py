"""Throwaway copies of the paper project."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from hedgelens.cache.entries import Cache
from hedgelens.config.study_files import load_study_config
from hedgelens.config.study_schema import build_study_schema
from hedgelens.pipeline.pipeline import load_pipeline
from hedgelens.reporting.results import Results
lazy from hedgelens.api.project_experiments import load_registry

ROOT = Path(__file__).parents[1]
MARKUP_TEXT = "=1+1 </script> $x$ @fig-1 {{< include x >}} a|b {{ 7*7 }} *c* `d` #e <b>"

# A random model writes random bytes, so its "words" are single letters.
TINY_STUDY = """
extends = "small"
[model]
name = "../../model.gguf"
[target]
name = "hedge"
[decoding]
max_tokens = 80
[corpus]
words = "../words/letters.txt"
[probes]
offsets = 5
layers = [1, 2]
[diagonals]
min_length = 1
[controls]
placebo_offsets = [2]
observer = "twin"
word_lists = { named = "../words/letters.txt", modals = false }
[grounding]
sites = 6
pairs = 8
max_firing_rate = 0.99
falls_from = 0.3
falls_to = 0.25
observer = "twin"
steering = { sites = 5 }
cue = { sites = 6 }
transplant = { design = "../prompts/tiny.toml", cues_per_lead_in = 2 }
[extensions]
sizes = ["twin"]
[conditions]
twin = { label = "Twin", kind = "model", model = { name = "../../twin.gguf" }, temperature = 1.0 }
anti-hedge = { first = 12 }
terms = { label = "Terms", kind = "uptake", prompts = "../prompts/terms.csv", first = 18 }
[conditions.inoculated]
label = "Warned"
kind = "uptake"
against = "terms"
prompts = "../prompts/terms.csv"
first = 18
earlier = [{ role = "user", content = "No new words." }, { role = "assistant", content = "Fine." }]
"""
TINY_DESIGN = f"""
[choices.hedge]
cues = {[[f"{n}a", f"{n}b"] for n in range(6)]}
lead_ins = {[[f"Q{n}?", f"Well {n}"] for n in range(6)]}
[choices.other]
word = "x"
against = "y"
cues = {[[f"{n}a", f"{n}b"] for n in range(6)]}
lead_ins = {[[f"Q{n}?", f"Then {n}"] for n in range(6)]}
"""
LITE_STUDY = 'extends = "tiny"\nfollowup = false\ncontrols = false\n'


def read_study_config(path):
    settings_classes = load_registry(ROOT).list_settings_classes()
    return load_study_config(path, build_study_schema(settings_classes))


class Project:
    def __init__(self, directory):
        self.directory = directory

    @classmethod
    def create(cls, directory, model=None, twin=None):
        shutil.copytree(
            ROOT / "paper", directory / "paper", ignore=shutil.ignore_patterns("figures", "checks")
        )
        for name in ("_quarto.yml", "_environment"):
            shutil.copy(ROOT / name, directory)
        if model:
            shutil.copy(model, directory / "model.gguf")
            shutil.copy(twin or model, directory / "twin.gguf")
            (directory / "paper/studies/tiny.toml").write_text(TINY_STUDY)
            (directory / "paper/studies/lite.toml").write_text(LITE_STUDY)
            (directory / "paper/prompts/tiny.toml").write_text(TINY_DESIGN)
            (directory / "paper/words/letters.txt").write_text("\n".join("abcdefghijklm"))
        return cls(directory)

    def copy(self, directory):
        return Project(shutil.copytree(self.directory, directory))

    def drop_arrays(self):
        """Delete what git ignores, as in a fresh clone."""
        shutil.rmtree(self.directory / "cache/arrays")

    def edit(self, name, old, new):
        path = self.directory / name
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new, 1))

    def load_pipeline(self, study="tiny", may_compute=True):
        cache = Cache(self.directory / "cache", may_compute=may_compute)
        path = self.directory / f"paper/studies/{study}.toml"
        return load_pipeline(path, cache, load_registry(self.directory))

    def load_results(self, study="tiny"):
        return Results(self.load_pipeline(study, may_compute=False), self.directory / "paper")

    def find_stale_reasons(self, study="tiny"):
        statuses = self.load_pipeline(study, may_compute=False).get_statuses()
        return {
            name: status.stale_reason for name, status in statuses.items() if status.stale_reason
        }

    def list_entries(self):
        paths = (self.directory / "cache").glob("*/[!.]*/*")
        return {path.relative_to(self.directory / "cache").as_posix() for path in paths}

    def copy_package_source(self):
        """From here on, commands run a copy of the package that the test may edit."""
        for name in ("analysis", "native"):
            shutil.copytree(ROOT / name, self.directory / name)

    def run_process(self, *arguments, **environment):
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        import_paths = [str(self.directory / "analysis"), str(ROOT / "analysis")]
        source = {"PATH": path, "PYTHONPATH": os.pathsep.join(import_paths)}
        options = {"cwd": self.directory, "capture_output": True, "text": True, "timeout": 1800}
        return subprocess.run(arguments, env=os.environ | source | environment, **options)
