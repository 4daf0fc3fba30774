"""The generated files: when they are rewritten, and the templates that they come from."""

import re
import shutil

import pytest

from hedgelens.reporting.explorer.data import build_explorer_files
from hedgelens.reporting.markdown import Markdown
from hedgelens.reporting.pages.check import ExhibitPage, collect_check_values
from hedgelens.reporting.pages.report import collect_report_values, render_report_exhibits
from hedgelens.reporting.site.preparing import prepare_site
from tests.project import ROOT

pytestmark = pytest.mark.usefixtures("chart_specifications")

PROJECT_EXPERIMENT = """
import hedgelens

@hedgelens.experiment
def count_responses(run) -> int:
    return len(run.responses)
"""


def prepare_report(project):
    """Prepare the site of the study "lite", and return the path of its report."""
    prepare_site(project.load_results("lite"))
    return project.directory / "paper/figures/report.md"


def list_leaf_types(value):
    if type(value) is dict:
        return list_leaf_types(list(value.values()))
    if type(value) is list:
        return set().union(*map(list_leaf_types, value))
    return {type(value)}


def test_template_values_are_plain_and_documented(project):
    results = project.load_results()
    exhibits = render_report_exhibits(results)
    page = ExhibitPage("the report", "index.html", list(exhibits.values()))
    manual = (ROOT / "docs/site.md").read_text().partition("## Templates")[2].partition("\n## ")[0]
    documented_names = set(re.findall(r"`(\w+)`", manual))
    for values in (
        collect_report_values(results, exhibits),
        collect_check_values(results, [page], ""),
    ):
        assert {str, Markdown} <= list_leaf_types(values) <= {str, Markdown, int, float, bool}
        assert values.keys() - documented_names == set()


def test_project_template_overrides_the_default(project):
    template_path = project.directory / "paper/templates/report.md.jinja"
    template_path.write_text('{{ "*" }} {{ response_count|format_count("response") }}')
    assert prepare_report(project).read_text() == r"\* 24 responses"


def test_templates_of_version_0_3_are_ignored_with_one_message(project, capfd):
    directory = project.directory / "paper/templates"
    shutil.rmtree(directory)
    directory.mkdir()
    for name in ("report.md", "check.md"):
        (directory / name).write_text("{{ results.lab.path.stem }}")
    assert "## Summary of findings" in prepare_report(project).read_text()
    [message] = capfd.readouterr().err.splitlines()
    assert "Ignoring paper/templates/report.md and paper/templates/check.md" in message


def test_files_are_rewritten_only_when_a_source_changes(project):
    prepare_report(project).write_text("unchanged")
    assert prepare_report(project).read_text() == "unchanged"
    (project.directory / "analysis").mkdir()
    (project.directory / "analysis/helpers.py").write_text("LIMIT = 1")
    assert "## Summary of findings" in prepare_report(project).read_text()


def test_project_experiment_has_a_key_and_no_section(project):
    headings = re.findall("^#.*", prepare_report(project).read_text(), re.MULTILINE)
    (project.directory / "analysis").mkdir()
    (project.directory / "analysis/counting.py").write_text(PROJECT_EXPERIMENT)
    project.load_pipeline("lite").run()
    report_path = prepare_report(project)
    assert headings and re.findall("^#.*", report_path.read_text(), re.MULTILINE) == headings
    assert "{#key-count_responses}" in report_path.with_name("check.md").read_text()


def test_explorer_files_keep_the_keys_that_version_0_3_scripts_read(finished_project):
    files = dict(build_explorer_files(finished_project.load_results()))
    index_keys = "words responses probes kinds example threshold thresholds offsets floor pairs"
    assert {*index_keys.split(), "hedgeColour", "grounded"} <= files["index"].keys()
    assert [probe["key"] for probe in files["index"]["probes"]] == [
        "calibrated",
        "direct",
        "recursive",
    ]
    assert list(files["index"]["example"]) == ["response", "anchor", "offset"]
    assert " ".join(files["answer-0"]) == "prompt tokens hedges cells mass truth rollouts"
    assert " ".join(files["events-direct-0"][0]) == "kind response anchor offset extent context"
    assert " ".join(files["pairs"]) == "pairs offsets shares"
    placeholders = set(re.findall(r'word="(\w+)"', (ROOT / "paper/explorer.qmd").read_text()))
    assert {"unsaid_above", "sweep_threshold"} <= placeholders <= files["index"]["words"].keys()
