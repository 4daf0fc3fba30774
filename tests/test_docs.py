"""The manual's examples run, its links resolve, and it lists every study key."""

import re
from pathlib import Path

import pypdf
import pytest

from hedgelens import read_prompts
from hedgelens.api.probing import Probe
from hedgelens.api.project_experiments import load_registry
from hedgelens.config.study_files import load_study_config
from hedgelens.config.study_schema import build_study_schema
from tests import hub
from tests.project import ROOT, Project

REVISION_ARGUMENT = f"revision={hub.REVISIONS[hub.SMOLLM2_135M]!r}"
PAGES = [
    "README.md",
    "CHANGELOG.md",
    "native/README.md",
    *sorted(f"docs/{path.name}" for path in ROOT.glob("docs/*.md")),
]


def read_examples(page, language):
    """Return the code of each fenced block of `language` in the Markdown file `page`."""
    blocks = re.findall(rf"(?ms)^(`{{3,}}){language}\n(.*?)^\1$", (ROOT / page).read_text())
    return [code for _, code in blocks]


def read_first_example(page, language):
    return read_examples(page, language)[0]


def read_prose(path):
    """Return the Markdown file at `path` without its fenced blocks."""
    return re.sub(r"(?ms)^(`{3,}).*?^\1$", "", path.read_text())


def list_heading_ids(path):
    """Return the fragment identifier that GitHub gives each heading of `path`."""
    headings = re.findall(r"(?m)^#+ (.*)", read_prose(path))
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


@pytest.fixture
def empty_project(tmp_path, monkeypatch):
    """Return a project with no model and no cache, as the working directory."""
    monkeypatch.chdir(tmp_path)
    return Project.create(tmp_path)


def test_api_examples_run(empty_project):
    code, variables = "".join(read_examples("docs/api.md", "python")), {}
    exec(code.replace("layers=", f"{REVISION_ARGUMENT}, layers="), variables)
    assert len(variables["result"].curve) == 5
    assert variables["given"].prompts["response"][0].endswith("maybe.")
    assert variables["sweep"].curve["layer"].unique().tolist() == [5, 15, 25]
    assert variables["scores"].gain.has_interval
    assert variables["heatmap"].shape == (24, 5)
    assert variables["rollouts"]["sample"].nunique() == 8
    assert variables["forced"]["piece"][0] == b" probably"
    assert variables["steered"] > 2 * variables["plain"]  # along the next-token probe's direction


def test_readme_example_runs_in_an_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    code = read_first_example("README.md", "python").replace("range(1920,", "range(1984,")
    variables = {}
    exec(code.replace("layers=", f"{REVISION_ARGUMENT}, layers="), variables)
    [curve] = [value.curve for value in variables.values() if isinstance(value, Probe)]
    assert len(variables["prompts"]) == 16
    assert (curve["why"] == "").all()
    assert curve["low"][0] > 0.5
    assert "Held-out AUC" in Path("curve.svg").read_text()


@pytest.mark.slow
def test_tutorial_renders_a_paper_about_apologies(tmp_path):
    script = "".join(read_examples("docs/tutorial.md", "sh"))
    process = Project(tmp_path).run_process("bash", "-ec", script)
    assert process.returncode == 0, process.stderr
    project = Project(tmp_path / "apologies")
    page = (project.directory / "_site/paper/index.html").read_text()
    assert "<title>Does SmolLM2-135M-Instruct commit to an apology" in page
    assert "an apology better than" in page and "?@" not in page
    assert not re.search("(?i)confirmation|tbl-claims|hedge(?!lens|-token)", page)
    assert "figures/own-" in page
    pdf_pages = pypdf.PdfReader(project.directory / "_site/paper/hedgelens.pdf").pages
    pdf_text = "".join(pdf_page.extract_text() for pdf_page in pdf_pages)
    assert "Whereapologiesfall" in "".join(pdf_text.split())
    assert not project.find_stale_reasons("main")
    assert (project.directory / re.search(r"export .*?(\S+\.csv)", script)[1]).exists()


def test_example_experiment_is_cached_and_exported(project):
    code = read_first_example("docs/experiments.md", "python")
    name = re.search(r"@hedgelens.experiment\ndef (\w+)", code)[1]
    (project.directory / "analysis").mkdir(exist_ok=True)
    (project.directory / "analysis/example.py").write_text(code)
    assert name in project.find_stale_reasons("lite")
    process = project.run_process("hedgelens", "run", "lite")
    assert process.returncode == 0, process.stderr
    assert not project.find_stale_reasons("lite")
    assert project.run_process("hedgelens", "export", name, "lite").stdout.startswith('"id",')


def test_package_experiment_needs_one_file_and_one_registry_line(project):
    project.copy_package_source()
    directory = project.directory / "analysis/hedgelens/experiments"
    (directory / "early_events.py").write_text(read_first_example("docs/architecture.md", "python"))
    with (directory / "registry.py").open("a") as file:
        file.write("from . import early_events\nEXPERIMENTS += (early_events.EXPERIMENT,)\n")
    project.edit(
        "paper/studies/lite.toml", "controls = false", "controls = false\nearly_events = {}"
    )
    process = project.run_process("hedgelens", "prepare", "lite")
    assert process.returncode == 0, process.stderr
    assert re.findall(r"Computing (\S+)", process.stderr) == ["early-events"]
    assert "#tbl-early-events" in (project.directory / "paper/figures/report.md").read_text()


def test_study_and_prompt_examples_load(empty_project):
    study_path = empty_project.directory / "paper/studies/mine.toml"
    study_path.write_text(read_first_example("docs/studies.md", "toml"))
    config = load_study_config(study_path, build_full_schema())
    assert (config.controls, config.model.revision) == (None, None)
    Path("prompts.csv").write_text(read_first_example("docs/studies.md", "csv"))
    assert read_prompts("prompts.csv")["group"].tolist() == ["rain", "rain"]


def build_full_schema():
    """Return the study schema with the keys of every experiment."""
    return build_study_schema(load_registry(ROOT).list_settings_classes())


def test_every_study_key_is_documented():
    page = (ROOT / "docs/studies.md").read_text()
    tables = build_full_schema().model_json_schema()["$defs"].values()
    keys = {key for table in tables for key in table.get("properties", ())}
    assert {"max_tokens", "placebo_sets", "own_lead_ins"} <= keys
    assert {key for key in keys if not re.search(rf"\b{key}\b", page)} == set()


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    path = ROOT / page
    for target, fragment in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", read_prose(path)):
        target_path = path.parent / target if target else path
        assert target_path.exists()
        if fragment:
            assert fragment in list_heading_ids(target_path)
