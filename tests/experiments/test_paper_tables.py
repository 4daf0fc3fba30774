"""The paper's tables follow the findings that a study has."""

from hedgelens.experiments import paper_tables
from hedgelens.reporting.findings import collect_findings


def list_available_tables(results):
    return [table.name for table in paper_tables.EXPERIMENT.exhibits if table.is_available(results)]


def test_every_listed_claim_has_a_row_with_its_verdict(finished_project):
    results = finished_project.load_results()
    assert list_available_tables(results) == ["beside-theirs", "main-tests", "promises"]
    findings = collect_findings(results)
    expected = {label: findings[name].verdict for name, label in paper_tables.CLAIM_LABELS.items()}
    rows = paper_tables.tabulate_main_claims.build(results)
    assert {row["Measure"]: row["Verdict"] for row in rows} == expected


def test_main_tests_omit_only_findings_that_study_lacks(finished_project):
    rows = list(paper_tables.tabulate_main_tests.build(finished_project.load_results()))
    expected_labels = dict(paper_tables.TEST_LABELS)
    del expected_labels["is_stored_instructed"]  # the tiny patching design has no such choice
    assert [row["Test"] for row in rows] == list(expected_labels.values())
    assert {tuple(row) for row in rows} == {("Test", "All", "Half 1", "Half 2")}


def test_tables_without_findings_are_unavailable(project):
    results = project.load_results("lite")
    assert list_available_tables(results) == ["beside-theirs"]
    assert paper_tables.tabulate_main_claims.format_caption(results)[1] == ""
    project.edit("paper/studies/lite.toml", "controls = false", "controls = false\nmargins = false")
    assert list_available_tables(project.load_results("lite")) == []
