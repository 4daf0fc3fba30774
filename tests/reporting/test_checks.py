"""Stored checks, and what the Check page says of them."""

from hedgelens.reporting.checks import Check, load_check, load_substudy_checks, save_check
from hedgelens.reporting.pages.check import render_check_page
from hedgelens.reporting.provenance import hash_results


def test_coverage_names_only_the_results_that_were_compared(finished_project):
    results = finished_project.load_results()
    text = Check("", 1, {"corpus": None, "corpus-labels": None}).describe_coverage(results)
    assert f"covers 2 of this study's {len(results.records)} results" in text
    assert "sets of responses, and no byte changed" in text and "no rollouts" in text
    text = Check("", 1, {"truth-forks": "1 is new"}).describe_coverage(results)
    assert "no responses" in text and "sets of rollouts, and 1 changed" in text


def test_check_of_other_records_is_ignored(project):
    results = project.load_results()
    save_check(Check("another hash", 7, {}), results, "replay")
    assert load_check(results, "replay") is None
    save_check(Check(hash_results(results), 7, {}), results, "replay")
    assert load_check(results, "replay").seconds == 7


def test_page_shows_saved_checks_of_the_study_and_its_substudies(project):
    results, substudy = project.load_results(), project.load_results("lite")
    differences = {"corpus": None, "corpus-labels": "1 row"}
    save_check(Check(hash_results(results), 7, differences, [("a", "b")], 3), results, "replay")
    save_check(Check(hash_results(substudy), 2, {"corpus": None}), substudy, "everything")
    assert list(load_substudy_checks(results)) == ["lite"]
    text = render_check_page(results, [], "https://example.org/repository")
    assert "git clone https://example.org/repository project" in text
    assert "took 7 seconds" in text and "Of 2 results, 1 came out identical" in text
    assert "1 verdict changed" in text and "| corpus-labels | 1 row |" in text
    assert "The study `lite` is a part of this one" in text
    assert "no others: [corpus](#key-corpus)." in text
    assert text.count("No check of this kind") == 2
