"""paper/index.qmd on a small study and on the committed records, and the `Paper` class."""

import re
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import hedgelens
from hedgelens import HedgelensError, Paper
from hedgelens.inference.model_handle import ModelHandle
from hedgelens.reporting import authoring
from hedgelens.reporting.checks import Check, save_check
from hedgelens.reporting.contents import get_exhibit
from hedgelens.reporting.findings import Finding, Verdict
from hedgelens.reporting.pages.rendered_exhibits import render_exhibit
from hedgelens.reporting.provenance import hash_results
from hedgelens.reporting.results import Results
from hedgelens.reporting.site.preparing import find_paper_labels
from hedgelens.stats.estimates import Estimate
from tests.project import ROOT, Project
from tests.reporting.paper_study import make_tiny_study_main

SOURCE = (ROOT / "paper/index.qmd").read_text()
CELLS = re.findall(r"^```\{python\}\n(.*?)^```", SOURCE, re.MULTILINE | re.DOTALL)
EXPRESSIONS = re.findall(r"`\{python\} (.+?)`", SOURCE)


@pytest.fixture(scope="module")
def paper_project(finished_project, tmp_path_factory):
    project = finished_project.copy(tmp_path_factory.mktemp("paper") / "project")
    make_tiny_study_main(project)
    return project


@pytest.fixture
def create_paper(finished_project, tmp_path, monkeypatch):
    """A function that returns a `Paper` with the source `text` and the one finding "effect"."""

    def create(verdict, halves=(), text=""):
        finding = Finding("effect", "Is {a_hedge} predicted?", "", [Estimate()], verdict, halves)
        monkeypatch.setattr(authoring, "collect_findings", lambda results: {"effect": finding})
        (tmp_path / "page.qmd").write_text(text)
        return Paper(finished_project.load_results(), tmp_path / "page.qmd")

    return create


def test_every_cell_and_inline_expression_evaluates(
    paper_project, monkeypatch, capsys, chart_specifications
):
    results = paper_project.load_results("main")
    monkeypatch.chdir(results.paper_directory)
    monkeypatch.setattr(hedgelens, "results", lambda: results)
    monkeypatch.setattr(ModelHandle, "load", lambda _: pytest.fail("a model was loaded"))
    namespace = {}
    for cell in CELLS:
        exec(cell, namespace)
    output = capsys.readouterr().out

    labels = find_paper_labels(results)
    assert len(labels) == SOURCE.count("paper.show(") > 0 and chart_specifications
    assert [label for label in labels if f"check.qmd#code-{label})" not in output] == []
    assert [label for label in labels if f"::: {{#{label}}}" not in SOURCE] == []
    assert "nothing to show" not in output
    assert "no longer support all of the text" in output  # the model is random

    guards = {text for text in EXPRESSIONS if re.match(r"paper\.(assumes|headline)", text)}
    warnings = {eval(guard, namespace).data for guard in guards} - {"[]{}"}
    assert warnings == set(namespace["paper"].list_warnings()) != set()
    table = pd.read_csv("figures/numbers.csv", keep_default_na=False).set_index("expression")
    assert set(table.index) == set(EXPRESSIONS) - guards
    assert [text for text in table["printed"] if re.search(r"^$|nan|None|<|np\.", text)] == []
    row = table.loc["paper.format_number(r.added.over_text.over(*NEAR), 2)"]
    expected = results.added.over_text.over(*results.near_offsets)
    assert [float(row["value"]), float(row["low"])] == pytest.approx([expected.value, expected.low])
    assert row["records"] in results.records


def test_paper_imports_only_the_package():
    assert re.findall(r"^(?:import|from) .*", "".join(CELLS), re.MULTILINE) == ["import hedgelens"]
    assert not re.search(r"\br\.(context|pipeline|read)\b|\._", "".join(CELLS + EXPRESSIONS))


def test_paper_is_omitted_for_other_studies_and_disabled_experiments(paper_project, tmp_path):
    assert find_paper_labels(paper_project.load_results("tiny")) is None
    project = paper_project.copy(tmp_path / "project")
    (project.directory / "paper/studies/main.toml").write_text('extends = "lite"')
    assert find_paper_labels(project.load_results("main")) is None


def test_guards_hold_on_committed_records_until_the_threshold_changes(tmp_path, monkeypatch):
    def list_warnings():
        results = Results(project.load_pipeline("main"), tmp_path / "paper")
        return Paper(results, tmp_path / "paper/index.qmd").list_warnings()

    project = Project.create(tmp_path)
    shutil.copytree(ROOT / "cache/records", tmp_path / "cache/records")
    if project.find_stale_reasons("main"):
        pytest.skip("the main study is stale")
    monkeypatch.setattr(ModelHandle, "load", lambda _: pytest.fail("a model was loaded"))
    assert list_warnings() == []
    setting = "[diagonals]\nthreshold = "
    project.edit("paper/studies/main.toml", f"{setting}0.15", f"{setting}0.9")
    project.edit("paper/studies/main.toml", "shifts = 200", "shifts = 2")  # for speed
    assert any("Does the original" in warning for warning in list_warnings())


def test_failing_guard_is_flagged_inline_and_once_in_the_notice(create_paper, capsys):
    text = 'It holds.`{python} paper.assumes("effect", "yes")` ' * 2
    create_paper(Verdict.YES, text=text).notice()
    assert capsys.readouterr().out == ""
    paper = create_paper(Verdict.UNDECIDED, text=text)
    warning = paper.assumes("effect", "yes").data
    assert "Is a hedge predicted" in warning and "now “undecided”, and not “yes”" in warning
    paper.notice()
    output = capsys.readouterr().out
    assert "callout-warning" in output and output.count(warning) == 1


def test_guard_checks_the_direction_of_a_difference(create_paper):
    paper = create_paper(Verdict.LOWER)
    assert "No longer supported" in paper.assumes("effect", "differs: higher").data
    assert "No longer supported" not in paper.assumes("effect", "differs: lower").data


def test_guard_checks_the_halves(create_paper):
    assert create_paper(Verdict.YES, (Verdict.YES,) * 2).headline("effect", "yes").data == "[]{}"
    assert "both halves" in create_paper(Verdict.YES).headline("effect", "yes").data
    paper = create_paper(Verdict.YES, (Verdict.NO, Verdict.YES))
    assert "both halves" in paper.headline("effect", "yes").data
    assert paper.assumes("effect", "yes", half_verdicts=("no", "yes")).data == "[]{}"
    assert "now no and yes" in paper.assumes("effect", "yes", half_verdicts=("yes", "no")).data


def test_unknown_finding_verdict_or_label_is_refused(create_paper):
    paper = create_paper(Verdict.YES)
    with pytest.raises(HedgelensError, match=r"no finding 'efect'\. There are: effect"):
        paper.assumes("efect", "yes")
    with pytest.raises(HedgelensError, match=r"'differs'; expected one of.*'differs: higher'"):
        paper.assumes("effect", "differs")
    with pytest.raises(HedgelensError, match=r"no figure or table 'fig-acu'.*fig-auc"):
        paper.show("fig-acu")


def test_unavailable_exhibit_is_replaced_by_a_sentence(project):
    results = project.load_results()
    exhibit = replace(get_exhibit(results, "fig-hit"), condition=lambda results: False)
    body = render_exhibit(results, exhibit).body
    assert "nothing to show" in body and "Explore" not in body


def test_recomputed_describes_the_saved_regeneration(project):
    results = project.load_results()
    paper = Paper(results, results.paper_directory / "report.qmd")
    assert paper.recomputed() == "No regeneration of these records has been saved."
    check = Check(hash_results(results), 1, {"corpus": "1 is new"}, [("Q? yes", "Q? no")], 4)
    save_check(check, results, "everything")
    assert paper.recomputed().startswith("We regenerated the study from its prompts. That covers 1")
    assert paper.recomputed().endswith("1 of its verdicts changed. “Q? yes” became “Q? no”.")
